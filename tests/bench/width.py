"""Each feature at a usual size and at ten times it: time and memory should grow no faster than the job.

    python tests/bench/width.py [search file output run mcp]

The model is a scripted server. For a single call the time is the call's own, from the log; for a command it is start
to exit. Memory is the peak of the largest process. Needs Linux, GNU time, git, ripgrep and the desktop tests' programs;
the source tree is taken from the peers' packages, which are installed into .cache/.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import pexpect
from common import AGENT, PEERS, conditions, install, measure, scratch_environment, table
from support.desktop import Desktop
from support.server import ScriptedServer, call

SOURCE_SUFFIXES = {".py", ".js", ".ts", ".mjs", ".md", ".h", ".c"}
MCP_SERVER = """
import json, sys
tools = [{"name": f"tool{n}", "description": "Echo.", "inputSchema": {"type": "object"}} for n in range(5)]
for request in map(json.loads, sys.stdin):
    opening = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "echo"}}
    results = {"initialize": opening, "tools/list": {"tools": tools}, "tools/call": {"content": []}}
    missing = {"error": {"code": -32601, "message": "no such method"}}
    reply = {"result": results[request["method"]]} if request["method"] in results else missing
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}), flush=True)
"""


class ForgetfulServer(ScriptedServer):
    """Neither parses nor keeps the requests, which in a long run would cost more than the agent does."""

    def answer(self, body):
        self.seen.clear()
        reply = super().answer(b"{}")
        self.bodies[:] = [body]
        return reply


class Bench:
    """A project folder, and the real agent.py to run in it."""

    def __init__(self, folder):
        self.project, self.home = folder / "project", folder / "home"
        self.project.mkdir()
        self.env = scratch_environment(self.home) | {"BROWSER": "true"}

    def command(self, *command, statuses=(0,)):
        run = measure(command, statuses, cwd=self.project, env=self.env)
        return run.seconds, run.megabytes

    def agent(self, *flags, script=()):
        with ForgetfulServer(*script) as server:
            figures = self.command(sys.executable, AGENT, "--yes", "--base-url", server.url, *flags)
        assert not server.script, "the run ended early"
        return figures

    @property
    def log(self):
        return max(self.home.glob("deskhand/runs/*.jsonl"), key=os.path.getmtime)

    def call(self, name, /, **arguments):
        _, megabytes = self.agent("task", script=[call(name, **arguments)])
        (result,) = (
            event for event in map(json.loads, self.log.read_text().splitlines()) if event["event"] == "result"
        )
        assert result["ok"], result["text"]
        return result["seconds"], megabytes


def search(bench, scale):
    sources = sorted(path for path in PEERS.rglob("*") if path.suffix in SOURCE_SUFFIXES and path.is_file())[:20_000]
    for source in sources[:: 10 // scale]:
        (copy := bench.project / source.relative_to(PEERS)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
    subprocess.run("git init -q && git add -f .", shell=True, cwd=bench.project, check=True, capture_output=True)
    size = f"{len(sources[:: 10 // scale]):,} files"
    for kind, pattern in [("a word", "EADDRNOTAVAIL"), ("a regex", r"\w+_(retry|backoff)_\w+ = [0-9]{3}")]:
        yield f"search, {kind}", size, bench.call("search", pattern=pattern)
        yield f"ripgrep, {kind}", size, bench.command("rg", "-n", "--hidden", "-g!.git", pattern, ".", statuses=(0, 1))
        yield f"git grep, {kind}", size, bench.command("git", "grep", "-nP", pattern, statuses=(0, 1))


def file(bench, scale):
    size, lines = f"{10 * scale} MB", 200_000 * scale
    with (bench.project / "big.txt").open("w") as big:
        big.writelines(f"line {number:09} of a large file, fifty bytes long.\n" for number in range(lines))
    yield "read_file, the start", size, bench.call("read_file", path="big.txt")
    yield "read_file, the end", size, bench.call("read_file", path="big.txt", offset=lines - 10)
    yield "search in one file", size, bench.call("search", pattern=f"{lines - 5:09}", path="big.txt")
    yield "edit_file", size, bench.call("edit_file", path="big.txt", old=f"line {lines - 5:09}", new="changed")
    yield "--undo of that edit", size, bench.agent("--undo", "last")
    yield "write_file over it", size, bench.call("write_file", path="big.txt", content="short\n")


def output(bench, scale):
    command = f"yes a line of output | head -c {20 * scale}M"
    yield "shell output", f"{20 * scale} MB", bench.call("shell", command=command)


def run(bench, scale):
    steps = 200 * scale
    size, flags = f"{steps:,} steps", ["--max-steps", steps + 1]
    script = [call("shell", command=f"echo step {number}; seq 50") for number in range(steps)]
    yield "one task with --json", size, bench.agent("--json", *flags, "task", script=script)
    yield "one task", size, bench.agent(*flags, "task", script=script)
    log = bench.log
    yield "--review", size, bench.agent("--review", log)
    yield "--replay", size, bench.agent("--replay", log)
    yield "--resume, to the answer", size, bench.agent("--resume", log, "go on")
    yield "conversation", f"{steps // 10} turns of 10 steps", conversation(bench, script)


def conversation(bench, script):
    turns = [[*script[start : start + 9], "the answer"] for start in range(0, len(script), 10)]
    with ForgetfulServer(*(reply for turn in turns for reply in turn)) as server:
        started, arguments = time.perf_counter(), [str(AGENT), "--yes", "--base-url", server.url]
        env = bench.env | {"PROMPT_TOOLKIT_NO_CPR": "1"}
        child = pexpect.spawn(sys.executable, arguments, cwd=bench.project, env=env, timeout=300)
        child.delaybeforesend = None
        for _ in turns:
            child.expect_exact("deskhand>")
            child.sendline("go on")
            child.expect_exact("the answer")
        figures = time.perf_counter() - started, peak_megabytes(child.pid)
        child.close(force=True)
    return figures


def mcp(bench, scale):
    count, config = 2 * scale, bench.home / "servers.json"
    servers = {f"s{n}": {"command": sys.executable, "args": ["-c", MCP_SERVER]} for n in range(count)}
    config.write_text(json.dumps({"mcpServers": servers}))
    script = [call(f"{name}__tool0") for name in servers]
    yield "MCP: start, call each, exit", f"{count} servers", bench.agent("--mcp-config", config, "task", script=script)
    assert bench.log.read_text().count('"ok": true') == count
    yield "--serve-mcp", f"{20 * scale} looks", served(20 * scale)


def served(calls):
    with Desktop() as desktop:
        app = desktop.form("gtk3", ["entry:Name"], ["button:Save"])
        started, client = time.perf_counter(), desktop.serve("--window", app.title)
        assert all(client.look(app).ok for _ in range(calls))
        return time.perf_counter() - started, peak_megabytes(client.process.pid)


def peak_megabytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def main():
    parts = {part.__name__: part for part in (search, file, output, run, mcp)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    options, figures = parser.parse_args(), {}
    install(["pi", "mini-swe-agent"] if "search" in options.parts else [])
    for part in options.parts:
        for scale in (1, 10) * options.rounds:
            with tempfile.TemporaryDirectory() as folder:
                for job, size, pair in parts[part](Bench(Path(folder)), scale):
                    figures.setdefault(job, {}).setdefault(size, []).append(pair)
    rows = []
    for job, sizes in figures.items():
        (small, small_memory), (large, large_memory) = (map(median, zip(*pairs)) for pairs in sizes.values())
        times = [f"{small:.3f}", f"{large:.3f}", f"{large / max(small, 0.001):.1f}×"]
        rows.append([job, " → ".join(sizes), *times, f"{small_memory:.0f}", f"{large_memory:.0f}"])
    table(["Job", "Size", "Usual, s", "Tenfold, s", "Growth", "Usual, MB", "Tenfold, MB"], rows)
    print(f"Medians of {options.rounds}. {conditions()}")


if __name__ == "__main__":
    main()
