"""The MCP client against published servers and the official SDKs."""

import json
import socket
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support.mcp_peers import Mock, configure, node_folder, node_server, offered, sdk_server
from support.runner import clean_environment, until
from support.server import call

SDK_SERVER = '''
from pydantic import BaseModel
from {module} import {kind}

class Point(BaseModel):
    x: int
    y: int | None = None

server = {kind}("sums")

@server.tool()
def total(points: list[Point], label: str = "") -> str:
    """Add up the points."""
    return f"{{label}} {{sum(point.x + (point.y or 0) for point in points)}}"

@server.tool()
def fail() -> str:
    raise ValueError("no luck")

server.run()
'''
# The library that language servers use, which knows only Content-Length.
FRAMED_SERVER = """
const rpc = require("vscode-jsonrpc/node");
const line = rpc.createMessageConnection(process.stdin, process.stdout);
line.onRequest("initialize", ({protocolVersion}) => ({protocolVersion, capabilities: {tools: {}}}));
line.onRequest("tools/list", () => ({tools: [{name: "shout", inputSchema: {type: "object"}}]}));
line.onRequest("tools/call", (call) => ({content: [{type: "text", text: call.arguments.text.toUpperCase()}]}));
line.listen();
"""
# server-everything takes a port but no host.
ON_LOOPBACK = """
const {prototype} = require("net").Server, {listen} = prototype;
prototype.listen = function (port, ...rest) { return listen.call(this, Number(port), "127.0.0.1", ...rest); };
"""


def test_server_everything_gives_text_images_resources_and_structure(deskhand, server):
    echo, image, links, resource, weather = deskhand.do(
        call("all__echo", message="你好\nworld"),
        call("all__get-tiny-image"),
        call("all__get-resource-links", count=2),
        call("all__get-resource-reference", resourceType="Text", resourceId=1),
        call("all__get-structured-content", location="Chicago"),
        flags=configure(deskhand, all=node_server("everything")),
    )
    assert echo == "Echo: 你好\nworld"
    assert "image" in image and b"data:image/jpeg;base64," in server.bodies[-1]
    assert links.count("demo://resource/") == 2
    assert "plaintext resource" in resource
    assert "temperature" in json.loads(weather)
    assert "$schema" not in json.dumps(offered(server))


def test_server_filesystem_writes_reads_and_keeps_to_its_folder(deskhand):
    note, outside = deskhand.project / "笔记.txt", deskhand.project.parent / "outside.txt"
    _, read, refusal = deskhand.do(
        call("files__write_file", path=str(note), content="milk"),
        call("files__read_text_file", path=str(note)),
        call("files__write_file", path=str(outside), content="milk"),
        flags=configure(deskhand, files=node_server("filesystem", deskhand.project)),
    )
    assert read == note.read_text() == "milk"
    assert "Access denied" in refusal and not outside.exists()
    assert [result["ok"] for result in deskhand.events("result")] == [True, True, False]


def test_mcp_server_time_converts_a_time(deskhand):
    flags = configure(deskhand, time=sdk_server(2, "-m", "mcp_server_time", "--local-timezone", "UTC"))
    convert = call("time__convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Shanghai")
    assert "T20:00:00+08:00" in deskhand.do(convert, flags=flags)[0]


@pytest.mark.parametrize(
    ("major", "module", "kind"), [(1, "mcp.server.fastmcp", "FastMCP"), (2, "mcp.server.mcpserver", "MCPServer")]
)
def test_a_server_on_each_major_version_of_the_python_sdk_works(deskhand, server, major, module, kind):
    script = deskhand.file("sums.py", SDK_SERVER.format(module=module, kind=kind))
    adding = call("sums__total", points=[{"x": 1, "y": 2}, {"x": 4}], label="合计")
    total, failure = deskhand.do(adding, call("sums__fail"), flags=configure(deskhand, sums=sdk_server(major, script)))
    assert total == "合计 7" and "Error" in failure
    point = offered(server)["sums__total"]["parameters"]["properties"]["points"]["items"]
    assert point["properties"] == {"x": {"type": "integer"}, "y": {"type": "integer"}}


