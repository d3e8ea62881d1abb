"""One whole job in a real window, the same on every system. The window's own record judges it."""

import json

from support.desktop import APPS, click, type_in
from support.runner import until
from support.server import after, call, shell

WINDOW = APPS / "job_window.py"
TITLE = "Deskhand job"
NOTE = "你好，世界<a&b>"  # With no space, which Tk doubles under Wine.


def record(deskhand):
    path = deskhand.project / "record.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def close(deskhand):
    deskhand.file("stop", "")


def run(deskhand, command, *script):
    """Have the agent start the window, look at it once it shows, and go on with a script. Then close the window."""
    look = after(lambda: until(lambda: record(deskhand), 60), call("look", window=TITLE))
    script = [shell(command), look, *script, after(lambda: close(deskhand), "done")]
    return deskhand.run("--yes", "the task", script=script, timeout=240)


def do(deskhand, command):
    """Type Chinese, click, scroll, pick from a menu, and answer the system's own message box."""
    steps = [type_in("Note", NOTE), click("Record"), {"do": "scroll", "target": "First row"}, click("Actions > Finish")]
    done = run(deskhand, command, call("act", steps=steps), call("act", steps=[click("No")]))
    events = record(deskhand)
    distinct = [event for index, event in enumerate(events) if event != ["scrolled"] or event not in events[:index]]
    expected = [["ready"], ["click", NOTE, "Write here"], ["scrolled"], ["menu", "Finish"], ["answer", False]]
    assert distinct == expected, "\n".join([str(events), *deskhand.server.results, done.stderr])
    assert done.returncode == 0 and all(deskhand.outcomes()), deskhand.server.results
