"""Small tasks, each judged by a script, given to Deskhand and its peers with the same real model.

    python tests/bench/tasks.py --base-url URL --model NAME

Every agent reaches the model through one meter, which counts tokens and imposes the same temperature, reply length,
step limit and, on Ollama, context size (AGENT_CONTEXT). The agents take turns group by group, so each
pays for its prompt once and then has it cached. A task is judged on the files that are left, even at a limit.

The agents run unattended with your rights, so use a container or a spare account. The key is OPENAI_API_KEY.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import product
from pathlib import Path

import httpx2
import psutil
from common import HERE, conditions, install, launch, table
from support.desktop import Desktop
from task_list import GROUPS

AGENTS = ["Deskhand", "pi", "mini-swe-agent", "plain loop"]
CONTEXT = int(os.getenv("AGENT_CONTEXT") or 8192)


class Meter(ThreadingHTTPServer):
    """A proxy on loopback for one agent's go at one task."""

    daemon_threads = True

    def __init__(self, upstream, imposed, max_steps):
        super().__init__(("127.0.0.1", 0), Relay)
        self.upstream, self.imposed, self.max_steps = upstream, imposed, max_steps
        self.steps, self.tokens_in, self.tokens_out, self.spent = 0, 0, 0, False
        self.cut_replies = 0
        self.url, self.last_request = f"http://127.0.0.1:{self.server_port}/v1", {}
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, address):
        """An agent that is stopped at a limit hangs up."""


class Relay(BaseHTTPRequestHandler):
    def do_GET(self):
        meter, length = self.server, int(self.headers["Content-Length"] or 0)
        body = json.loads(self.rfile.read(length)) if length else None
        if chat := self.path.endswith("/chat/completions"):
            meter.last_request, meter.spent = body, meter.steps == meter.max_steps
            if meter.spent:
                return self.send_error(400, "step limit")
            meter.steps += 1
            body.pop("max_completion_tokens", None)
            body |= meter.imposed | ({"stream_options": {"include_usage": True}} if body.get("stream") else {})
        with meter.upstream.stream(self.command, self.path, json=body) as reply:
            self.send_response(reply.status_code)
            self.send_header("Content-Type", reply.headers.get("Content-Type", "text/plain"))
            self.end_headers()
            received = b""
            for data in reply.iter_bytes():
                received += data
                self.wfile.write(data)
        if chat:
            meter.tokens_in += int([0, *re.findall(rb'"prompt_tokens": *(\d+)', received)][-1])
            meter.tokens_out += int([0, *re.findall(rb'"completion_tokens": *(\d+)', received)][-1])
            meter.cut_replies += bool(re.search(rb'"finish_reason": *"length"', received))

    do_POST = do_GET

    def log_message(self, *_):
        pass


def connect(options):
    key = os.getenv("OPENAI_API_KEY") or "none"
    root = options.base_url.rstrip("/").removesuffix("/v1")
    return httpx2.Client(base_url=root, headers={"Authorization": f"Bearer {key}"}, timeout=600)


def prepare_model(options):
    """Return the name to ask for. Ollama needs a copy of the model to get a context of our size; load that now."""
    with connect(options) as upstream:
        if not upstream.get("/api/version").is_success:
            return options.model
        copy = {"model": "bench:deskhand", "from": options.model, "parameters": {"num_ctx": CONTEXT}, "stream": False}
        upstream.post("/api/create", json=copy).raise_for_status()
        upstream.post("/api/generate", json={"model": copy["model"]}).raise_for_status()
        return copy["model"]


def end_tree(process):
    for member in [*psutil.Process(process.pid).children(recursive=True), process]:
        with suppress(psutil.Error):
            member.kill()
    process.wait()


def is_solved(task, project):
    judge = [sys.executable, "-B", "-c", f"import re\ntext = lambda path: open(path).read()\n{task.judge}"]
    with suppress(subprocess.TimeoutExpired):
        return not subprocess.run(judge, cwd=project, capture_output=True, input=b"", timeout=30).returncode
    return False


def set_up(task, scratch, cleanup):
    """Make a task's files, MCP server and desktop afresh; return what that adds to the environment."""
    shutil.rmtree(scratch)
    (project := scratch / "project").mkdir(parents=True)
    for name, content in task.files.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(content)
    shop = {"command": sys.executable, "args": [str(HERE / "shop_server.py"), str(scratch / "record")]}
    (scratch / "shop.json").write_text(json.dumps({"mcpServers": {"shop": shop}}))
    if not task.form:
        return {}
    desktop = cleanup.enter_context(Desktop())
    command, record = desktop.form_command("gtk3", *task.form, title="Example")
    cleanup.callback(shutil.copy, record, scratch / "record")
    os.mkfifo(orders := scratch / "orders")  # A form quits when its input ends, and an agent's commands have none.
    launcher = f"exec {shlex.join(command)} <> {shlex.quote(str(orders))}"
    (scratch / "form.sh").write_text(launcher)  # Outside the project, to hide what it shows.
    (project / "program").write_text(f"#!/bin/sh\nexec sh {scratch / 'form.sh'}\n")
    (project / "program").chmod(0o755)
    if task.started:
        desktop.start(project / "program", title="Example")
    return desktop.variables


