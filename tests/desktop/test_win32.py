"""What the Windows desktop asks of Win32 and pyautogui, against fakes. The numbers are those of the Windows headers."""

import ctypes
import os
import struct
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from support.runner import ROOT, clean_environment
from support.screens import Clipboard, Screens

import agent

CAPTIONED, POPUP, MEDIUM, HIGH = 0x00CF0000, -0x80000000, 0x2000, 0x3000  # A style is a signed LONG.
EXTENDED, UP, UNICODE = 1, 2, 4
DWORD, WORD = ctypes.c_uint32, ctypes.c_uint16


class KEYBDINPUT(ctypes.Structure):
    _fields_ = [("key", WORD), ("scan", WORD), ("flags", DWORD), ("time", DWORD), ("extra", ctypes.c_size_t)]


class MOUSEINPUT(ctypes.Structure):
    _fields_ = [("dx_dy_data_flags_time", DWORD * 5), ("extra", ctypes.c_size_t)]


class INPUT(ctypes.Structure):
    class Union(ctypes.Union):
        _fields_ = [("mouse", MOUSEINPUT), ("keyboard", KEYBDINPUT)]

    _fields_ = [("type", DWORD), ("of", Union)]


class System:
    """The four libraries and pyautogui. `events` is the input that was sent. A process's handles are its id."""

    def __init__(self):
        self.events, self.windows, self.front, self.formats = [], {}, None, [13, 16, 1, 7]
        self.levels, self.programs = {os.getpid(): MEDIUM, 7: MEDIUM}, {7: r"C:\Apps\Editor.EXE"}
        self.is_unlocked = self.has_dwm = self.takes_input = True

    def add(self, handle, title, **more):
        usual = {"pid": 7, "kind": "Main", "style": CAPTIONED, "extra_style": 0, "owner": None, "cloaked": 0}
        usual |= {"sides": (-1000, -100, -200, 500), "visible": True, "enabled": True, "iconic": False}
        self.windows[handle] = SimpleNamespace(title=title, **usual | more)

    def library(self, _name):
        def tell(what):
            return lambda handle, *_: getattr(self.windows[handle], what)

        def write(what):
            return lambda handle, out, *_: setattr(getattr(out, "_obj", out), "value", tell(what)(handle))

        functions = {name: getattr(self, name) for name in dir(self) if name[0].isupper()} | {
            "EnumWindows": lambda take, context: [take(handle, context) for handle in self.windows],
            "GetForegroundWindow": lambda: self.front,
            "GetWindow": tell("owner"),
            "GetWindowLongW": lambda handle, index: tell({-16: "style", -20: "extra_style"}[index])(handle),
            "GetWindowTextW": write("title"),
            "GetClassNameW": write("kind"),
            "GetWindowThreadProcessId": write("pid"),
            "IsWindowVisible": tell("visible"),
            "IsWindowEnabled": tell("enabled"),
            "IsIconic": tell("iconic"),
            "ShowWindowAsync": lambda *arguments: self.events.append(("show", *arguments)),
            "SetCursorPos": lambda *point: self.events.append(("move", *point)),
            "OpenInputDesktop": lambda *_: self.is_unlocked,
            "OpenProcess": lambda _access, _inherit, pid: pid,
            "QueryFullProcessImageNameW": lambda pid, _, out, size: setattr(out, "value", self.programs.get(pid, "")),
            "EnumClipboardFormats": lambda last: [*self.formats, 0][[0, *self.formats].index(last)],
            "MapVirtualKeyW": lambda key, _: {0x24: 0x47, 0x53: 0x1F, 0x56: 0x2F}[key],
            "VkKeyScanW": lambda code: 0xBB if chr(code) == "=" else -1,  # As on a Russian layout.
        }
        return Mock(**{name: Mock(side_effect=function) for name, function in functions.items()})

    def DwmGetWindowAttribute(self, handle, attribute, out, _size):
        if not self.has_dwm:
            return -1
        if attribute == 14:
            out._obj.value = self.windows[handle].cloaked
        if attribute == 9:
            out[:] = self.windows[handle].sides
        return 0

    def GetWindowRect(self, handle, out):
        out[:] = [side + border for side, border in zip(self.windows[handle].sides, (-7, 0, 7, 7))]

    def SetForegroundWindow(self, handle):
        """It works only for whoever sent the last input."""
        if any(event[0] == "key" for event in self.events):
            self.front = handle
        return self.front == handle

    def OpenProcessToken(self, process, _access, out):
        out._obj.value = process
        return process in self.levels

    def GetTokenInformation(self, token, kind, out, *_):
        sid = struct.pack("<BB6sI", 1, 1, b"\0\0\0\0\0\x10", self.levels[token.value])
        struct.pack_into("PI0P12s", out, 0, ctypes.addressof(out) + 16, 0x60, sid)
        return kind == 25

    def SendInput(self, count, data, size):
        assert size == ctypes.sizeof(INPUT) == 40 and len(data) == count * size
        for one in (INPUT * count).from_buffer_copy(data):
            assert one.type == 1
            self.events.append(("key", one.of.keyboard.key, one.of.keyboard.scan, one.of.keyboard.flags))
        return count * self.takes_input

    def pyautogui(self):
        def recorded(name):
            return lambda *values, **named: self.events.append((name, *values, *named.values()))

        @contextmanager
        def hold(keys):
            self.events += [("down", key) for key in keys]
            yield
            self.events += [("up", key) for key in keys]

        inputs = {name: recorded(name) for name in ("click", "scroll", "press", "mouseDown", "mouseUp")}
        return SimpleNamespace(hold=hold, isValidKey=lambda key: key != "f0", size=lambda: (1920, 1080), **inputs)


