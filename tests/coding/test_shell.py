"""The shell tool: output, time limits, background jobs and process trees."""

import re
import shlex
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support.runner import finish, needs, posix_only, until
from support.server import call

pytestmark = posix_only
PYTHON = shlex.quote(sys.executable)
DETACHED = f"{PYTHON} -c 'import os, time; os.setsid(); print(os.getpid(), flush=True); time.sleep(300)' >> pids"
TREE = f"sleep 300 & echo $! >> pids; ({DETACHED} &); trap '' TERM INT; echo $$ >> pids; echo started; sleep 300"


def alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def pids(deskhand):
    """Reads the ids that commands have written to the file `pids`, and ends those processes afterwards."""
    path = deskhand.file("pids", "")
    yield (read := lambda: list(map(int, path.read_text().split())))
    for pid in read():
        with suppress(psutil.NoSuchProcess):
            psutil.Process(pid).kill()


def test_a_command_gives_both_streams_and_its_status(deskhand):
    failed, folder, odd = deskhand.do(
        call("shell", command="echo out; echo err >&2; exit 7"),
        call("shell", command="pwd -P"),
        call("shell", command=r"printf 'caf\303\251 \377\000 end'"),
    )
    assert failed == "out\nerr\n[exit status 7]"
    assert folder.splitlines()[0] == str(deskhand.project.resolve())
    assert "café" in odd and "end" in odd


def test_a_timeout_of_zero_does_not_kill_a_command_at_once(deskhand):
    (result,) = deskhand.do(call("shell", command="sleep 1; echo slept", timeout=0))
    assert result == "slept\n[exit status 0]"


def test_no_editor_pager_or_prompt_hangs_the_run(deskhand):
    needs("git")
    git = "git -c user.name=a -c user.email=a@example.com -c commit.gpgsign=false"
    commands = [
        f'git init -q && {git} commit -q --allow-empty -m "$(seq 2000)"',
        f"EDITOR=vi {git} commit --allow-empty",
        "git log",
        "cat",
        "read answer < /dev/tty",
    ]
    child = deskhand.terminal("--yes", "task", script=[call("shell", command=line, timeout=20) for line in commands])
    assert finish(child) == 0
    assert ["[exit status" in result for result in deskhand.server.results] == [True] * 5
    assert "2000" in deskhand.server.results[2]


def test_the_users_pager_and_gits_prompt_are_turned_off(deskhand):
    deskhand.env |= {"PAGER": "sleep 300", "GIT_TERMINAL_PROMPT": "1"}
    (result,) = deskhand.do(call("shell", command="echo $GIT_TERMINAL_PROMPT | $PAGER", timeout=20))
    assert result == "0\n[exit status 0]"


def test_a_background_job_lives_on_and_is_named_in_the_result_and_the_summary(deskhand, pids):
    done = deskhand.run("--yes", "task", script=[call("shell", command="sleep 999 & echo $! > pids; echo ok")])
    (result,), (pid,) = deskhand.server.results, pids()
    assert result.startswith("ok\n") and str(pid) in result
    assert alive(pid) and re.search(rf"left running.*{pid}", done.stderr)


def test_the_output_of_a_job_left_running_can_be_read_without_a_question(deskhand, pids):
    command = "(while :; do echo x; sleep .05; done) & echo $! > pids"

    def read_later(request):
        path = Path(re.search(r"goes to (.+)\]", request["messages"][-1]["content"])[1])
        until(lambda: path.read_text().count("x") > 5)
        return call("read_file", path=str(path))

    assert deskhand.do(call("shell", command=command), read_later)[1].startswith("x\n" * 5)
    assert deskhand.events("approval")[1]["by"] == "none"


def test_a_server_that_detaches_itself_is_still_named(deskhand, pids):
    (result,) = deskhand.do(call("shell", command=f"{DETACHED} & until [ -s pids ]; do sleep .05; done"))
    assert f"still running as process {pids()[0]}" in result


def test_a_timeout_ends_the_whole_tree_and_keeps_the_output(deskhand, pids):
    (result,) = deskhand.do(call("shell", command=TREE, timeout=3))
    assert result.startswith("started") and "killed" in result
    assert len(pids()) >= 2
    until(lambda: not any(map(alive, pids())))


def test_ctrl_c_ends_the_whole_tree_and_pauses_for_a_correction(deskhand, pids):
    child = deskhand.terminal("--yes", "task", script=[call("shell", command=TREE)])
    until(lambda: len(pids()) == 3, 60)
    child.sendintr()
    child.expect("Enter continue")
    until(lambda: not any(map(alive, pids())))
    child.sendline("try something quicker")
    assert finish(child) == 0
    *_, result, _, correction = deskhand.server.requests[-1]["messages"]
    assert "Interrupted" in result["content"] and correction["content"] == "try something quicker"


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_with_no_terminal_ends_the_tree_and_closes_the_log(deskhand, pids, name):
    process = deskhand.start("--yes", "task", script=[call("shell", command=TREE)])
    until(lambda: len(pids()) == 3, 60)
    process.send_signal(getattr(signal, name))
    assert process.wait(30) == 130
    until(lambda: not any(map(alive, pids())))
    assert deskhand.events()[-1]["status"] == 130


def test_200_mb_of_output_keeps_its_start_and_end_in_flat_memory(deskhand):
    sizes = []
    command = "echo FIRST; yes 0123456789 | head -c 200000000; echo LAST"
    process = deskhand.start("--yes", "task", script=[call("shell", command="true"), call("shell", command=command)])
    with suppress(psutil.NoSuchProcess):
        until(lambda: deskhand.server.requests, 60)
        until(lambda: sizes.append(psutil.Process(process.pid).memory_info().rss) or process.poll() is not None, 120)
    result = deskhand.server.results[1]
    assert result.startswith("FIRST") and "LAST\n[exit status 0]" in result and len(result) < 20_000
    assert max(sizes) - sizes[0] < 50_000_000
    whole = Path(re.search(r"are in (.+) \.\.\.\]", result)[1])
    assert whole.stat().st_size == 200_000_011
    whole.unlink()
