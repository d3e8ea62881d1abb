"""A private desktop, applications on it, and a client of `agent.py --serve-mcp`. For tests and benchmarks.

with Desktop() as desktop:
    app = desktop.form("gtk3", ["entry:Name"], ["button:Save"])  # tests/apps/form.py describes forms.
    client = desktop.serve("--yes", "--window", app.title)
    client.act(app, click("Save"))
    app.expect(["click", "Save"])
"""

import base64
import functools
import itertools
import json
import os
import queue
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

from support.runner import AGENT, ROOT, clean_environment, lacking, needs, until

APPS, SYSTEM_PYTHON = ROOT / "tests" / "apps", "/usr/bin/python3"
NEW_GTK = ROOT / ".cache" / "gtk4" / "bin"  # conda-forge's, as .ci/run makes it. Its forms' toolkit is "new-gtk4".
TREES = ["gtk3", "gtk4", "qt", "chromium"]
TOOLKITS = [*TREES, "tk"]
IMPORTS = {
    "gtk3": "import gi; gi.require_version('Gtk', '3.0')",
    "gtk4": "import gi; gi.require_version('Gtk', '4.0')",
    "qt": "import PyQt5.QtWidgets",
    "tk": "import tkinter",
    "chromium": "import shutil; assert shutil.which('chromium')",
}
SETTINGS = {
    "LC_ALL": "C.UTF-8",
    "GSETTINGS_BACKEND": "memory",
    "GIO_USE_VFS": "local",
    "GTK_USE_PORTAL": "0",
    "GDK_DEBUG": "no-portals",
    "GDK_BACKEND": "x11",
    "GSK_RENDERER": "cairo",
    "QT_QPA_PLATFORM": "xcb",
    "SAL_USE_VCLPLUGIN": "gtk3",
    "PYTHONDONTWRITEBYTECODE": "1",
}
ACCESSIBILITY = {"QT_LINUX_ACCESSIBILITY_ALWAYS_ON": "1", "ACCESSIBILITY_ENABLED": "1"}
_numbers = itertools.count(1001)


def python_for(toolkit):
    return str(NEW_GTK / "python") if toolkit == "new-gtk4" else SYSTEM_PYTHON


@functools.cache
def has_toolkit(toolkit):
    command = [python_for(toolkit), "-c", IMPORTS[toolkit.removeprefix("new-")]]
    return os.path.exists(command[0]) and not subprocess.run(command, capture_output=True).returncode


def click(target):
    """A click on a ref or a name."""
    return {"do": "click", "ref" if re.fullmatch(r"e\d+", target) else "target": target}


def type_in(target, text, **more):
    return click(target) | {"do": "type", "text": text, **more}


def key(chord):
    return {"do": "key", "text": chord}


def pixels(image):
    import cv2
    import numpy

    return cv2.imdecode(numpy.frombuffer(image, "uint8"), cv2.IMREAD_COLOR)


def magenta(image, across=0.5):
    """Point at the painted widget in a picture, as a model that sees would. Without one, give None."""
    picture = pixels(image)
    painted = (picture[..., 0] > 200) & (picture[..., 1] < 130) & (picture[..., 2] > 200)
    [ys], [xs] = (painted.sum(1) > 4).nonzero(), (painted.sum(0) > 4).nonzero()
    if not (len(xs) and len(ys)):
        return None
    x, y = xs[0] + across * (xs[-1] - xs[0]), (ys[0] + ys[-1]) / 2
    return {"x": round(1000 * x / picture.shape[1]), "y": round(1000 * y / picture.shape[0])}