def attempt(agent, task, options, imposed, scratch):
    """Give one task to one agent. The folder's name never changes, since some agents put it in their prompt."""
    project, home = scratch / "project", scratch / "home"
    with connect(options) as upstream, Meter(upstream, imposed, options.max_steps) as meter, ExitStack() as cleanup:
        added = set_up(task, scratch, cleanup)
        command, env = launch(agent, task.prompt, meter.url, options.model, home, CONTEXT)
        env |= added | {"PYTHONDONTWRITEBYTECODE": "1"}  # Stale bytecode could hide an edit made within a second.
        with (home / "output").open("wb") as output:
            started, streams = time.monotonic(), {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen([*command, *task.flags], cwd=project, env=env, start_new_session=True, **streams)
        while process.poll() is None and not meter.spent and time.monotonic() - started < options.seconds:
            time.sleep(0.05)
        seconds, ended = time.monotonic() - started, "step limit" if meter.spent else "by itself"
        if process.returncode is None:
            ended = "step limit" if meter.spent else "time cap"
            end_tree(process)
        meter.shutdown()
    return {
        "agent": agent,
        "task": task.name,
        "solved": is_solved(task, project),
        "ended": ended,
        "status": process.returncode,
        "seconds": round(seconds, 1),
        "steps": meter.steps,
        "in": meter.tokens_in,
        "out": meter.tokens_out,
        "cut": meter.cut_replies,
        "messages": meter.last_request.get("messages"),
        "output": (home / "output").read_text(errors="replace")[-4000:],
    }


def report(records):
    rows = []
    for group, tasks in GROUPS.items():
        for agent in dict.fromkeys(record["agent"] for record in records):
            own = [one for one in records if one["agent"] == agent and one["task"] in [task.name for task in tasks]]
            if own:
                solved, read, written, seconds = (
                    sum(one[k] for one in own) for k in ("solved", "in", "out", "seconds")
                )
                limits = [sum(one["ended"] == limit for one in own) for limit in ("step limit", "time cap")]
                limits.append(sum(one["cut"] > 0 for one in own))
                figures = [f"{read:,}", f"{written:,}", f"{seconds:.0f}", f"{60 * solved / seconds:.2f}"]
                figures.append(sum(one["status"] == 0 and not one["solved"] for one in own))
                rows.append([group, agent, f"{solved} of {len(own)}", *figures, *limits])
    header = [
        "Tasks",
        "Agent",
        "Solved",
        "Tokens in",
        "Tokens out",
        "Seconds",
        "Solved a minute",
        "Failed with status 0",
    ]
    table([*header, "Hit step limit", "Hit time cap", "Hit reply cap"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--base-url", required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--agents", nargs="+", default=AGENTS, help=f"of {AGENTS}, or paths to copies of agent.py")
    parser.add_argument("--only", nargs="+", default=list(GROUPS), help=f"names of tasks, or of {list(GROUPS)}")
    parser.add_argument("--max-steps", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=120, help="the time cap for one task")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--max-tokens", type=int, default=512, help="of one reply; raise it for a model that thinks")
    parser.add_argument("--record", type=Path, help="a JSON Lines file of attempts; those already in it are not rerun")
    options = parser.parse_args()
    install(options.agents)
    imposed = {"model": prepare_model(options), "temperature": options.temperature, "max_tokens": options.max_tokens}
    kept = options.record.read_text().splitlines() if options.record and options.record.exists() else []
    records = list(map(json.loads, kept))
    named = GROUPS | {task.name: [task] for tasks in GROUPS.values() for task in tasks}
    with tempfile.TemporaryDirectory() as scratch, open(options.record or os.devnull, "a", buffering=1) as file:
        for group, agent in product(options.only, options.agents):
            for task in named[group]:
                done = [one["agent"] for one in records if one["task"] == task.name]
                if agent not in done and (not task.flags or agent not in AGENTS[1:]):
                    records.append(record := attempt(agent, task, options, imposed, Path(scratch)))
                    print(json.dumps(record), file=file)
                    print(*(f"{key}={record[key]}" for key in list(record)[:9]), file=sys.stderr)
    report(records)
    print(f"Model {options.model}, context {CONTEXT}, temperature {options.temperature:g},", end=" ")
    print(f"at most {options.max_steps} steps and {options.seconds:g} s a task. {conditions()}")


if __name__ == "__main__":
    main()
