"""What each agent itself costs, against a scripted server that answers at once.

    python tests/bench/overhead.py

Each run is 50 shell steps of `echo` and an answer. The agents take turns, after one round that is not counted, and
each figure is a median. A step is the time from the end of one reply to the next request. The peers are installed
into .cache/, and everything then runs in a network namespace with nothing but loopback. Needs Linux and GNU time.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from common import AGENT, MINI_SUBMITS, conditions, go_offline, install, launch, measure, scratch_environment, table
from support.server import Raw, ScriptedServer, call

AGENTS = ["Deskhand", "bare loop", "pi", "mini-swe-agent", "codex"]
STEPS = 50
TASK = "Do the task."


def whole_reply(number, command):
    """A call for mini-swe-agent, which does not stream."""
    function = {"name": "bash", "arguments": json.dumps({"command": command})}
    calls = [{"id": f"call{number}", "type": "function", "function": function}]
    choice = {"index": 0, "message": {"role": "assistant", "tool_calls": calls}, "finish_reason": "tool_calls"}
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    return Raw(json.dumps({"id": "reply", "model": "scripted", "choices": [choice], "usage": usage}).encode())


def responses_reply(item):
    """One item over the Responses API, which is all that codex speaks."""
    events = [
        {"type": "response.created", "response": {"id": "reply"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "reply"}},
    ]
    return Raw("".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events).encode())


def script_for(agent, commands):
    if agent == "mini-swe-agent":
        return [whole_reply(number, command) for number, command in enumerate([*commands, MINI_SUBMITS])]
    if agent == "codex":
        shell = {"type": "function_call", "name": "exec_command"}
        items = [shell | {"call_id": f"c{n}", "arguments": json.dumps({"cmd": cmd})} for n, cmd in enumerate(commands)]
        answer = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "done"}]}
        return list(map(responses_reply, [*items, answer]))
    return [call("bash" if agent == "pi" else "shell", command=command) for command in commands]


def prompt_bytes(request):
    """All that the first request gives the model to read, less the task, as compact JSON."""
    parts = [request[key] for key in ("instructions", "tools", "messages", "input") if key in request]
    return len(json.dumps(parts, separators=(",", ":"), ensure_ascii=False).encode()) - len(TASK)


def one_run(agent, folder):
    with ScriptedServer(*script_for(agent, [f"echo step$(({n}))" for n in range(STEPS)])) as server:

        def respond(request):
            reply = server.answer(json.dumps(request).encode())
            server.answered.append(time.perf_counter())
            return reply

        server.routes["/v1/responses"] = respond
        command, env = launch(agent, TASK, server.url, "scripted", folder / "home")
        run = measure(command, cwd=folder / "project", env=env)
    if len(server.requests) != STEPS + 1 or f"step{STEPS - 1}".encode() not in server.bodies[-1]:
        sys.exit(f"{agent} did not run the steps:\n{run.output[-2000:]}")
    step = median(arrived - answered for answered, arrived in zip(server.answered, server.arrived[1:]))
    return server.arrived[0] - run.started, 1000 * step, run.seconds, run.megabytes, prompt_bytes(server.requests[0])


def compare_agents(agents, folder, rounds):
    runs = [[one_run(agent, folder) for agent in agents] for _ in range(rounds + 1)][1:]
    medians = {agent: list(map(median, zip(*own))) for agent, own in zip(agents, zip(*runs))}
    shapes = [".2f", ".1f", ".2f", ".0f", ",.0f"]
    rows = [[agent, *map(format, figures, shapes)] for agent, figures in medians.items()]
    for label, others in [("bare loop", ["bare loop"]), ("best peer", AGENTS[2:])]:
        if "Deskhand" in medians and (present := [medians[agent] for agent in others if agent in medians]):
            ratios = [f"{ours / min(theirs):.2f}" for ours, *theirs in zip(medians["Deskhand"], *present)]
            rows.append([f"Deskhand ÷ {label}", *ratios[:4], "" if label == "bare loop" else ratios[4]])
    table(["Agent", "First request, s", "Step, ms", f"{STEPS} steps, s", "Peak memory, MB", "Prompt, bytes"], rows)


def compare_commands(folder, rounds):
    """Time the commands that need no model. --undo and --review get a fresh run of five edits each round."""
    options = {"cwd": folder / "project", "env": scratch_environment(folder / "home") | {"BROWSER": "true"}}
    commands = {"import openai": ["-c", "import openai"], "python -c pass": ["-c", "pass"]}
    commands |= {flags: [AGENT, *flags.split()] for flags in ("--help", "--version", "--review last", "--undo last")}
    seconds = {name: [] for name in commands}
    for _ in range(rounds):
        with ScriptedServer(*(call("write_file", path=f"{n}.txt", content="text\n") for n in range(5))) as server:
            measure(launch("Deskhand", TASK, server.url, "scripted", folder / "home")[0], **options)
        for name, arguments in commands.items():
            seconds[name].append(measure([sys.executable, *arguments], **options).seconds)
    base = median(seconds["import openai"])
    rows = [[f"`{name}`", f"{1000 * median(own):.0f}", f"{median(own) / base:.2f}"] for name, own in seconds.items()]
    table(["Command", "ms", "÷ `import openai`"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--agents", nargs="+", default=AGENTS, help=f"of {AGENTS}, or paths to copies of agent.py")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    install(options.agents)
    go_offline()
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "project").mkdir()
        compare_agents(options.agents, Path(scratch), options.rounds)
        compare_commands(Path(scratch), options.rounds)
    print(f"Medians of {options.rounds}. {conditions()}")


if __name__ == "__main__":
    main()
