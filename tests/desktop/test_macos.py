"""What the macOS desktop asks of Quartz and AX, against a fake with the signatures and numbers of pyobjc's metadata."""

import sys
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from support.screens import Clipboard, Screens

import agent

COMMAND, OPTION, SHIFT = 1 << 20, 1 << 19, 1 << 17
LEFT_DOWN, LEFT_UP, RIGHT_DOWN, RIGHT_UP, MOVED, DRAGGED = range(1, 7)
NO_VALUE, CANNOT_COMPLETE = -25212, -25204


class Mac:
    """Both frameworks. `events` is what was posted. An accessibility element is a dict of its attributes."""

    kCGEventLeftMouseDown, kCGEventLeftMouseUp, kCGEventRightMouseDown, kCGEventRightMouseUp = 1, 2, 3, 4
    kCGEventMouseMoved, kCGEventLeftMouseDragged, kCGMouseButtonLeft, kCGMouseButtonRight = 5, 6, 0, 1
    kCGEventFlagMaskCommand, kCGEventFlagMaskAlternate, kCGEventFlagMaskShift = COMMAND, OPTION, SHIFT
    kCGHIDEventTap, kCGMouseEventClickState, kCGScrollEventUnitLine, kCFBooleanTrue = 0, 1, 1, True
    kCGNullWindowID, kCGWindowListOptionOnScreenOnly, kCGWindowListExcludeDesktopElements = 0, 1, 16

    def __init__(self):
        self.events, self.windows, self.session, self.system, self.program, self.under = [], [], {}, {}, {}, None
        self.layout = {0: "a", 1: "s", 9: "v", 12: "q"}
        self.may_record = self.is_trusted = True

    def add(self, number, title, box=(-900, 50, 800, 600), pid=7, layer=0, alpha=1):
        bounds = dict(zip(("X", "Y", "Width", "Height"), map(float, box)))
        info = {"Number": number, "OwnerPID": pid, "OwnerName": "TextEdit", "Bounds": bounds, "Layer": layer}
        info |= {"Alpha": alpha} | ({"Name": title} if title else {})
        self.windows.append({f"kCGWindow{key}": value for key, value in info.items()})

    def sent(self, *fields):
        return [tuple(event.get(field) for field in fields) for event in self.events]

    def CGPreflightScreenCaptureAccess(self):
        return self.may_record

    def AXIsProcessTrusted(self):
        return self.is_trusted

    def CGSessionCopyCurrentDictionary(self):
        return self.session

    def CGMainDisplayID(self):
        return 1

    def CGDisplayBounds(self, display):
        return SimpleNamespace(size=SimpleNamespace(width=1920.0, height=1080.0))

    def CGWindowListCopyWindowInfo(self, options, relative_to):
        assert (options, relative_to) == (17, 0)
        return self.windows

    def CGEventCreateMouseEvent(self, source, kind, point, button):
        return {"kind": kind, "point": point, "button": button}

    def CGEventCreateScrollWheelEvent(self, source, unit, wheels, lines):
        assert (unit, wheels) == (1, 1)
        return {"lines": lines}

    def CGEventCreateKeyboardEvent(self, source, code, is_down):
        return {"code": code, "down": is_down}

    def CGEventKeyboardGetUnicodeString(self, event, most, length, text):
        return 1, self.layout.get(event["code"], "?")

    def CGEventKeyboardSetUnicodeString(self, event, units, text):
        event["text"] = text.encode("utf-16-le")[: 2 * min(units, 20)].decode("utf-16-le")

    def CGEventSetIntegerValueField(self, event, field, value):
        event[{1: "clicks"}[field]] = value

    def CGEventSetFlags(self, event, flags):
        event["flags"] = flags

    def CGEventPost(self, tap, event):
        self.events.append(event)

    def AXUIElementCreateSystemWide(self):
        return self.system

    def AXUIElementCreateApplication(self, pid):
        return self.program

    def AXUIElementSetMessagingTimeout(self, element, seconds):
        return 0

    def AXUIElementCopyAttributeValue(self, element, name, out):
        return (0, element[name]) if name in element else (NO_VALUE, None)

    def AXUIElementSetAttributeValue(self, element, name, value):
        element[name] = value

    def AXUIElementPerformAction(self, element, action):
        element["did"] = action

    def AXUIElementGetPid(self, element, out):
        return 0, element["pid"]

    def AXUIElementCopyElementAtPosition(self, element, x, y, out):
        return (0, self.under) if self.under else (CANNOT_COMPLETE, None)


