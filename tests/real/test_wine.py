"""The coding agent, the MCP client and the desktop on Windows Python, under Wine. It runs only when asked:

    tests/real/wine.sh setup
    DESKHAND_WINE=1 pytest tests/real/test_wine.py

Wine is not Windows: this shows that the Windows branches run, with its cmd.exe, paths, pipes, processes and
windows. It has no UI Automation, so every window is read by sight.
"""

import base64
import json
import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
from support import job
from support.desktop import Desktop, click, key, magenta
from support.mcp_peers import MOCK, configure
from support.runner import AGENT, clean_environment, until
from support.server import call, text_of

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


OPEN_WINDOW = f'start /b python "{windows_path(job.WINDOW)}"'


def running(mark):
    """The processes, as Linux sees them, that have this among their arguments."""
    return [one for one in psutil.process_iter(["cmdline"]) if mark in " ".join(one.info["cmdline"] or [])]


@pytest.fixture(scope="module")
def screen():
    with Desktop("1280x800") as desktop:
        yield desktop


@pytest.fixture(scope="module")
def prefix(tmp_path_factory, screen):
    """Give the variables that lead to a Wine prefix of our own, on our own display.

    One process stays in it, so that its services start once and hold no test's pipes.
    """
    variables = {"WINEPREFIX": str(folder := tmp_path_factory.mktemp("wine")), "WINE_DISPLAY": screen.env["DISPLAY"]}
    env = clean_environment() | variables
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    stay = "import ctypes, sys; ctypes.windll.user32.GetDesktopWindow(); print(sys.platform); input()"
    with subprocess.Popen([WINE, "python", "-uc", stay], env=env, **pipes) as first:
        try:
            assert first.stdout.readline().strip() == b"win32", "run tests/real/wine.sh setup"
            yield variables
        finally:
            subprocess.run([WINE, "stop"], env=env)
    shutil.rmtree(folder)


@pytest.fixture
def windows(deskhand, prefix):
    deskhand.env |= prefix | {"AGENT_HOME": windows_path(deskhand.home)}
    deskhand.command = lambda *arguments: [WINE, "python", windows_path(AGENT), *map(str, arguments)]
    yield deskhand
    job.close(deskhand)


def python(windows, code):
    """Run some Windows Python, and give what it prints."""
    done = subprocess.run([WINE, "python", "-c", code], env=windows.env, input="", capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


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


def test_a_run_is_resumed(windows, server):
    windows.do(call("write_file", path="笔记.txt", content="好"))
    assert windows.run("--resume", "last", "and now?").returncode == 0
    assert "笔记.txt" in text_of(server.requests[-1]) and "and now?" in text_of(server.requests[-1])


def test_the_doctor_finds_that_only_ui_automation_is_lacking(windows):
    done = windows.run("--doctor")
    failed = [line for line in done.stdout.splitlines() if not line.startswith("ok")]
    assert len(failed) == 1 and failed[0].startswith("FAIL accessibility") and "by sight" in failed[0], done.stdout
    assert "agree on 1280 x 800" in done.stdout and done.returncode == 1 and not windows.home.exists()


def test_a_whole_job_is_done_in_a_real_window(windows):
    job.do(windows, OPEN_WINDOW)


def test_without_ocr_a_model_that_sees_still_clicks_and_types(windows, server):
    def type_at_the_painted_field(request):
        picture = request["messages"][-1]["content"][-1]["image_url"]["url"].partition(",")[2]
        return call("act", steps=[{"do": "type", "text": job.NOTE, **magenta(base64.b64decode(picture))}, key("enter")])

    windows.file("onnxruntime.py", "raise ImportError('DLL load failed')")
    broken = f"import runpy, sys; sys.path.insert(0, '.'); runpy.run_path({windows_path(AGENT)!r}, run_name='__main__')"
    windows.command = lambda *arguments: [WINE, "python", "-Pc", broken, *arguments]
    done = job.run(windows, f"{OPEN_WINDOW} --painted", type_at_the_painted_field)
    assert "without OCR" in done.stderr and ["enter", job.NOTE] in job.record(windows), done.stderr


def test_lines_are_pasted_and_the_clipboard_is_put_back(windows):
    python(windows, "import pyperclip; pyperclip.copy('kept')")
    steps = [click("Write here"), key("ctrl+end"), {"do": "type", "text": "one\n二\tthree"}, click("Record")]
    job.run(windows, OPEN_WINDOW, call("act", steps=steps))
    assert job.record(windows)[-1] == ["click", "", "Write hereone\n二\tthree"], windows.server.results
    assert python(windows, "import pyperclip; print(pyperclip.paste())") == "kept"


def test_the_desktop_is_served_to_a_host_that_keeps_its_pipe_open(windows):
    options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | {"env": windows.env}
    window = [WINE, "python", windows_path(job.WINDOW)]
    windows.processes.append(subprocess.Popen(window, cwd=windows.project, **options))
    until(lambda: job.record(windows), 60)
    look = {"name": "look", "arguments": {"window": job.TITLE}}
    with subprocess.Popen(windows.command("--serve-mcp", "--window", job.TITLE), **options) as served:
        served.stdin.write(json.dumps({"id": 1, "method": "tools/call", "params": look}).encode() + b"\n")
        served.stdin.flush()
        assert b"Record" in served.stdout.readline()
