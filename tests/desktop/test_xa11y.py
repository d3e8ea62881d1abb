"""The tree of Windows and macOS: for real against xa11y's Linux backend, and on trees shaped as the other two are."""

import multiprocessing
import signal
import sys
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import support.desktop
from support.desktop import click, magenta, type_in
from support.runner import ROOT, until

import agent
from agent import Box, Element, Window


@pytest.fixture
def desktop(desktop, monkeypatch):
    monkeypatch.setattr(support.desktop, "AGENT", ROOT / "tests/support/xa11y_agent.py")
    return desktop


def test_a_form_is_read_filled_and_pressed_and_its_password_is_never_read(desktop):
    rows = ["entry:Name"], ["password:Key"], ["check:Tick", "button:Apply", {"is": "button:Later", "off": True}]
    app, client = desktop.served("gtk3", *rows, menu={"File": {"Open": None}})
    app.order("set", "Key", "hunter2")
    seen, resting = client.look(app), desktop.pointer()
    assert seen.ref("button", "Later", "disabled") and seen.ref("password", "Key") and not seen.images
    assert "●" not in seen and "Open" not in seen
    reply = client.act(app, type_in("Name", "你好"), type_in("Key", "swordfish"), click("Tick"), click("Apply"))
    assert "verified" in reply and reply.ref("Tick", "checked") and desktop.pointer() == resting
    assert client.act(app, click("File > Open")).ok
    app.expect(["check", "Tick", True], ["click", "Apply"], ["menu", "Open"])
    assert (app.text("Name"), app.text("Key")) == ("你好", "swordfish")
    assert "hunter2" not in client.log() and "swordfish" not in client.log()

    family = psutil.Process(client.process.pid).children()
    client.process.kill()
    assert family and until(lambda: not any(agent.is_running(child.pid) for child in family))


def test_a_frozen_application_is_reported_and_read_again_once_it_thaws(desktop):
    app, client = desktop.served("gtk3", ["button:Apply", "button:Other"])
    app.process.send_signal(signal.SIGSTOP)
    assert "UNRESPONSIVE" in client.look(app)
    app.process.send_signal(signal.SIGCONT)
    assert client.look(app).ref("button", "Apply")


def test_a_huge_table_is_given_up_and_what_is_round_it_is_still_read(desktop):
    app, client = desktop.served("gtk3", ["list:20000"], ["button:Apply", "button:Other"])
    first = client.look(app)
    assert first.ref("button", "Apply") and "incomplete" in first
    app.order("busy", 0)
    second = client.look(app)
    assert second.ref("button", "Apply") and "incomplete" not in second and "off screen" in second


@pytest.mark.parametrize(
    "files",
    [
        {"sitecustomize.py": "import sys; sys.modules['xa11y'] = None", "onnxruntime.py": "raise ImportError"},
        {"xa11y.py": "import os; os._exit(1)"},
    ],
    ids=["with neither xa11y nor OCR", "with an xa11y that crashes"],
)
def test_sight_still_works(desktop, tmp_path, files):
    for name, code in files.items():
        (tmp_path / name).write_text(code)
    rows = [{"is": "button:Apply", "paint": True}, "button:Other"]
    app, client = desktop.served("gtk3", rows, env={"PYTHONPATH": str(tmp_path)})
    seen = client.look(app)
    step = {"do": "click", **magenta(seen.images[0])} if "onnxruntime.py" in files else click("Apply")
    assert "button" not in seen and client.act(app, step, intent="apply it").ok
    app.expect(["click", "Apply"])


# The roles and raw keys below are those of xa11y 0.15.4's sources for Windows and macOS.

PLACE = Box(-900, 100, 800, 600)


def node(role, name=None, *children, box=PLACE, **more):
    usual = {"value": None, "description": None, "checked": None, "stable_id": None, "raw": {}}
    states = {"visible": True, "enabled": True, "expanded": None, "focused": False, "selected": False}
    bounds = box and SimpleNamespace(**box._asdict())
    return SimpleNamespace(
        role=role, name=name, bounds=bounds, children=lambda: list(children), **usual | states | more
    )


