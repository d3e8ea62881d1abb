"""The desktop tools on a private, headless GNOME under Wayland. It runs only when asked:

DESKHAND_WAYLAND=1 pytest tests/real/test_wayland.py

wayland.sh names the packages that it needs, besides those of .ci/run.
"""

import os
import subprocess
from pathlib import Path

import pytest
from support.desktop import App, Desktop, click, key, magenta, pixels, type_in
from support.runner import clean_environment, needs, until
from support.server import after, call, shell

pytestmark = pytest.mark.skipif(not os.getenv("DESKHAND_WAYLAND"), reason="set DESKHAND_WAYLAND=1")

WAYLAND = Path(__file__).with_name("wayland.sh")


class Gnome(Desktop):
    def boot(self):
        needs("gnome-shell", "Xwayland", "mousepad")
        subprocess.run([WAYLAND, "start", self.folder], env=clean_environment(), check=True)
        joined = subprocess.check_output(["bash", "-c", '. "$0/env" && env', self.folder], env={}, text=True)
        self.variables = dict(line.split("=", 1) for line in joined.splitlines())

    def __exit__(self, *_):
        self.end(0)
        subprocess.run([WAYLAND, "stop", self.folder])
        super().__exit__()

    def shown(self, toolkit, backend, *rows, title, menu=None):
        """Show a form that draws its own frame and shadow, as a native window or through XWayland."""
        command, record = self.form_command(toolkit, *rows, title=title, menu=menu)
        process = self.spawn(*command, env={"GDK_BACKEND": backend, "GTK_CSD": "1"}, stdin=subprocess.PIPE)
        app = App(self, process, title, self.window(title) if backend == "x11" else 0, record)
        app.order("busy", 0)
        return app


@pytest.fixture(scope="module")
def session():
    with Gnome() as desktop:
        yield desktop


@pytest.fixture
def gnome(session, deskhand):
    deskhand.env |= session.variables
    yield session
    session.end(0)
    for window in session.windows():
        session.run("xdotool", "windowkill", window)


def test_the_doctor_finds_nothing_wrong(gnome, deskhand):
    done = deskhand.run("--doctor")
    assert done.returncode == 0 and "XWayland" in done.stdout, done.stdout


def test_an_editor_is_started_and_its_text_is_typed_and_saved(gnome, deskhand):
    note, text = deskhand.file("note.txt", ""), "Dear all,\n你好，世界"
    steps = [{"do": "type", "text": text}, click("File > Save")]
    act = after(lambda: gnome.window("note.txt"), call("act", window="note.txt", steps=steps))
    results = deskhand.do(shell("mousepad note.txt &"), act)
    assert note.read_text() == text, results


def test_a_backend_that_the_user_has_set_stays_and_none_is_set_without_the_desktop_tools(gnome, deskhand):
    show = shell("echo $GDK_BACKEND/$QT_QPA_PLATFORM")
    assert deskhand.do(show, flags=["--yes", "--no-desktop"])[0].startswith("/\n")
    deskhand.env["GDK_BACKEND"] = "wayland"
    assert deskhand.do(show)[0].startswith("wayland/xcb;wayland\n")


@pytest.mark.parametrize("toolkit", ["gtk3", "gtk4"])
@pytest.mark.parametrize("display", ["with XWayland", "without"])
def test_a_native_window_is_listed_and_read_but_takes_no_input(gnome, toolkit, display):
    gnome.run("xdotool", "windowmove", gnome.shown("gtk3", "x11", ["list:9"], title="Through X").id, 0, 40)
    gnome.shown("gtk3", "wayland", ["list:9"], title="Another")
    app = gnome.shown(toolkit, "wayland", ["entry:Name"], ["button:Apply"], title="Native form")
    app.order("set", "Name", "Ada")
    client = gnome.serve("--yes", "--window", app.title, env={"DISPLAY": ""} if display == "without" else {})
    assert until(lambda: '"Native form"' in client.look()) and "gnome-shell" not in client.look()
    seen = client.look(app)
    assert seen.ref("button", "Apply") and seen.ref("entry", "Ada")
    for reply in client.look(app, find="Absent"), client.look(app, image=True):
        assert not reply.images and "through shell" in reply, reply
    for step in click("Apply"), type_in("Name", "Bo"), key("tab"):
        reply = client.act(app, step)
        assert not reply.ok and "not_delivered" in reply and "through shell" in reply, reply
    assert "verified" in client.act(app, {"do": "wait", "text": "Ada"})
    app.expect()


@pytest.mark.parametrize("toolkit", ["gtk3", "gtk4"])
def test_a_window_with_its_own_shadow_is_pictured_without_it_and_clicked_in_the_right_place(gnome, toolkit, tmp_path):
    rows = ["entry:Name"], ["button:Left", {"is": "button:Paint", "paint": True}, "button:Right"], ["check:Tick"]
    app = gnome.shown(toolkit, "x11", *rows, title="Shadowed", menu={"File": {"Open": None}})
    assert "=" in gnome.run("xprop", "-id", app.id, "_GTK_FRAME_EXTENTS")
    gnome.shown("gtk3", "wayland", ["list:9"], title="Native, with the focus")
    client = gnome.serve("--yes", "--window", app.title)
    [image] = client.look(app, image=True).images
    (tmp_path / "window.jpg").write_bytes(image)
    assert min(pixels(image)[-4, 40]) > 150 and min(pixels(image)[60, 3]) > 150, "a shadow is in the picture"
    steps = [{"do": "click", **magenta(image)}, click("Right") | {"do": "double_click"}, click("File")]
    assert (reply := client.act(app, *steps)).ok, reply
    (tmp_path / "menu.jpg").write_bytes(client.look(app, image=True).images[0])
    assert (reply := client.act(app, click("Open"))).ok, reply
    app.expect(["click", "Paint"], ["click", "Right"], ["click", "Right"], ["menu", "Open"])


def test_a_window_that_is_partly_off_the_screen_is_pictured(gnome):
    wide = [{"is": "button:Paint", "paint": True}, f"label:{'wider than the screen ' * 16}"]
    app = gnome.shown("gtk3", "x11", wide, title="At the edge")
    assert app.box[2] > 1700
    reply = gnome.serve("--yes", "--window", app.title).look(app, image=True)
    assert reply.images and magenta(reply.images[0]), reply
