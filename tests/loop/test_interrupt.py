"""Pausing and correcting the agent, at a real terminal and in a real window."""

import re
import sys
import time
from importlib import import_module

import pytest
from support.desktop import click, type_in
from support.person import ALLOW, PAUSE, act, look, painted_spot, ref, reply, said
from support.runner import finish, posix_only, until

import agent

BATCH = click("First"), {"do": "wait", "text": "ready"}, click("Second")


@pytest.fixture
def app(deskhand, desktop):
    deskhand.env |= desktop.variables
    return desktop.form("gtk3", ["button:First", "button:Second"], ["label:busy"], ["entry:Name"], ["canvas"])


def begin(deskhand, app, *script, flags=("--yes",)):
    return deskhand.terminal(*flags, "--window", app.title, "the task", script=[look(app), *script])


def interrupt(how, child, app):
    """Step in between the first click of BATCH and the second."""
    until(lambda: app.events("click"), 60)
    if how == "ctrl-c":
        child.sendintr()
        child.expect("Interrupted")
    else:
        app.desktop.run("xdotool", "mousemove", *how)
    app.order("set", "busy", "ready")
    child.expect(PAUSE)
    app.expect(["click", "First"])


def test_ctrl_c_stops_a_batch_and_the_model_learns_how_far_it_got(deskhand, server, app):
    interrupt("ctrl-c", child := begin(deskhand, app, act(app, *BATCH), act(app, click("Second"))), app)
    child.sendline("")
    assert finish(child) == 0
    assert re.findall(r"(First|Second)\W+(?:delivered|uncertain)", server.results[1]) == ["First"]
    app.expect(["click", "First"], ["click", "Second"])


def test_the_desktop_still_works_wherever_ctrl_c_lands(deskhand, app):
    waits = [act(app, {"do": "wait", "text": f"never {number}"}) for number in range(45)]
    child = begin(deskhand, app, *waits, act(app, click("First")))
    for number in range(len(waits)):
        child.expect(f"never {number}")
        time.sleep(0.03 + number / 3000)
        child.sendintr()
        reply(child, PAUSE, "")
    assert finish(child) == 0
    app.expect(["click", "First"])


@pytest.mark.parametrize("corner", [(0, 0), (9999, 9999)])
def test_a_corner_pauses_a_batch_which_goes_on_after_the_user_has_taken_over(deskhand, app, corner):
    interrupt(corner, child := begin(deskhand, app, act(app, *BATCH)), app)
    app.move(700, 500)
    app.desktop.run("xdotool", "mousemove", 300, 300)
    child.sendline("")
    assert finish(child) == 0
    app.expect(["click", "First"], ["click", "Second"])


@pytest.mark.parametrize("how", ["ctrl-c", (0, 0)], ids=["ctrl-c", "corner"])
def test_a_correction_at_a_pause_ends_the_batch_and_is_the_users_word(deskhand, server, app, how):
    interrupt(how, child := begin(deskhand, app, act(app, *BATCH)), app)
    child.sendline("leave the other one")
    assert finish(child) == 0
    assert "leave the other one" in said(server, "user") and "leave the other one" not in said(server, "tool")
    app.expect(["click", "First"])


@pytest.mark.parametrize("how", ["ctrl-c", (0, 0)], ids=["ctrl-c", "corner"])
def test_q_at_a_pause_quits(deskhand, server, app, how):
    interrupt(how, child := begin(deskhand, app, act(app, *BATCH)), app)
    child.sendline("q")
    assert finish(child) == 130 and len(server.requests) == 2
    app.expect(["click", "First"])


def test_with_no_terminal_a_corner_ends_the_run(deskhand, app):
    app.desktop.run("xdotool", "mousemove", 0, 0)
    done = deskhand.run("--yes", "--window", app.title, "the task", script=[act(app, click("First"))])
    assert done.returncode == 130 and "corner" in done.stderr
    app.expect()


def test_ctrl_c_in_a_drag_leaves_no_button_down(deskhand, app):
    (x, y), (left, top, width, height) = until(lambda: painted_spot(app)), app.box
    x, y = 1000 * (x - left) // width, 1000 * (y - top) // height
    drags = [{"do": "drag", "x": x, "y": y, "to": f"{x + 100},{y}"}] * 20
    child = begin(deskhand, app, look(app, image=True), act(app, *drags, intent="draw"))
    until(lambda: app.events("mouse"), 60)
    child.sendintr()
    child.expect(PAUSE)
    app.order("busy", 0)
    moves = [event[1] for event in app.events("mouse")]
    assert moves.count("down") == moves.count("up") < 20