@pytest.fixture
def mac():
    return Mac()


@pytest.fixture
def macos(mac, monkeypatch):
    Screens(monkeypatch, scale=2)
    mac.pasteboard = []
    appkit = Mock(**{"NSPasteboard.generalPasteboard.return_value.types": lambda: mac.pasteboard})
    for name, module in {"Quartz": mac, "ApplicationServices": mac, "AppKit": appkit}.items():
        monkeypatch.setitem(sys.modules, name, module)
    return agent.MacOs()


def test_windows_are_listed_with_their_sheets_and_without_badges_or_the_dock(macos, mac):
    mac.add(1, "Dock", layer=20)
    mac.add(2, "", layer=101)
    mac.add(3, "Fonts", layer=3)
    mac.add(4, "Window", box=(-890, 55, 66, 20))
    mac.add(5, "Invisible", alpha=0)
    mac.add(6, "Other", pid=8)
    mac.add(7, "", box=(-700, 80, 400, 200))
    mac.add(8, "", box=(500, 80, 400, 200))
    mac.add(9, "笔记")
    mac.system["AXFocusedApplication"] = {"pid": 7}
    *others, main = macos.windows()
    states = [(3, False, 0, False), (6, False, 0, False), (7, True, 9, True), (8, False, 0, False)]
    assert [(window.id, window.focused, window.owner, window.modal) for window in others] == states
    assert main == agent.Window(9, 7, "textedit", "笔记", agent.Box(-900, 50, 800, 600))
    assert [popup.id for popup in macos.popups(main)] == [2]


def test_a_window_is_raised_within_its_program(macos, mac):
    other, wanted = mac.program["AXWindows"] = [{"AXTitle": "Other"}, {"AXTitle": "Main"}]
    macos.activate(agent.Window(1, 7, "", "Main", agent.Box(0, 0, 9, 9)))
    assert mac.program["AXFrontmost"] is True and wanted["did"] == "AXRaise" and "did" not in other


def test_a_point_belongs_to_the_window_s_program_even_in_a_page_or_with_no_tree(macos, mac):
    mac.add(1, "Main")
    assert (macos.pid_at((-800, 60)), macos.pid_at((5, 5))) == (7, 0)
    mac.under = {"pid": 99, "AXWindow": {"pid": 8}}
    assert macos.pid_at((-800, 60)) == 8


@pytest.mark.parametrize("scale", [1, 2, 3])
def test_a_picture_has_one_pixel_for_each_point_whatever_the_screen_gives(macos, scale):
    macos.camera.mss.scale = scale
    pixels = macos.capture(agent.Window(1, 7, "", "", agent.Box(-900, -50, 300, 200)))
    assert pixels.shape == (200, 300, 3) and list(pixels[150, 250]) == [-650 % 256, 100, 255]
    assert "1920 x 1080" in macos.checks()["screen size"]()


def test_a_double_click_counts_its_clicks_and_a_right_click_has_its_own_button(macos, mac):
    macos.click((-5, 9), "left", 2)
    macos.click((-5, 9), "right", 1)
    double = [(MOVED, 0, 0), (LEFT_DOWN, 0, 1), (LEFT_UP, 0, 1), (LEFT_DOWN, 0, 2), (LEFT_UP, 0, 2)]
    assert mac.sent("kind", "button", "clicks") == [*double, (MOVED, 0, 0), (RIGHT_DOWN, 1, 1), (RIGHT_UP, 1, 1)]
    assert set(mac.sent("point", "flags")) == {((-5, 9), 0)}