class Desktop:
    """Xvfb, a session bus, the accessibility bus and openbox. `env` joins it; `variables` is what that adds.

    One that is not `accessible` is as most users have it: nothing asks its programs for their trees.
    """

    def __init__(self, size="1920x1080", accessible=True):
        needs("Xvfb", "openbox", "dbus-daemon", "dbus-send", "xdotool", "xprop", "xwininfo", "xclip")
        self.size, self.processes, self.lasting = size, [], 0
        self.folder = Path(tempfile.mkdtemp(prefix="desk"))  # A socket's path must be short.
        self.log = (self.folder / "log").open("ab")
        (self.folder / "Xauthority").touch()
        self.variables = SETTINGS | {
            "XAUTHORITY": str(self.folder / "Xauthority"),
            "DBUS_SESSION_BUS_ADDRESS": f"unix:path={self.folder}/bus",
            "XDG_RUNTIME_DIR": str(self.folder),
            **{f"XDG_{kind}_HOME": str(self.folder / kind.lower()) for kind in ("CONFIG", "CACHE", "DATA")},
            **(ACCESSIBILITY if accessible else {}),
        }
        try:
            self.boot()
        except BaseException:
            self.__exit__()
            raise

    @property
    def env(self):
        theirs = "NO_AT_BRIDGE", "GTK_A11Y", "GNOME_ACCESSIBILITY", *ACCESSIBILITY
        return {name: value for name, value in clean_environment().items() if name not in theirs} | self.variables

    def boot(self):
        # Left to choose, Xvfb takes over the socket file of a server in another network namespace, and its clients.
        numbers = random.SystemRandom().sample(range(100, 50_000), 9)
        free = next(number for number in numbers if not os.path.exists(f"/tmp/.X11-unix/X{number}"))
        options = f":{free} -displayfd 1 -screen 0 {self.size}x24 -nolisten tcp -noreset".split()
        self.variables["DISPLAY"] = f":{int(self.spawn('Xvfb', *options, stdout=PIPE).stdout.readline())}"
        address = self.variables["DBUS_SESSION_BUS_ADDRESS"]
        bus = self.spawn("dbus-daemon", "--session", "--nofork", "--print-address", "--address", address, stdout=PIPE)
        bus.stdout.readline()
        # Both calls start their service. The first also sets the root property without which Qt 5 stays off the bus.
        send = functools.partial(self.run, "dbus-send", "--print-reply=literal")
        if not (address := send("--session", "--dest=org.a11y.Bus", "/org/a11y/bus", "org.a11y.Bus.GetAddress")):
            lacking("at-spi2-core")
        registry = "--dest=org.a11y.atspi.Registry", "/org/a11y/atspi/accessible/root"
        send(f"--bus={address}", *registry, "org.a11y.atspi.Accessible.GetChildren")
        self.spawn("openbox", "--startup", f"touch {self.folder}/ready")
        until((self.folder / "ready").exists, 60)
        self.lasting = len(self.processes)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.end(0)
        self.log.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def end(self, kept):
        """End what was started, newest first. Xvfb gets the time to remove its socket."""
        while len(self.processes) > kept:
            process = self.processes.pop()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL if self.processes else signal.SIGTERM)
            process.wait()
            for pipe in filter(None, (process.stdin, process.stdout)):
                with suppress(OSError):
                    pipe.close()

    def clear(self):
        """End every application and client, and put the pointer back."""
        self.end(self.lasting)
        for window in self.windows():
            self.run("xdotool", "windowkill", window)
        until(lambda: not self.windows())
        self.run("xdotool", "mousemove", 5, 300)

    def spawn(self, *command, env=None, **options):
        """Start a program in a process group of its own, which ends with the desktop or at `clear`."""
        usual = {"stdin": DEVNULL, "stdout": self.log, "stderr": self.log, "start_new_session": True}
        self.processes.append(subprocess.Popen(list(map(str, command)), env=self.env | (env or {}), **usual | options))
        return self.processes[-1]

    def run(self, *command):
        """Run a program to its end, and return its output."""
        done = subprocess.run(list(map(str, command)), env=self.env, stdin=DEVNULL, capture_output=True, timeout=60)
        return done.stdout.decode(errors="replace").strip()

    def windows(self):
        return [int(one, 16) for one in re.findall(r"0x\w+", self.run("xprop", "-root", "_NET_CLIENT_LIST"))]

    def window(self, title, other_than=()):
        """Wait for a window with this in its title, and return its id."""

        def find():
            fresh = (one for one in self.windows() if one not in other_than)
            return next((one for one in fresh if title in self.run("xdotool", "getwindowname", one)), None)

        return until(find, 60)

    def start(self, *command, title, record=None, **options):
        """Start an application, and wait for its window."""
        before = self.windows()
        process = self.spawn(*command, stdin=PIPE, **options)
        app = App(self, process, title, self.window(title, before), record)
        until(lambda: "IsViewable" in self.run("xwininfo", "-id", app.id))
        return app

    def form_command(self, toolkit, *rows, title, menu=None):
        """Give the command that shows a form, and the path of its record."""
        if not has_toolkit(toolkit):
            lacking(f"{toolkit} for {python_for(toolkit)}")
        (record := self.folder / f"record{next(_numbers)}").touch()
        spec = json.dumps({"title": title, "rows": rows, "menu": menu or {}})
        script = APPS / f"{toolkit.removeprefix('new-')}_form.py"
        return [python_for(toolkit), str(script), str(record), spec], record

    def form(self, toolkit, *rows, title=None, menu=None, scale=1):
        """Show a form with these rows of widgets. A menu is like {"File": {"Open": None}}."""
        title = title or f"Form {next(_numbers)}"
        command, record = self.form_command(toolkit, *rows, title=title, menu=menu)
        env = {"GDK_SCALE": str(scale), "QT_SCALE_FACTOR": str(scale)}
        app = self.start(*command, title=title, record=record, env=env)
        app.order("busy", 0)
        return app

    def serve(self, *flags, **options):
        return Client(self, *flags, **options)

    def served(self, toolkit, *rows, menu=None, flags=(), **options):
        """Give a form, and a client of a server that has --yes and that window."""
        app = self.form(toolkit, *rows, menu=menu)
        return app, self.serve("--yes", "--window", app.title, *flags, **options)

    def copy(self, data, kind="UTF8_STRING"):
        """Put bytes on the clipboard."""
        owner = self.spawn("xclip", "-quiet", "-selection", "clipboard", "-target", kind, stdin=PIPE)
        owner.stdin.write(data)
        owner.stdin.close()
        until(lambda: self.paste(kind) == data)

    def paste(self, kind="UTF8_STRING"):
        command = ["xclip", "-out", "-selection", "clipboard", "-target", kind]
        with suppress(subprocess.TimeoutExpired):  # An owner that is just leaving never answers.
            return subprocess.run(command, env=self.env, capture_output=True, timeout=3).stdout

    def pointer(self):
        return tuple(map(int, re.findall(r"\d+", self.run("xdotool", "getmouselocation"))[:2]))