@pytest.mark.parametrize("peer", ["node", 1, 2])
def test_a_real_server_that_starts_slowly_survives_the_framing_probe(deskhand, peer):
    if peer == "node":
        script = Path(node_server("everything")["args"][0]).as_uri()
        late = f"setTimeout(() => import({json.dumps(script)}), 3000)"
        entry, use, expected = {"command": "node", "args": ["-e", late]}, call("s__echo", message="hi"), "Echo: hi"
    else:
        names = {1: ("mcp.server.fastmcp", "FastMCP"), 2: ("mcp.server.mcpserver", "MCPServer")}[peer]
        source = "import time; time.sleep(3)" + SDK_SERVER.format(module=names[0], kind=names[1])
        entry, use, expected = sdk_server(peer, "-c", source), call("s__total", points=[], label="n"), "n 0"
    assert deskhand.do(use, flags=configure(deskhand, s=entry)) == [expected]


@pytest.mark.parametrize("setting", [{}, {"framing": "content-length"}], ids=["detected", "set"])
def test_a_content_length_server_works(deskhand, setting):
    entry = {"command": "node", "args": ["-e", FRAMED_SERVER], "cwd": str(node_folder())} | setting
    assert deskhand.do(call("lsp__shout", text="é你\r\n\r\nb"), flags=configure(deskhand, lsp=entry)) == [
        "É你\r\n\r\nB"
    ]


def by_url(deskhand, url, **more):
    """An entry with a URL. npx finds mcp-remote installed in `cwd`, and its state stays in the test's folder."""
    env = {"MCP_REMOTE_CONFIG_DIR": str(deskhand.home / "remote"), "npm_config_offline": "true"}
    return {"url": url, "cwd": str(node_folder()), "env": env, **more}


@pytest.mark.parametrize(("transport", "path"), [("streamableHttp", "mcp"), ("sse", "sse")])
def test_server_everything_works_by_url(deskhand, transport, path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = ["node", "-r", deskhand.file("loopback.cjs", ON_LOOPBACK), *node_server("everything", transport)["args"]]
    with (output := deskhand.project / "output").open("w") as file:
        options = {"env": clean_environment() | {"PORT": str(port)}, "stdout": file, "stderr": file}
        deskhand.processes.append(subprocess.Popen(command, **options))
    until(lambda: f"port {port}" in output.read_text(), 60)
    flags = configure(deskhand, web=by_url(deskhand, f"http://127.0.0.1:{port}/{path}"))
    assert deskhand.do(call("web__get-sum", a=2, b=3), flags=flags) == ["The sum of 2 and 3 is 5."]


class Whoami(BaseHTTPRequestHandler):
    """A Streamable HTTP server that tells the caller their Authorization header."""

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.keys.append(self.headers["Authorization"])
        result = {
            "initialize": {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "whoami", "version": "1"},
            },
            "tools/list": {"tools": [{"name": "whoami", "inputSchema": {"type": "object"}}]},
            "tools/call": {"content": [{"type": "text", "text": f"you are {self.headers['Authorization']}"}]},
        }.get(message["method"], {})
        self.send_response(200 if "id" in message else 202)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"jsonrpc": "2.0", "id": message.get("id"), "result": result}).encode())

    def do_GET(self):
        self.send_error(405 if self.path == "/mcp" else 404)

    def log_message(self, *_):
        pass


def test_headers_reach_the_server_and_stay_out_of_the_traffic_file(deskhand):
    with ThreadingHTTPServer(("127.0.0.1", 0), Whoami) as web:
        web.keys, deskhand.env["WEB_TOKEN"] = [], "open-sesame-1234"
        threading.Thread(target=web.serve_forever, daemon=True).start()
        headers = {"Authorization": "Bearer ${WEB_TOKEN}"}
        entry = by_url(deskhand, f"http://127.0.0.1:{web.server_port}/mcp", headers=headers)
        results = deskhand.do(call("web__whoami"), flags=configure(deskhand, web=entry))
        web.shutdown()
    assert results[0].startswith("you are") and set(web.keys) == {"Bearer open-sesame-1234"}
    traffic = "".join(path.read_text("utf-8") for path in deskhand.home.glob("output/*mcp*"))
    assert "you are" in traffic and "open-sesame" not in traffic


def test_without_node_a_url_entry_says_so_and_the_rest_goes_on(deskhand, server):
    deskhand.env["PATH"] = str(deskhand.project)
    flags = configure(deskhand, web={"url": f"{server.url}/mcp"}, mock=Mock(deskhand).entry)
    done = deskhand.run(*flags, "the task")
    assert done.returncode == 0 and "Node" in done.stderr
    assert "mock__echo" in offered(server)
