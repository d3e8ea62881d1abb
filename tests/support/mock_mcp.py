"""An MCP server with chosen habits and faults: python mock_mcp.py [SPEC], where SPEC is a JSON file with any of

record     a file that gets each start and each message, one to a line
framing    "line" (passes over bad lines), "strict" (dies of one), "header", or "strict-header" (dies of a bad header)
revision   what initialize answers; "stateless" refuses the handshake and wants _meta on each request
pages      {cursor: page} for tools/list, where the first cursor is "first"
replies    {method: the fields of its reply}
delay      seconds before it reads anything
meet       a file that must have something in it before it reads anything
say        text for standard error; then it exits if `exit` is set, or never reads if `silent` is
noise      text for standard output before each message
stubborn   it starts a detached child, and ignores SIGTERM and the end of its input
farewell   a file that it writes at the end of its input
"""

import json
import os
import signal
import sys
import time

spec = {}
if sys.argv[1:]:
    with open(sys.argv[1]) as file:
        spec = json.load(file)
source, sink, framing = sys.stdin.buffer, sys.stdout.buffer, spec.get("framing", "line")
TOOLS = ["echo", "give", "big", "flood", "spill", "die", "hang", "ask", "leak"]


def note(message):
    if "record" in spec:
        with open(spec["record"], "a") as file:
            file.write(json.dumps(message | {"time": time.time()}) + "\n")


def read():
    length = 0
    while line := source.readline():
        if framing.endswith("header"):
            if line.lower().startswith(b"content-length:"):
                length = int(line.split(b":")[1])
            elif length and not line.strip():
                return json.loads(source.read(length))
            elif framing == "strict-header":
                sys.exit("bad header")
        else:
            try:
                return json.loads(line)
            except ValueError:
                if framing == "strict":
                    sys.exit("bad line")


def send(**message):
    data = json.dumps({"jsonrpc": "2.0"} | message, ensure_ascii=False).encode()
    data = b"Content-Length: %d\r\n\r\n%s" % (len(data), data) if framing.endswith("header") else data + b"\n"
    sink.write(spec.get("noise", "").encode("latin-1") + data)
    sink.flush()


def text(words):
    return {"result": {"content": [{"type": "text", "text": words}]}}


def use(number, name, arguments):
    if name == "give":
        return arguments
    if name == "big":
        return text("start " + "x" * arguments["size"] + " end")
    if name == "flood":
        sys.stderr.write(("y" * 99 + arguments["end"]) * 50_000)
    if name == "spill":  # One endless line, with the secret across each megabyte's edge.
        secret = os.environ["TOKEN"]
        sys.stderr.write("y" * (len(secret) // 2))
        for _ in range(arguments["megabytes"]):
            sys.stderr.write(secret.rjust(2**20, "y"))
        sys.exit("\nout of breath")
    if name == "die":
        sys.exit("out of cheese")
    if name == "hang":
        return None
    if name == "ask":  # Its own request has the same id as the one that it is answering.
        send(method="notifications/progress", params={"progressToken": 1, "progress": 1})
        send(id=number, method=arguments["method"])
        return text(json.dumps(read()))
    if name == "leak":
        print(os.environ["TOKEN"], file=sys.stderr, flush=True)
        return text(os.environ["TOKEN"])
    return text(f"{name} {json.dumps(arguments, ensure_ascii=False)}")


def answer(number, method, params):
    if method in spec.get("replies", {}):
        return spec["replies"][method]
    if spec.get("revision") == "stateless":
        meta = params.get("_meta", {})
        if meta.get("io.modelcontextprotocol/protocolVersion") != "2026-07-28":
            return {"error": {"code": -32022, "message": "unsupported", "data": {"supported": ["2026-07-28"]}}}
    if method == "initialize":
        revision, identity = spec.get("revision", params["protocolVersion"]), {"name": "mock", "version": "1"}
        return {"result": {"protocolVersion": revision, "capabilities": {"tools": {}}, "serverInfo": identity}}
    if method == "tools/list":
        usual = [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]
        return {"result": spec.get("pages", {"first": {"tools": usual}})[params.get("cursor", "first")]}
    if method == "tools/call":
        return use(number, params["name"], params.get("arguments", {}))
    return {"error": {"code": -32601, "message": "no such method"}}


pids = [os.getpid()]
if spec.get("stubborn"):
    import subprocess

    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    pids.append(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"], start_new_session=True).pid)
note({"method": "start", "pids": pids, "env": dict(os.environ), "cwd": os.getcwd(), "arguments": sys.argv[2:]})
print(spec.get("say", ""), end="", file=sys.stderr, flush=True)
if "exit" in spec:
    sys.exit(spec["exit"])
time.sleep(120 if spec.get("silent") else spec.get("delay", 0))
while "meet" in spec and not os.path.getsize(spec["meet"]):
    time.sleep(0.02)
while message := read():
    note(message)
    if "id" in message and (reply := answer(message["id"], message.get("method"), message.get("params") or {})):
        send(id=message["id"], **reply)
if "farewell" in spec:
    open(spec["farewell"], "w").close()
time.sleep(120 if spec.get("stubborn") else 0)