class App:
    """A running application: its window, and for a form its own record of what happened."""

    def __init__(self, desktop, process, title, window, record):
        self.desktop, self.process, self.title, self.id, self.record = desktop, process, title, window, record

    def lines(self):
        return [json.loads(line) for line in self.record.read_text().split("\n")[:-1]]

    def events(self, *kinds):
        return [event for event in self.lines() if (event[0] in kinds if kinds else event != ["obeyed"])]

    def order(self, *order):
        """Have the form change itself, and wait until it has."""
        before = self.lines().count(["obeyed"])
        self.process.stdin.write(json.dumps(order).encode() + b"\n")
        self.process.stdin.flush()
        until(lambda: self.lines().count(["obeyed"]) > before, 60)

    def expect(self, *events):
        """Assert that the record comes to hold exactly these events, apart from changes of text."""

        def happened():
            return [event for event in self.events() if event[0] != "text"]

        with suppress(AssertionError):
            until(lambda: len(happened()) >= len(events), 5)
        if not events and self.process.poll() is None:
            self.order("busy", 0)
        assert happened() == list(events), f"the application recorded {happened()}, not {list(events)}"

    def text(self, name):
        """What a field holds."""
        return ["", *(event[2] for event in self.events("text") if event[1] == name)][-1]

    @property
    def box(self):
        info = self.desktop.run("xwininfo", "-id", self.id)
        return tuple(map(int, re.findall(r"(?:Absolute upper-left [XY]|Width|Height): +(-?\d+)", info)))

    def xdotool(self, command, *arguments):
        self.desktop.run("xdotool", command, "--sync", self.id, *arguments)

    def move(self, x, y):
        self.desktop.run("xdotool", "windowmove", self.id, x, y)
        until(lambda: 0 <= self.box[0] - x < 10 and 0 <= self.box[1] - y < 50)  # Less the window's frame.
        self.redraw()

    def resize(self, width, height):
        self.desktop.run("xdotool", "windowsize", self.id, width, height)
        until(lambda: self.box[2:] == (width, height))
        self.redraw()

    def redraw(self):
        if self.record:
            self.order("busy", 0.05)
            self.order("busy", 0)

    def keep_above(self):
        from Xlib import X, display, protocol

        atom = (connection := display.Display(self.desktop.variables["DISPLAY"])).get_atom
        data = 32, [1, atom("_NET_WM_STATE_ABOVE"), 0, 0, 0]
        message = protocol.event.ClientMessage(window=self.id, client_type=atom("_NET_WM_STATE"), data=data)
        connection.screen().root.send_event(message, event_mask=X.SubstructureRedirectMask)
        connection.sync()
        connection.close()
        until(lambda: "ABOVE" in self.desktop.run("xprop", "-id", self.id, "_NET_WM_STATE"))

    def activate(self):
        self.xdotool("windowactivate")

    def minimise(self):
        self.xdotool("windowminimize")