@pytest.fixture
def read(monkeypatch):
    """Give a function that reads a window of a program which has these top-level nodes."""
    xa11y = Mock(XA11yError=LookupError, __spec__=Mock())
    xa11y.ShellSurface.by_kind.side_effect = LookupError
    monkeypatch.setitem(sys.modules, "xa11y", xa11y)
    tree = agent.Xa11y()
    tree.pipe, theirs = ends = multiprocessing.Pipe()
    threading.Thread(target=agent.Xa11yWorker(theirs).serve, daemon=True).start()

    def read(*tops, title="Main", box=PLACE, whole=False):
        xa11y.App.by_pid.return_value = node("application", None, *tops)
        root = Element("window", "", box)
        assert tree.read(Window(1, 7, "app", title, box, focused=True), root, whole=whole)
        return {str(element): element for element in root.descendants()}

    read.xa11y = xa11y
    yield read
    ends[0].close()


def test_places_are_taken_as_they_are_and_a_title_bar_is_left_out(read):
    bar = node("group", None, node("button", "Close"), raw={"control_type_id": 50037})
    with_border = PLACE.grown(7, 7)
    found = read(node("window", "Main", bar, node("button", "Save", box=Box(-850, 150, 80, 30)), box=with_border))
    assert list(found) == ['frame "Main"', 'button "Save"'] and found['button "Save"'].box == (-850, 150, 80, 30)


def test_a_dialog_is_found_within_its_owner_and_no_other_window_stands_in_for_it(read):
    place = Box(-700, 300, 300, 150)
    owner = node(
        "window", "Main", node("static_text", "Private"), node("dialog", None, node("button", "OK"), box=place)
    )
    assert list(read(owner, title="", box=place)) == ['dialog ""', 'button "OK"']
    assert not read(owner, title="Unknown to the tree", box=Box(0, 0, 50, 50))


def test_each_system_s_password_fields_are_known(read, monkeypatch):
    styles = {0x10: 0x50010020, 0x20: 0x50010080}  # The first has ES_PASSWORD.
    monkeypatch.setattr(agent, "win32_library", lambda _: Mock(GetWindowLongW=lambda handle, _: styles[handle]))
    fields = [
        node("text_field", "AppKit", value="x", raw={"ax_role": "AXTextField", "ax_subrole": "AXSecureTextField"}),
        node("text_field", "WPF", value="x", raw={"class_name": "PasswordBox"}),
        node("text_field", "Classic", value="x", raw={"class_name": "Edit"}, stable_id="hwnd:0x10"),
        node("text_field", "Plain", value="x", raw={"class_name": "Edit"}, stable_id="hwnd:0x20"),
    ]
    expected = ['password "AppKit"', 'password "WPF"', 'password "Classic"', 'entry "Plain" = "x"']
    assert list(read(node("window", "Main", *fields)))[1:] == expected


def test_notepad_s_document_is_a_field_and_a_browser_s_is_not(read):
    text = node("web_area", "Text editor", value="one\rtwo", raw={"class_name": "RichEditD2DPT"})
    found = read(node("window", "Main", text, node("web_area", "Page", value="about:blank")))
    assert list(found)[1:] == ['entry "Text editor" = "one\\ntwo"', 'document web "Page"']


def test_a_tree_with_no_words_but_its_menus_leaves_the_window_to_sight(read):
    bar = node("menu_bar", "Application", node("menu_item", "File"))
    assert not read(node("window", "Main", bar, node("group", None, node("button"), node("image"))))


def test_rows_that_are_scrolled_away_are_opened_only_by_a_search(read):
    away = node("table_row", None, node("static_text", "Last", box=PLACE.moved(0, 900)), box=PLACE.moved(0, 900))
    table = node("table", "Files", node("table_row", None, node("static_text", "First")), away)
    window = node("window", "Main", node("group", None, table, raw={"ax_role": "AXScrollArea"}))
    assert 'label "First"' in read(window) and "Last" not in str(list(read(window)))
    assert 'label "Last" off screen' in read(window, whole=True)


def test_on_macos_the_menu_bar_is_read_without_the_apple_menu_or_closed_menus(read, monkeypatch):
    closed = node("menu", None, node("menu_item", "Save"), box=Box(0, 900, 0, 0))
    bar = node("menu_bar", None, node("menu_item", "Apple"), node("menu_item", "File", closed))
    read.xa11y.ShellSurface.by_kind.side_effect = [Mock(pid=7, as_element=lambda: bar)]
    monkeypatch.setattr(sys, "platform", "darwin")
    found = read(node("window", "Main", node("button", "OK")))
    assert list(found) == ['frame "Main"', 'button "OK"', 'menu item "File"']
