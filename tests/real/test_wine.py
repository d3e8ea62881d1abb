"""The coding agent and the MCP client on Windows Python, under Wine. It runs only when asked:

    tests/real/wine.sh setup
    DESKHAND_WINE=1 pytest tests/real/test_wine.py

Wine is not Windows: this shows that the Windows branches run, with its cmd.exe, paths, pipes and processes.
"""

import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
from support.mcp_peers import MOCK, configure
from support.runner import AGENT, clean_environment, until
from support.server import call

pytestmark = pytest.mark.skipif(not os.getenv("DESKHAND_WINE"), reason="set DESKHAND_WINE=1")

WINE = Path(__file__).with_name("wine.sh")
TREE = """
import subprocess, sys, time
if len(sys.argv) < 4:
    subprocess.Popen([sys.executable, *sys.argv, "deeper"])
print("level", len(sys.argv) - 1, flush=True)
time.sleep(300)
"""


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


def running(mark):
    """The processes, as Linux sees them, that have this among their arguments."""
    return [one for one in psutil.process_iter(["cmdline"]) if mark in " ".join(one.info["cmdline"] or [])]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """A Wine prefix of our own. One process stays in it, so that its services start once and hold no test's pipes."""
    env = clean_environment() | {"WINEPREFIX": str(folder := tmp_path_factory.mktemp("wine"))}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [WINE, "python", "-uc", "import sys; print(sys.platform); input()"], env=env, **pipes
    ) as first:
        try:
            assert first.stdout.readline().strip() == b"win32", "run tests/real/wine.sh setup"
            yield str(folder)
        finally:
            subprocess.run([WINE, "stop"], env=env)
    shutil.rmtree(folder)


@pytest.fixture
def windows(deskhand, prefix):
    deskhand.env |= {"WINEPREFIX": prefix, "AGENT_HOME": windows_path(deskhand.home)}
    deskhand.command = lambda *arguments: [WINE, "python", windows_path(AGENT), *map(str, arguments)]
    return deskhand


def test_a_coding_task_is_done_and_undone(windows, server):
    source = windows.file("源码/calc.py", before := "# 加法\r\nprint('结果', 2 - 3)\r\n".encode())
    read, found, _, _, ran = windows.do(
        call("read_file", path="源码\\calc.py"),
        call("search", pattern="结果", glob="*.py"),
        call("edit_file", path="源码/calc.py", old="# 加法\nprint('结果', 2 - 3)", new="# 加法\nprint('结果', 2 + 3)"),
        call("write_file", path="new\\notes.txt", content="好\n"),
        call("shell", command='python "源码\\calc.py"'),
    )
    assert "win32" in server.requests[0]["messages"][0]["content"]
    assert "# 加法" in read and "源码\\calc.py:2:" in found and ran == "结果 5\n[exit status 0]"
    assert source.read_bytes() == before.replace(b"-", b"+") and (windows.project / "new/notes.txt").exists()
    assert windows.run("--undo", "last").returncode == 0
    assert source.read_bytes() == before and not (windows.project / "new/notes.txt").exists()


def test_cmd_gives_chinese_output_and_an_exit_status(windows):
    assert windows.do(call("shell", command="echo 你好& exit 3")) == ["你好\n[exit status 3]"]


def test_a_timeout_ends_the_whole_process_tree(windows):
    windows.file("tree.py", TREE)
    [result] = windows.do(call("shell", command=f"python tree.py {(mark := os.urandom(8).hex())}", timeout=15))
    assert "level 3" in result and "killed" in result
    assert until(lambda: not running(mark))


def test_an_mcp_server_is_called_and_does_not_outlive_the_run(windows):
    spec, mark = windows.file("spec.json", '{"stubborn": true}'), os.urandom(8).hex()
    *flags, path = configure(windows, mock={"command": "python", "args": [windows_path(MOCK), spec.name, mark]})
    assert windows.do(call("mock__echo", word="你好"), flags=[*flags, windows_path(path)]) == ['echo {"word": "你好"}']
    assert until(lambda: not running(mark))