class Reply(str):
    """A tool's text, with `ok`, its raw `content` and its `images` as bytes."""

    def __new__(cls, result):
        reply = super().__new__(cls, "\n".join(part["text"] for part in result["content"] if part["type"] == "text"))
        reply.ok, reply.content = not result.get("isError"), result["content"]
        reply.images = [base64.b64decode(part["data"]) for part in result["content"] if part["type"] == "image"]
        return reply

    def refs(self, *texts):
        """The refs of the lines that hold all these texts."""
        lines = re.findall(r"(?m)^[+ ]*(e\d+) (.*)", self)
        return [ref for ref, line in lines if all(text in line for text in texts)]

    def ref(self, *texts):
        assert self.refs(*texts), f"no line has {texts} in:\n{self}"
        return self.refs(*texts)[0]


class Client:
    """A bare MCP client. With `answer`, it offers elicitation: a bool, or a function of the question giving one."""

    def __init__(self, desktop, *flags, answer=None, home=None, env=None):
        self.answer, self.questions, self.ids, self.inbox = answer, [], itertools.count(1), queue.Queue()
        self.home = Path(home or tempfile.mkdtemp(dir=desktop.folder))
        command, env = [sys.executable, AGENT, "--serve-mcp", *flags], {"AGENT_HOME": str(self.home)} | (env or {})
        self.process = desktop.spawn(*command, env=env, stdin=PIPE, stdout=PIPE, cwd=desktop.folder)
        threading.Thread(target=self.listen, daemon=True).start()
        offers, identity = {} if answer is None else {"elicitation": {}}, {"name": "tests", "version": "1"}
        self.request("initialize", protocolVersion="2025-06-18", capabilities=offers, clientInfo=identity)
        self.send(method="notifications/initialized")

    def listen(self):
        with suppress(ValueError):
            for line in self.process.stdout:
                self.inbox.put(line)
        self.inbox.put(b"")

    def send(self, **message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0"} | message).encode() + b"\n")
        self.process.stdin.flush()

    def request(self, method, **params):
        self.send(id=next(self.ids), method=method, params=params)
        while line := self.inbox.get(timeout=90):
            if "method" not in (message := json.loads(line)):
                assert "result" in message, message
                return message["result"]
            if message["method"] == "elicitation/create":
                self.questions.append(question := message["params"]["message"])
                agreed = self.answer(question) if callable(self.answer) else self.answer
                self.send(id=message["id"], result={"action": "accept" if agreed else "decline", "content": {}})
        raise AssertionError("the server has ended")

    def call(self, name, window, **arguments):
        arguments |= {"window": window.title if isinstance(window, App) else window} if window else {}
        return Reply(self.request("tools/call", name=name, arguments=arguments))

    def look(self, window=None, **arguments):
        """`window` is an App, or what the tool takes."""
        return self.call("look", window, **arguments)

    def act(self, window, *steps, **arguments):
        return self.call("act", window, steps=steps, **arguments)

    def log(self):
        return "".join(path.read_text() for path in self.home.glob("runs/*.jsonl"))