def test_a_drag_is_made_of_drag_events(macos, mac):
    macos.drag([(1, 1), (5, 5)])
    assert mac.sent("kind", "point") == [(MOVED, (1, 1)), (LEFT_DOWN, (1, 1)), (DRAGGED, (5, 5)), (LEFT_UP, (5, 5))]


def test_a_notch_is_three_lines_and_down_is_negative(macos, mac):
    macos.scroll((1, 1), 2)
    macos.scroll((1, 1), -1)
    assert mac.sent("lines") == [(None,), (-3,), (-3,), (None,), (3,)]


@pytest.mark.parametrize(
    ("chord", "code", "flags"),
    [("ctrl+s", 1, COMMAND), ("cmd+ctrl+shift+s", 1, COMMAND | SHIFT), ("option+left", 123, OPTION), ("f5", 96, 0)],
)
def test_command_stands_for_ctrl_and_is_not_left_held(macos, mac, chord, code, flags):
    macos.key(agent.Step("key", text=chord).chord())
    assert mac.sent("code", "down", "flags") == [(code, True, flags), (code, False, 0)]


@pytest.mark.parametrize(("layout", "code"), [({0: "q", 12: "a"}, 12), ({0: "ф"}, 0)], ids=["French", "Russian"])
def test_select_all_is_found_in_the_person_s_layout(macos, mac, layout, code):
    mac.layout = layout
    macos.key("ctrl+a")
    assert set(mac.sent("code")) == {(code,)}


def test_the_risky_keys_are_those_with_command():
    def is_risky(chord):
        snapshot = agent.Snapshot(agent.Window(1, 7, "", "", agent.Box(0, 0, 9, 9)))
        return bool(agent.risks(agent.Step("key", text=chord), None, snapshot, agent.MacOs.shortcuts))

    risky = "cmd+q ctrl+q super+q command+shift+w cmd+backspace cmd+enter cmd+space cmd+option+esc cmd+shift+d"
    assert all(map(is_risky, risky.split())) and not any(map(is_risky, ["cmd+s", "super+c", "option+backspace"]))


def test_text_of_any_script_arrives_whole_with_no_modifiers(macos, mac):
    macos.write(text := "a你好" + "😀" * 25, ExitStack())
    assert "".join(piece for piece, is_down in mac.sent("text", "down") if is_down) == text
    assert mac.sent("down", "flags") == [(True, 0), (False, 0)] * 3


@pytest.mark.parametrize(("held", "types"), [("kept", ["public.utf8-plain-text", "NSStringPboardType"]), (None, None)])
def test_lines_are_pasted_and_the_clipboard_is_put_back(macos, mac, monkeypatch, held, types):
    clipboard, mac.pasteboard = Clipboard(monkeypatch, held), types
    with ExitStack() as afterwards:
        macos.write("one\ntwo", afterwards)
        assert clipboard.text == "one\ntwo" and mac.sent("code", "flags") == [(9, COMMAND), (9, 0)]
    assert clipboard.text == (held or "")


def test_a_clipboard_that_could_not_be_put_back_is_left_alone(macos, mac, monkeypatch):
    clipboard, mac.pasteboard = Clipboard(monkeypatch, "kept"), ["public.utf8-plain-text", "public.rtf"]
    with pytest.raises(agent.ToolError, match="would be lost"):
        macos.paste("new", ExitStack())
    assert clipboard.text == "kept" and not mac.events


@pytest.mark.parametrize(
    ("grant", "check", "pane"),
    [("may_record", "capture", "Screen Recording"), ("is_trusted", "input", "Accessibility")],
)
def test_a_missing_permission_stops_all_use_and_says_where_to_grant_it(macos, mac, grant, check, pane):
    setattr(mac, grant, False)
    for use in macos.windows, macos.checks()[check]:
        with pytest.raises(agent.ToolError, match=f"System Settings > Privacy & Security > {pane}"):
            use()


def test_a_locked_screen_is_refused(macos, mac):
    assert not macos.obstacle(None)
    mac.session["CGSSessionScreenIsLocked"] = True
    assert "locked" in macos.obstacle(None)
