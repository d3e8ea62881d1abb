"""Deskhand's MCP client beside the official Python SDK: python tests/bench/mcp_client.py [--rounds N] [COPY.py ...]

Every client talks to the same server, which starts at once and notes when each request arrives. The clients take turns,
and each figure is the median over the rounds. "Whole agent" is `python agent.py` with a scripted model, so each of its
calls also passes the gate, is shown, and is written to the log and the traffic file. "Codec alone" does none of that.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median

from common import AGENT, ROOT, conditions, table
from support.mcp_peers import Mock, configure, sdk_server
from support.runner import Runner
from support.server import ScriptedServer, calls

CALLS = 300
SDK = f"""
import asyncio, json, sys
from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client

async def main():
    async with stdio_client(StdioServerParameters(**json.loads(sys.argv[1]))) as pipes:
        async with ClientSession(*pipes) as session:
            await session.initialize()
            await session.list_tools()
            for number in range({CALLS}):
                await session.call_tool("echo", dict(number=number))

asyncio.run(main())
"""
CODEC = f"""
import json, os, subprocess, sys
sys.path.insert(0, {str(ROOT)!r})
from agent import Peer

entry = json.loads(sys.argv[1])
server = subprocess.Popen([entry["command"], *entry["args"]], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
peer = Peer(server.stdout, server.stdin, dict())
peer.request("initialize", dict(protocolVersion="2025-11-25"), 60)
peer.request("tools/list", dict(), 60)
for number in range({CALLS}):
    peer.request("tools/call", dict(name="echo", arguments=dict(number=number)), 60)
os._exit(0)
"""


def once(client):
    """Run a copy of agent.py, or a command; return the milliseconds to the tool list, and from call to call."""
    batch = calls(*(("mock__echo", {"number": number}) for number in range(CALLS)))
    with tempfile.TemporaryDirectory() as folder, ScriptedServer(batch) as server:
        mock = Mock(runner := Runner(Path(folder), server))
        if isinstance(client, Path):
            command = [sys.executable, client, *configure(runner, mock=mock.entry), "the task"]
        else:
            command = [*client, json.dumps(mock.entry)]
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        started = time.time()
        subprocess.run(command, cwd=runner.project, env=runner.env, check=True, **quiet)
        arrivals = [message["time"] for message in mock.heard("tools/call")]
        assert len(arrivals) == CALLS
        listed = mock.heard("tools/list")[0]["time"] - started
        return 1000 * listed, 1000 * median(later - earlier for earlier, later in pairwise(arrivals))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("copies", nargs="*", type=Path, help="other copies of agent.py to compare")
    options = parser.parse_args()
    clients = {"Deskhand, whole agent": AGENT, "Deskhand, codec alone": [sys.executable, "-c", CODEC]}
    clients |= {str(copy): copy.resolve() for copy in options.copies}
    for major, version in [(2, "2.4.1"), (1, "1.30.0")]:
        clients[f"Python SDK {version}"] = [sdk_server(major)["command"], "-c", SDK]
    rounds = [{name: once(client) for name, client in clients.items()} for _ in range(options.rounds + 1)][1:]
    rows = []
    for name in clients:
        starts, gaps = zip(*(one[name] for one in rounds))
        start = f"{median(starts):.0f} ({min(starts):.0f}-{max(starts):.0f})"
        rows.append([name, start, f"{median(gaps):.2f} ({min(gaps):.2f}-{max(gaps):.2f})"])
    table(["Client", "Process start to tool list, ms", "Each call, ms"], rows)
    print(f"Median (range) of {options.rounds} rounds of {CALLS} calls. {conditions()}")


if __name__ == "__main__":
    main()