def test_ctrl_c_among_chords_leaves_no_key_down(deskhand, app):
    from Xlib.display import Display

    child = begin(deskhand, app, act(app, click("Name"), *[{"do": "key", "text": "shift+a"}] * 40))
    until(lambda: app.text("Name"), 60)
    child.sendintr()
    child.expect(PAUSE)
    display = Display(app.desktop.variables["DISPLAY"])
    held = display.query_keymap()
    display.close()
    assert not any(held) and len(app.text("Name")) < 40


def test_e_edits_the_text_and_the_model_is_told_what_was_typed(deskhand, server, app):
    child = begin(deskhand, app, act(app, type_in("Name", "Ada")), flags=())
    reply(child, ALLOW, "e")
    child.expect("text:")
    child.send("\x7f\x7f\x7fGrace 好\r")
    assert "Grace 好" in reply(child, ALLOW, "")
    assert finish(child) == 0
    assert {event[2] for event in app.events("text")} == {"Grace 好"}
    assert "user changed" in server.results[1] and "Grace 好" in server.results[1]


def point(child, app):
    reply(child, ALLOW, "p")
    child.expect("point at")
    app.desktop.run("xdotool", "mousemove", *until(lambda: painted_spot(app)))
    child.sendline("")


@pytest.mark.parametrize("toolkit", ["gtk3", "tk"])
@pytest.mark.parametrize("choice", ["name", "ref"])
def test_p_replaces_the_models_choice_with_what_the_user_points_at(deskhand, server, desktop, toolkit, choice):
    deskhand.env |= desktop.variables
    app = desktop.form(toolkit, ["button:Apples"], [{"is": "button:Pears", "paint": True}])

    def wrong(request):
        return act(app, click("Apples" if choice == "name" else ref(request, "Apples")))

    point(child := begin(deskhand, app, wrong, flags=()), app)
    assert "Pears" in reply(child, ALLOW, "y")
    assert finish(child) == 0
    app.expect(["click", "Pears"])
    assert "user changed" in server.results[1] and "Pears" in server.results[1]


def test_a_sensitive_control_that_was_pointed_at_is_still_asked_about(deskhand, desktop):
    deskhand.env |= desktop.variables
    app = desktop.form("gtk3", ["button:Keep"], [{"is": "button:Delete", "paint": True}])
    point(child := begin(deskhand, app, act(app, click("Keep")), flags=()), app)
    reply(child, ALLOW, "")
    reply(child, "type y", "n")
    assert finish(child) == 0
    app.expect()


def test_pointing_outside_the_window_clicks_nothing(deskhand, server, app):
    child = begin(deskhand, app, act(app, click("First")), flags=())
    reply(child, ALLOW, "p")
    reply(child, "point at", "")
    assert finish(child) == 0 and "NOT_FOUND" in server.results[1]
    app.expect()


def test_words_at_the_gate_refuse_and_reach_the_model_apart_from_tool_output(deskhand, server, app):
    child = begin(deskhand, app, act(app, click("First")), flags=())
    reply(child, ALLOW, "use the other button")
    assert finish(child) == 0 and "DENIED" in server.results[1]
    assert server.requests[-1]["messages"][-1] == {"role": "user", "content": "use the other button"}
    assert "other button" not in said(server, "tool")
    app.expect()


@posix_only
def test_ctrl_c_in_the_first_import_of_a_package_lets_that_import_finish(tmp_path, monkeypatch):
    """cv2, for one, refuses a second try."""
    source = "import signal, threading, time\nopen(__file__ + '.runs', 'a').write('x')\n"
    source += "signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)\ntime.sleep(0.3)\nvalue = 1\n"
    (tmp_path / "fragile.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(KeyboardInterrupt), agent.uninterrupted():
        import_module("fragile")
    assert "fragile" in sys.modules
    assert import_module("fragile").value == 1 and (tmp_path / "fragile.py.runs").read_text() == "x"
