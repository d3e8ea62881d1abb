"""Runs the real agent.py in a project folder and an AGENT_HOME of its own."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from subprocess import DEVNULL

import pytest

ROOT = Path(__file__).resolve().parents[2]
AGENT = ROOT / "agent.py"
OUTSIDE = ("OPENAI_", "AGENT_", "DISPLAY", "WAYLAND_", "DBUS_", "XDG_SESSION", "AT_SPI", "NO_COLOR")

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX system")


def clean_environment():
    """This process's environment, less all that could lead to the user's own desktop or backend."""
    return {name: value for name, value in os.environ.items() if not name.startswith(OUTSIDE)}


def lacking(what):
    """Skip the test, naming what this machine lacks. With CI_FULL=1 nothing may be lacking, so it fails instead."""
    (pytest.fail if os.getenv("CI_FULL") == "1" else pytest.skip)(f"needs {what}")


def needs(*programs):
    """Call this in a test or a fixture that runs system programs."""
    if missing := [program for program in programs if not shutil.which(program)]:
        lacking(", ".join(missing))


def until(condition, seconds=15):
    """Wait for a condition to hold, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out waiting"
        time.sleep(0.02)
    return value


class Runner:
    def __init__(self, folder, server):
        self.project, self.home, self.server = folder / "project", folder / "home", server
        self.project.mkdir()
        self.env = clean_environment() | {"AGENT_HOME": str(self.home), "OPENAI_BASE_URL": server.url}
        self.env["PROMPT_TOOLKIT_NO_CPR"] = "1"
        self.children, self.processes = [], []

    def command(self, *arguments):
        return [sys.executable, str(AGENT), *map(str, arguments)]

    def run(self, *arguments, script=(), input="", timeout=120):
        """Run to the end, with no terminal."""
        self.server.script += script
        options = {"capture_output": True, "encoding": "utf-8", "start_new_session": True, "timeout": timeout}
        return subprocess.run(self.command(*arguments), cwd=self.project, env=self.env, input=input, **options)

    def do(self, *script, flags=("--yes",)):
        """Have the model make these calls, and return the results that it was sent."""
        done = self.run(*flags, "the task", script=script)
        assert done.returncode == 0, done.stderr
        return self.server.results

    def start(self, *arguments, script=()):
        """Start with no terminal, and do not wait."""
        self.server.script += script
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8", "start_new_session": True}
        command = self.command(*arguments)
        self.processes.append(subprocess.Popen(command, cwd=self.project, env=self.env, stdin=DEVNULL, **options))
        return self.processes[-1]

    def file(self, name, content):
        """Put a file in the project, byte for byte."""
        (path := self.project / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def terminal(self, *arguments, script=(), columns=200):
        """Start on a real pseudo-terminal."""
        if sys.platform == "win32":
            pytest.skip("needs a pseudo-terminal")
        import pexpect

        self.server.script += script
        program, *rest = self.command(*arguments)
        options = {"encoding": "utf-8", "timeout": 30, "dimensions": (50, columns)}
        self.children.append(pexpect.spawn(program, rest, cwd=self.project, env=self.env, **options))
        return self.children[-1]

    def repository(self):
        """Make the project a git repository."""
        needs("git")
        subprocess.run(["git", "init", "-q", self.project], env=self.env, check=True)

    def outcomes(self):
        """Whether each call in the latest log succeeded."""
        return [event["ok"] for event in self.events("result")]

    @property
    def log(self):
        """The path of the latest log."""
        return max(self.home.glob("runs/*.jsonl"), key=os.path.getmtime)

    def events(self, kind=None):
        events = map(json.loads, self.log.read_text().splitlines())
        return [event for event in events if kind in (None, event["event"])]


def finish(child):
    """Wait for a terminal session to end, and return its exit status."""
    child.expect(child.delimiter)
    child.close()
    return child.exitstatus