@pytest.fixture
def system():
    return System()


@pytest.fixture
def win32(system, monkeypatch):
    Screens(monkeypatch)
    monkeypatch.setattr(ctypes, "WinDLL", system.library, raising=False)
    monkeypatch.setattr(ctypes, "WINFUNCTYPE", ctypes.CFUNCTYPE, raising=False)
    monkeypatch.setitem(sys.modules, "pyautogui", system.pyautogui())
    agent.win32_library.cache_clear()
    yield agent.Win32()
    agent.win32_library.cache_clear()


def test_per_monitor_awareness_is_set_before_any_library_can_ask_for_less():
    code = """if True:
        import ctypes, sys, unittest.mock, agent
        def set_awareness(context):
            print(ctypes.c_ssize_t(context.value).value, {"pyautogui", "mss", "xa11y", "cv2"} & set(sys.modules))
        ctypes.windll = ctypes.WinDLL = unittest.mock.Mock()
        ctypes.windll.user32.SetProcessDpiAwarenessContext = set_awareness
        ctypes.WinDLL().GetStdHandle.return_value = 1
        agent.read_config, agent.dispatch = dict, lambda _: print("command", flush=True)
        sys.platform = "win32"
        agent.main()
    """
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=clean_environment(), capture_output=True)
    assert done.stdout.splitlines() == [b"-4 set()", b"command"], done.stderr


def test_windows_are_listed_without_overlays_menus_or_those_of_other_desktops(win32, system):
    system.add(1, "Overlay", style=POPUP, extra_style=0x080800A8)
    system.add(2, "", kind="#32768", style=POPUP)
    system.add(3, "Question", owner=4)
    system.add(4, "笔记", enabled=False)
    system.add(5, "Elsewhere", cloaked=2)
    system.add(6, "Unseen", visible=False)
    system.add(7, "Program Manager", kind="Progman")
    system.front = 3
    dialog, main = win32.windows()
    assert (dialog.title, dialog.owner, dialog.modal, dialog.focused) == ("Question", 4, True, True)
    assert main == agent.Window(4, 7, "editor", "笔记", agent.Box(-1000, -100, 800, 600))
    assert [popup.id for popup in win32.popups(main)] == [2]
    system.has_dwm = False
    assert win32.describe(4).box == (-1007, -100, 814, 607)


def test_a_console_is_a_terminal_whatever_runs_in_it(win32, system):
    system.add(1, "Anything", kind="ConsoleWindowClass")
    assert win32.is_terminal(win32.describe(1))


def test_a_minimised_window_is_restored_and_raised_though_windows_first_refuses(win32, system):
    system.add(1, "Main", iconic=True)
    win32.activate(win32.describe(1))
    assert system.events == [("show", 1, 9), ("key", 0xE8, 0, 0), ("key", 0xE8, 0, UP)] and system.front == 1


def test_a_monitor_with_a_negative_origin_is_pictured_and_clicked(win32, system):
    pixels = win32.capture(agent.Window(1, 7, "", "", agent.Box(-1290, -100, 300, 200)))
    assert not pixels[:, :10].any() and list(pixels[5, 30]) == [-1260 % 256, -95 % 256, 255]
    win32.click((-1260, -95), "left", 2)
    win32.click((5, 5), "right", 1)
    expected = [("move", -1260, -95), ("click", 2, 0.04, "primary"), ("move", 5, 5), ("click", 1, 0.04, "secondary")]
    assert system.events == expected


