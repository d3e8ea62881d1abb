"""Servers that die, stay silent, want a sign-in or have no handshake; and our own, while it is busy."""

import json
import sys
import threading
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlencode, urlsplit

import psutil
import pytest
from support.desktop import click
from support.mcp_peers import Mock, configure, is_running, node_folder
from support.runner import until
from support.server import after, call

TOOLS = {"tools": [{"name": "hello", "inputSchema": {"type": "object"}}]}
HELLO = {"content": [{"type": "text", "text": "hello"}]}


def test_a_server_that_has_died_is_started_again_for_the_next_call(deskhand):
    mock = Mock(deskhand)

    def kill():
        (pid,) = mock.heard("start")[0]["pids"]
        psutil.Process(pid).kill()
        until(lambda: not is_running(pid))

    script = [after(kill, call("mock__echo", n=1)), call("mock__die"), call("mock__echo", n=2)]
    first, died, second = deskhand.do(*script, flags=configure(deskhand, mock=mock.entry))
    assert (first, second) == ('echo {"n": 1}', 'echo {"n": 2}') and "may have run" in died
    assert len(mock.heard("start")) == len(mock.heard("tools/call")) == 3


def test_initialize_is_never_cancelled(deskhand):
    deskhand.env["AGENT_TIMEOUT"] = "1"
    mock = Mock(deskhand, replies={"initialize": None})
    done = deskhand.run(*configure(deskhand, mock=mock.entry | {"framing": "line"}), "task")
    assert "without the MCP server mock" in done.stderr
    assert mock.heard("initialize") and not mock.heard("notifications/cancelled")


def test_a_sign_in_is_shown_and_waited_for_beyond_the_usual_deadline(deskhand):
    deskhand.env["AGENT_TIMEOUT"] = "1.5"
    url = "https://login.example/authorize?client_id=a&response_type=code&state=b"
    mock = Mock(deskhand, say=f"Please authorize this client by visiting:\n{url}\n", delay=2)
    done = deskhand.run(
        *configure(deskhand, mock=mock.entry | {"framing": "line"}), "task", script=[call("mock__echo")]
    )
    assert url in done.stderr and deskhand.outcomes() == [True]


class Web(BaseHTTPRequestHandler):
    def send(self, status, value=None, **headers):
        self.send_response(status)
        for name, text in {"Content-Type": "application/json", **headers}.items():
            self.send_header(name.replace("_", "-"), text)
        self.end_headers()
        self.wfile.write(b"" if value is None else json.dumps(value).encode())

    def received(self):
        return self.rfile.read(int(self.headers["Content-Length"] or 0))

    def answer(self, message, results):
        reply = {"jsonrpc": "2.0", "id": message.get("id"), "result": results.get(message["method"], {})}
        self.send(200, reply) if "id" in message else self.send(202)

    def do_GET(self):
        self.send(405 if self.path == "/mcp" else 404)

    def log_message(self, *_):
        pass


class Stateless(Web):
    """A server of revision 2026-07-28 alone."""

    def do_POST(self):
        message = json.loads(self.received())
        asked = message.get("params", {}).get("_meta", {}).get("io.modelcontextprotocol/protocolVersion")
        if asked != "2026-07-28":
            fault = {"code": -32022, "message": "Unsupported protocol version", "data": {"supported": ["2026-07-28"]}}
            return self.send(400, {"jsonrpc": "2.0", "id": message.get("id"), "error": fault})
        discovery = {"supportedVersions": [asked], "capabilities": {"tools": {}}}
        usual = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
        self.answer(
            message, {"server/discover": discovery | usual, "tools/list": TOOLS | usual, "tools/call": HELLO | usual}
        )


class Guarded(Web):
    """A server that is its own OAuth authority, and lets anybody sign in."""

    def do_GET(self):
        base, (_, _, path, query, _) = self.server.base, urlsplit(self.path)
        if "oauth-protected-resource" in path:
            self.send(200, {"resource": f"{base}/mcp", "authorization_servers": [base]})
        elif "oauth-authorization-server" in path:
            names = {"authorization": "authorize", "token": "token", "registration": "register"}
            abilities = {"response_types_supported": ["code"], "code_challenge_methods_supported": ["S256"]}
            self.send(200, {"issuer": base} | abilities | {f"{k}_endpoint": f"{base}/{v}" for k, v in names.items()})
        elif path == "/authorize":
            asked = {key: value for key, (value,) in parse_qs(query).items()}
            self.send(302, Location=f"{asked['redirect_uri']}?{urlencode({'code': 'a', 'state': asked['state']})}")
        else:
            super().do_GET()

    def do_POST(self):
        data = self.received()
        if self.path == "/register":
            self.send(201, json.loads(data) | {"client_id": "client"})
        elif self.path == "/token":
            self.send(200, {"access_token": "granted", "token_type": "Bearer", "expires_in": 3600})
        elif self.headers["Authorization"] != "Bearer granted":
            metadata = f"{self.server.base}/.well-known/oauth-protected-resource"
            self.send(401, {"error": "invalid_token"}, WWW_Authenticate=f'Bearer resource_metadata="{metadata}"')
        else:
            identity = {"name": "guarded", "version": "1"}
            greeting = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": identity}
            self.answer(json.loads(data), {"initialize": greeting, "tools/list": TOOLS, "tools/call": HELLO})


@contextmanager
def remote(deskhand, handler):
    """Serve on loopback, and give the flags for an entry with that URL. No browser opens."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as web:
        web.base = f"http://127.0.0.1:{web.server_port}"
        threading.Thread(target=web.serve_forever, args=(0.02,), daemon=True).start()
        env = {"MCP_REMOTE_CONFIG_DIR": str(deskhand.home / "remote"), "npm_config_offline": "true", "BROWSER": "true"}
        yield configure(deskhand, web={"url": f"{web.base}/mcp", "cwd": str(node_folder()), "env": env})
        web.shutdown()


def test_a_remote_server_of_the_stateless_revision_alone_works(deskhand):
    with remote(deskhand, Stateless) as flags:
        assert deskhand.do(call("web__hello"), flags=flags) == ["hello"]


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a real browser would open")
def test_a_remote_server_that_needs_oauth_works_once_the_person_has_signed_in(deskhand):
    with remote(deskhand, Guarded) as flags:
        child = deskhand.terminal(*flags, "task", script=[call("web__hello")])
        child.expect(r"(http://127\.0\.0\.1:\d+/authorize\?[^\s\x1b]+)[\s\x1b]")
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(child.match[1], timeout=30).close()
        child.expect(child.delimiter)
    assert deskhand.server.results == ["hello"]


def test_our_server_answers_a_ping_during_a_call_and_drops_a_call_that_is_cancelled_in_the_queue(desktop):
    app = desktop.form("gtk3", ["button:One", "button:Two", "button:Three"])
    client = desktop.serve("--window", app.title, answer=True)

    def ask_for(name):
        arguments = {"window": app.title, "steps": [click(name)]}
        client.send(id=name, method="tools/call", params={"name": "act", "arguments": arguments})

    def heard():
        return json.loads(client.inbox.get(timeout=60))

    ask_for("One")
    question = heard()  # The call cannot end until this is answered.
    ask_for("Two")
    client.send(method="notifications/cancelled", params={"requestId": "Two"})
    client.send(id="ping", method="ping")
    assert heard() == {"jsonrpc": "2.0", "id": "ping", "result": {}}
    client.send(id=question["id"], result={"action": "accept", "content": {}})
    assert heard()["id"] == "One"
    assert client.act(app, click("Three")).ok
    app.expect(["click", "One"], ["click", "Three"])
