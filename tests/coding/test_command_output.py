"""A command's output is what its terminal would show, however it ends, and it runs in the user's environment."""

import os
import shlex
import shutil
import signal
import sys
import venv

import psutil
import pytest
from support.mcp_peers import is_running
from support.person import PAUSE, reply
from support.runner import AGENT, finish, posix_only, until
from support.server import shell
from support.terminal import watched

pytestmark = posix_only
HALF_WAY = "printf 'test_%s passed\\n' one two; touch started; sleep 60"


def python(deskhand, name, source):
    return shell(f"{shlex.quote(sys.executable)} {deskhand.file(name, source).name}")


def test_opening_a_stream_by_name_loses_nothing(deskhand):
    commands = ["echo a; echo b >/dev/stderr", "echo a >&2; echo b >/dev/stdout", "echo a; echo b >/dev/fd/2"]
    results = deskhand.do(*map(shell, commands))
    assert [result.splitlines()[:2] for result in results] == [["a", "b"]] * 3


def test_ctrl_c_shows_the_person_and_the_model_what_had_been_printed(deskhand):
    child = watched(deskhand, "--yes", "task", script=[shell(HALF_WAY)])
    until((deskhand.project / "started").exists)
    child.sendintr()
    assert "test_two passed" in reply(child, PAUSE, "").rpartition("\x1b[J")[2]
    assert finish(child) == 0
    assert "test_one passed\ntest_two passed" in deskhand.server.results[0]


def test_what_had_been_printed_when_a_signal_ended_the_run_is_there_after_a_resume(deskhand):
    process = deskhand.start("--yes", "task", script=[shell(HALF_WAY)])
    until((deskhand.project / "started").exists)
    process.send_signal(signal.SIGTERM)
    assert "test_two passed" in process.communicate(timeout=60)[1]
    deskhand.run("--resume", "last")
    assert "test_two passed" in deskhand.server.results[0]


@pytest.mark.parametrize("command", ["sleep 20", "trap '' TERM; sleep 20 & sleep 20 | cat"])
def test_a_command_that_was_killed_is_not_said_to_be_running(deskhand, command):
    done = deskhand.run("--yes", "task", script=[shell(command, timeout=0.3)])
    (result,) = deskhand.server.results
    assert "killed" in result and "still running" not in result and "left running" not in done.stderr


def test_what_is_redrawn_shows_as_it_was_left(deskhand):
    bar = """
for step in range(1, 1001):
    print(f"\\r[{'#' * (step // 25):40}] {step}/1000", end="")
    if step == 500:
        print("\\r\\x1b[Kwarning: the disk is slow")
"""
    layers = """
print("warning: the disk is slow\\n\\n")
for step in range(1, 1001):
    print(f"\\x1b[2A\\x1b[2K\\x1b[32mone\\x1b[0m {step}\\n\\x1b[2Ktwo {step}")
"""
    spinner = 'print("working  " + "\\b|\\b/\\b-" * 5000 + "\\bdone")'
    results = deskhand.do(*(python(deskhand, f"{n}.py", source) for n, source in enumerate([bar, layers, spinner])))
    assert [result.splitlines()[:-1] for result in results] == [
        ["warning: the disk is slow", f"[{'#' * 40}] 1000/1000"],
        ["warning: the disk is slow", "one 1000", "two 1000"],
        ["working done"],
    ]


def test_a_warning_survives_megabytes_of_redrawing(deskhand):
    source = """
for step in range(1, 100_001):
    print(f"\\r[{'#' * (step // 2500):40}] {step}/100000", end="")
    if step == 50_000:
        print("\\r\\x1b[Kwarning: the disk is slow")
"""
    (result,) = deskhand.do(python(deskhand, "bar.py", source))
    assert "warning: the disk is slow" in result or "cut" in result


@pytest.mark.parametrize("start", ["env -i", "nohup env -u DESKHAND_JOB"])
def test_a_background_job_whose_environment_tells_nothing_is_reported_and_keeps_its_output(deskhand, start):
    job = f"{start} /bin/sh -c 'until [ -e go ]; do /bin/sleep 0.05; done; echo late; exec /bin/sleep 30'"
    done = deskhand.run("--yes", "task", script=[shell(f"{job} & echo $! > pid")])
    pid = int((deskhand.project / "pid").read_text())
    try:
        assert is_running(pid) and str(pid) in deskhand.server.results[0] and "left running" in done.stderr
        deskhand.file("go", "")
        until(lambda: any("late" in path.read_text() for path in deskhand.home.glob("output/*")))
    finally:
        psutil.Process(pid).kill()


@pytest.mark.parametrize("is_active", [True, False], ids=["an active environment", "none"])
def test_under_uv_run_commands_get_the_users_path_and_environment(deskhand, tmp_path, is_active):
    uv = pytest.importorskip("uv").find_uv_bin()
    deskhand.env.pop("VIRTUAL_ENV", None)
    if is_active:
        venv.create(theirs := deskhand.project / ".venv", symlinks=True)
        deskhand.env |= {"VIRTUAL_ENV": str(theirs), "PATH": f"{theirs / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    script = shutil.copy(AGENT, tmp_path) if is_active else AGENT
    launch = [uv, "run", "--no-project", "--python", sys.executable, *([] if is_active else ["python"]), str(script)]
    deskhand.command = lambda *arguments: [*launch, *arguments]
    deskhand.run("--yes", "task", script=[shell('echo "$PATH"; echo "[$VIRTUAL_ENV]"')], timeout=900)
    expected = [deskhand.env["PATH"], f"[{deskhand.env.get('VIRTUAL_ENV', '')}]"]
    assert deskhand.server.results[0].splitlines()[:2] == expected