def test_a_notch_is_120_and_down_is_negative(win32, system):
    win32.scroll((1, 2), 2)
    win32.scroll((1, 2), -1)
    assert [event[1] for event in system.events if event[0] == "scroll"] == [-120, -120, 120]


def test_a_drag_holds_the_button_along_its_path(win32, system):
    win32.drag([(-5, 0), (9, 9)])
    assert system.events == [("move", -5, 0), ("mouseDown",), ("move", -5, 0), ("move", 9, 9), ("mouseUp",)]


def test_text_goes_as_unicode_events_with_a_pair_for_each_surrogate(win32, system):
    win32.write("<好😀", ExitStack())
    units = 0x3C, 0x597D, 0xD83D, 0xDE00
    assert system.events == [("key", 0, unit, flags) for unit in units for flags in (UNICODE, UNICODE | UP)]


def test_input_that_windows_blocks_is_an_error(win32, system):
    system.takes_input = False
    with pytest.raises(agent.ToolError, match="blocked"):
        win32.write("a", ExitStack())


@pytest.mark.parametrize(
    ("chord", "held", "pressed"),
    [
        ("ctrl+s", "ctrl", [("key", 0x53, 0x1F, 0), ("key", 0x53, 0x1F, UP)]),
        ("shift+home", "shift", [("key", 0x24, 0x47, EXTENDED), ("key", 0x24, 0x47, EXTENDED | UP)]),
        ("super+=", "win", [("press", "=")]),
        ("alt+f4", "alt", [("press", "f4")]),
    ],
)
def test_a_chord_holds_its_modifier_round_its_key_on_any_layout(win32, system, chord, held, pressed):
    win32.key(chord)
    assert system.events == [("down", held), *pressed, ("up", held)]


@pytest.mark.parametrize("chord", ["alt+[", "super+f0"])
def test_a_key_that_the_layout_lacks_sends_not_even_its_modifier(win32, system, chord):
    with pytest.raises(agent.ToolError, match="no key"):
        win32.key(chord)
    assert not system.events


def test_lines_are_pasted_so_that_no_enter_is_pressed_and_the_clipboard_is_put_back(win32, system, monkeypatch):
    clipboard = Clipboard(monkeypatch, "kept")
    with ExitStack() as afterwards:
        win32.write("one\ntwo", afterwards)
        assert clipboard.text == "one\r\ntwo"
    assert system.events == [("down", "ctrl"), ("key", 0x56, 0x2F, 0), ("key", 0x56, 0x2F, UP), ("up", "ctrl")]
    assert clipboard.text == "kept"


@pytest.mark.parametrize("formats", [[8], [15], [13, 0xC0F1]], ids=["a picture", "files", "rich text"])
def test_a_clipboard_that_could_not_be_put_back_is_left_alone(win32, system, monkeypatch, formats):
    clipboard, system.formats = Clipboard(monkeypatch, "kept"), formats
    with pytest.raises(agent.ToolError, match="would be lost"):
        win32.paste("new", ExitStack())
    assert clipboard.text == "kept" and not system.events


def test_an_elevated_window_is_refused_unless_we_are_elevated_too(win32, system):
    system.add(1, "Main")
    window = win32.describe(1)
    assert not win32.obstacle(window)
    system.levels[7] = HIGH
    assert "elevated" in win32.obstacle(window)
    system.levels[os.getpid()] = HIGH
    assert not win32.obstacle(window)
    del system.levels[7]
    assert "elevated" in win32.obstacle(window)


def test_a_locked_screen_is_refused_both_at_its_picture_and_at_its_password(win32, system):
    system.add(1, "Main")
    system.add(2, "Lock", pid=8)
    system.front, system.programs[8] = 2, r"C:\Windows\SystemApps\LockApp.exe"
    assert "locked" in win32.obstacle(win32.describe(1))
    system.front, system.is_unlocked = None, False
    assert "locked" in win32.obstacle(win32.describe(1))
    with pytest.raises(agent.ToolError, match="Unlock"):
        win32.checks()["input"]()


def test_the_doctor_notices_a_pointer_that_is_scaled(win32):
    assert "1920 x 1080" in win32.checks()["screen size"]()
    win32.gui.size = lambda: (1536, 864)
    with pytest.raises(agent.ToolError, match="scaling"):
        win32.checks()["screen size"]()
