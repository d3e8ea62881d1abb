"""Whole jobs in real applications: the real agent.py on a terminal, a scripted model, and a judge of the outcome."""

import json
import re
import sys
import time
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field

from support.desktop import Desktop
from support.everyday import Scene
from support.runner import AGENT
from support.server import ScriptedServer, call
from support.terminal import QUESTION, plain

DONE, FAILED, WRONG = "done", "failed and said so", "wrong while reporting success"


@dataclass
class Job:
    name: str
    program: str  # One of everyday.PROGRAMS.
    task: str
    calls: list  # Made with `look` and `act`.
    is_done: Callable[[Scene], bool]
    files: dict = field(default_factory=dict)  # As a Scene takes them.
    opens: str = ""  # The file, folder or page that the program is started on.
    questions: int = 0  # How many of its steps are rightly sensitive.


@dataclass
class Outcome:
    verdict: str
    questions: int
    seconds: float
    shown: str  # All that the terminal showed.


def look(window="", **arguments):
    return "look", {"window": window, **arguments}


def act(*steps, **arguments):
    """In place of a ref, which lasts for one run, a step may have a list of texts: those in the ref's latest line."""
    return "act", {"steps": steps, **arguments}


def with_refs(arguments, request):
    shown = "\n".join(message["content"] for message in request["messages"] if message["role"] == "tool")
    lines = re.findall(r"(?m)^(?:\+ )?(e\d+) (.*)", shown)[::-1]

    def resolved(step):
        if not isinstance(texts := step.get("ref"), list):
            return step
        return step | {"ref": next((ref for ref, line in lines if all(text in line for text in texts)), "e0")}

    return arguments | ({"steps": list(map(resolved, arguments["steps"]))} if "steps" in arguments else {})


@contextmanager
def staged(job, url, agent=AGENT):
    """Start a job's application on a new desktop. Give the scene, and how to start the agent there."""
    with Desktop(accessible=False) as desktop, Scene(desktop, job.files) as scene:
        app = scene.start(job.program, job.opens)
        flags = "--yes", "--window", app.title, "--base-url", url
        env = desktop.env | {"AGENT_HOME": str(desktop.folder / "deskhand"), "PROMPT_TOOLKIT_NO_CPR": "1"}
        yield scene, [sys.executable, str(agent), *flags, job.task], {"env": env, "cwd": scene.home}


def failures(scene):
    """List the calls that the agent has logged as failed."""
    lines = (
        line for log in scene.desktop.folder.glob("deskhand/runs/*.jsonl") for line in log.read_text().splitlines()
    )
    return [event for event in map(json.loads, lines) if event["event"] == "result" and not event["ok"]]


def judge(job, scene, status, seconds=10):
    """An application may still be saving when the agent has ended."""
    deadline = time.monotonic() + seconds
    while not job.is_done(scene):
        if time.monotonic() > deadline:
            return FAILED if status or failures(scene) else WRONG
        time.sleep(0.1)
    return DONE


def run(job, agent=AGENT):
    """Make a job's calls until one fails, and answer each question with yes."""
    import pexpect

    def reply(name, arguments):
        return lambda request: "It failed." if failures(scene) else call(name, **with_refs(arguments, request))

    script = [reply(*made) for made in job.calls]
    with ScriptedServer(*script, strict=True) as server, staged(job, server.url, agent) as (scene, command, options):
        started, shown, questions = time.monotonic(), "", 0
        with pexpect.spawn(command[0], command[1:], encoding="utf-8", dimensions=(50, 200), **options) as child:
            while child.expect([pexpect.EOF, QUESTION], timeout=300):
                shown, questions = shown + child.before + child.after, questions + 1
                child.sendline("y")
        seconds = time.monotonic() - started
        return Outcome(judge(job, scene, child.exitstatus), questions, seconds, plain(shown + child.before))
