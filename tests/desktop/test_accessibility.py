"""Getting a tree on a desktop where nothing asks for one, and leaving that desktop's setting as it was."""

import re
import shlex

import pytest
from support.desktop import Desktop
from support.everyday import Scene
from support.server import call

PAGE = {"page.html": "<!doctype html><title>Site</title><h1>Welcome</h1>"}
STATUS = "--session", "--dest=org.a11y.Bus", "/org/a11y/bus", "org.freedesktop.DBus.Properties.{}"


@pytest.fixture
def desktop():
    with Desktop(accessible=False) as desktop:
        yield desktop


@pytest.fixture
def deskhand(deskhand, desktop):
    deskhand.env |= desktop.env
    return deskhand


def switch(desktop, verb="Get", *value):
    """Get or set the desktop's switch, and tell whether it was found on."""
    where = [part.format(verb) for part in STATUS]
    return "true" in desktop.run(
        "dbus-send", "--print-reply", *where, "string:org.a11y.Status", "string:IsEnabled", *value
    )


def test_a_running_firefox_gets_its_tree_with_its_page_and_the_setting_is_put_back(deskhand, desktop):
    with Scene(desktop, PAGE) as scene:
        app = scene.start("firefox", "page.html")
        done = deskhand.run("--window", app.title, "read it", script=[call("look", window=app.title)])
    assert re.search('heading "Welcome"|no content yet', deskhand.server.results[0])
    assert "accessibility setting on" in done.stderr and "by sight" not in done.stderr
    assert not switch(desktop)


def test_after_a_kill_the_next_start_puts_the_setting_back(deskhand, desktop):
    app = desktop.form("tk", ["button:Save"])
    client = desktop.serve("--window", app.title, home=deskhand.home)
    assert client.look(app).refs("Save")
    deskhand.do()
    assert switch(desktop), "a run that still lives keeps it"
    client.process.kill()
    client.process.wait()
    deskhand.do()
    assert not switch(desktop)


def test_a_window_with_no_tree_is_spoken_of_once_and_the_users_own_setting_stays(deskhand, desktop):
    switch(desktop, "Set", "variant:boolean:true")
    app = desktop.form("tk", ["button:Save"])
    script = [call("look", window=app.title), call("look", find="Save")]
    done = deskhand.run("--window", app.title, "read it", script=script)
    assert done.stderr.count("read by sight") == 1 and "ACCESSIBILITY_ENABLED=1" in done.stderr
    assert "accessibility setting on" not in done.stderr and switch(desktop)


def test_a_program_that_the_agent_starts_gets_the_variables_that_are_unset(deskhand, desktop):
    def look(request):
        desktop.window("Site")
        return call("look", window="Site")

    deskhand.env["QT_LINUX_ACCESSIBILITY_ALWAYS_ON"] = "0"
    with Scene(desktop, PAGE) as scene:
        start = f"echo qt=$QT_LINUX_ACCESSIBILITY_ALWAYS_ON; {shlex.join(scene.command('chromium', 'page.html'))} &"
        script = [call("shell", command=start), look, call("act", steps=[{"do": "wait", "text": 'heading "Welcome"'}])]
        try:
            done = deskhand.run("--yes", "start it", script=script)
        finally:
            for window in desktop.windows():
                desktop.run("xdotool", "windowkill", window)
    assert done.returncode == 0, done.stderr
    started, _, waited = deskhand.server.results
    assert "qt=0" in started and "verified" in waited
