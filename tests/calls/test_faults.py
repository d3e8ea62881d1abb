"""Kills, full disks and agents side by side. DESKHAND_TEST_KILLS=200 makes the long run of kills."""

import os
import random
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import pytest
from support.isolation import isolated
from support.runner import Runner, until
from support.server import ScriptedServer, call

NAMES, EDITS = ["a", "b", "c"], 9
FILLER = b"a line that makes the file slow to write\r\n" * 20_000


def version(number):
    return b"version %d\r\n" % number + FILLER


@pytest.mark.parametrize("seed", range(int(os.getenv("DESKHAND_TEST_KILLS") or 12)))
def test_a_kill_at_any_point_leaves_files_whole_and_resume_and_undo_work(deskhand, seed):
    chance, server = random.Random(seed), deskhand.server
    paths = [deskhand.file(name, version(0)) for name in NAMES]

    def next_edit(request):
        for number in range(EDITS // len(NAMES)):
            for path in paths:
                if path.read_bytes() == version(number):
                    return call("edit_file", path=path.name, old=f"version {number}", new=f"version {number + 1}")
        return "done"

    server.reject = next_edit
    process, step = deskhand.start("--yes", "task"), chance.randrange(2, EDITS + 1)
    deadline = time.monotonic() + 60
    while len(server.arrived) < step:
        assert time.monotonic() < deadline and process.poll() is None
        time.sleep(0.0005)
    time.sleep(chance.random() * (server.arrived[step - 1] - server.arrived[step - 2]))  # Somewhere within a step.
    process.kill()
    process.wait()
    assert all(path.read_bytes() in map(version, range(4)) for path in paths)

    if chance.random() < 0.75:
        done = deskhand.run("--yes", "--resume", "last", "go on")
        assert done.returncode == 0, done.stderr
        assert all(path.read_bytes() == version(3) for path in paths)
    done = deskhand.run("--undo", "last")
    assert done.returncode == 0, done.stderr
    assert all(path.read_bytes() == version(0) for path in paths)
    assert sorted(os.listdir(deskhand.project)) == NAMES


DIES_AT_THE_RENAME = """
import os, runpy, sys
rename = os.replace
os.replace = lambda draft, path: os._exit(9) if path.name == "a" else rename(draft, path)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


@pytest.mark.parametrize("arguments", [["--undo", "last"], ["--resume", "last"]])
def test_the_draft_that_a_kill_leaves_goes_with_undo_or_resume(deskhand, arguments):
    deskhand.file("a", "old")
    usual, write = deskhand.command, call("write_file", path="a", content="new")
    deskhand.command = lambda *words: [sys.executable, "-c", DIES_AT_THE_RENAME, *usual(*words)[1:]]
    assert deskhand.run("--yes", "task", script=[write]).returncode == 9 and len(os.listdir(deskhand.project)) == 2
    deskhand.command = usual
    assert deskhand.run(*arguments).returncode == 0
    assert os.listdir(deskhand.project) == ["a"]


@contextmanager
def small_disk(folder):
    folder.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k", "tmpfs", folder], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(folder):
    with suppress(OSError):
        (folder / "filler").write_bytes(bytes(300_000))


@isolated
@pytest.mark.parametrize("linked", [False, True], ids=["plain", "hard-linked"])
def test_a_full_disk_under_the_project_loses_nothing(deskhand, linked):
    with small_disk(deskhand.project):
        path = deskhand.file("a", "old\n")
        if linked:
            (deskhand.project / "twin").hardlink_to(path)
        fill(deskhand.project)
        before = sorted(os.listdir(deskhand.project))
        results = deskhand.do(*(call("write_file", path=name, content="new\n" * 5000) for name in "ab"))
        assert all("No space" in result for result in results)
        assert (path.read_text(), sorted(os.listdir(deskhand.project))) == ("old\n", before)


@isolated
def test_a_full_disk_under_agent_home_changes_no_file_and_the_run_can_be_resumed(deskhand):
    with small_disk(deskhand.home):
        path = deskhand.file("a", "old\n")
        write = call("write_file", path="a", content="new\n" * 5000)
        done = deskhand.run("--yes", "task", script=[lambda _: fill(deskhand.home) or write])
        assert done.returncode == 1 and "No space" in done.stderr and "Traceback" not in done.stderr
        assert path.read_text() == "old\n"
        (deskhand.home / "filler").unlink()
        done = deskhand.run("--yes", "--resume", "last", script=[write])
        assert (done.returncode, path.read_text()[:4]) == (0, "new\n"), done.stderr


def test_two_agents_share_one_agent_home(deskhand, tmp_path):
    (tmp_path / "second").mkdir()
    with ScriptedServer() as server:
        second = Runner(tmp_path / "second", server)
        second.env["AGENT_HOME"], second.processes = str(deskhand.home), deskhand.processes

        def once_both_run(request):
            until(lambda: server.requests and deskhand.server.requests, 60)
            return call("shell", command="echo go")

        edits = [call("edit_file", path="a", old=f"<{number}>", new=f"<{number + 1}>") for number in range(30)]
        paths = [runner.file("a", "<0>") for runner in (deskhand, second)]
        processes = [runner.start("--yes", "task", script=[once_both_run, *edits]) for runner in (deskhand, second)]
        assert [process.communicate(timeout=120)[0] for process in processes] == ["done\n"] * 2
    assert [path.read_text() for path in paths] == ["<30>", "<30>"]
    deskhand.run("--undo", "last")
    assert [path.read_text() for path in paths] == ["<0>", "<30>"]
    second.run("--undo", "last")
    assert [path.read_text() for path in paths] == ["<0>", "<0>"]
