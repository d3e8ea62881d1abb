"""Reaching a server that is elsewhere, locked, loading, or behind a proxy."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager

import pytest
from support.backends import Ollama, body, context_found
from support.isolation import isolated
from support.server import ScriptedServer

LOADING = body(503, {"error": {"code": 503, "message": "Loading model", "type": "unavailable_error"}})
LOCKED = {
    "vLLM": body(401, {"error": "Unauthorized"}),
    "llama-server": body(401, {"error": {"code": 401, "message": "Invalid API Key", "type": "authentication_error"}}),
}


class Socks(socketserver.BaseRequestHandler):
    """A SOCKS 5 proxy that notes the name asked for, and leads every connection to one port of this machine."""

    def handle(self):
        self.request.recv(300)
        self.request.sendall(b"\5\0")
        self.server.names.append(self.request.recv(300)[5:-2].decode())
        self.request.sendall(b"\5\0\0\1" + bytes(6))
        with socket.create_connection(("127.0.0.1", self.server.target)) as far:
            other = {self.request: far, far: self.request}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(65536):
                other[source].sendall(data)


@contextmanager
def socks_to(server):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Socks) as proxy:
        proxy.daemon_threads, proxy.target, proxy.names = True, server.server_port, []
        proxy.address = f"127.0.0.1:{proxy.server_address[1]}"
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        yield proxy
        proxy.shutdown()


def without_proxies(deskhand):
    return {name: value for name, value in deskhand.env.items() if not name.lower().endswith("_proxy")}


def loads_slowly(server):
    answers = [LOADING, LOADING]
    server.routes["/v1/models"] = lambda _: answers.pop() if answers else {"data": [{"id": "loaded"}]}


@pytest.mark.parametrize("kind", LOCKED)
def test_a_server_that_wants_a_key_gets_the_key_named(deskhand, kind):
    deskhand.server.routes["/v1/models"] = LOCKED[kind]
    done = deskhand.run("task")
    assert done.returncode == 2 and "OPENAI_API_KEY" in done.stderr and "lists" not in done.stderr


@isolated
def test_a_local_server_that_is_locked_or_loading_is_no_reason_to_install_ollama(deskhand, tmp_path):
    del deskhand.env["OPENAI_BASE_URL"]
    deskhand.env["PATH"] = str(tmp_path)
    with ScriptedServer(port=8080) as server:
        server.routes["/v1/models"] = LOCKED["llama-server"]
        done = deskhand.run("task")
        assert done.returncode == 2 and "OPENAI_API_KEY" in done.stderr and "Install" not in done.stderr
        loads_slowly(server)
        assert deskhand.run("task").stdout == "done\n" and server.requests[0]["model"] == "loaded"


@isolated
def test_ollama_host_is_used_as_ollama_reads_it(deskhand, tmp_path):
    del deskhand.env["OPENAI_BASE_URL"]
    deskhand.env["PATH"] = str(tmp_path)
    Ollama(deskhand.server)
    port = deskhand.server.server_port
    with ScriptedServer(port=11434) as usual:
        for host in (f"0.0.0.0:{port}", f"http://localhost:{port}/"):
            deskhand.env["OLLAMA_HOST"] = host
            assert deskhand.run("task").stdout == "done\n"
    assert len(deskhand.server.requests) == 2 and usual.seen == []


@isolated
def test_a_model_in_ollamas_cloud_has_its_whole_context(deskhand):
    Ollama(server := deskhand.server)
    server.routes |= dict.fromkeys(["/api/create", "/api/ps"], body(401, {"error": "unauthorized"}))
    with socks_to(server) as proxy:
        deskhand.env = without_proxies(deskhand) | {"all_proxy": f"socks5://{proxy.address}"}
        assert context_found(deskhand, "--base-url", "http://ollama.com") == ("qwen:9b", 262_144)
    show = server.routes["/api/show"]
    server.routes["/api/show"] = lambda request: show(request) | {"remote_host": "https://ollama.com:443"}
    assert context_found(deskhand, "--model", "qwen:9b") == ("qwen:9b", 262_144)


@isolated
def test_a_socks_proxy_is_used_and_spoils_no_other(deskhand):
    usual = without_proxies(deskhand) | {"OPENAI_BASE_URL": "http://model.test/v1", "AGENT_MODEL": "any"}
    with socks_to(deskhand.server) as socks, ScriptedServer("by http") as http:
        for variables, answer in [
            ({"all_proxy": f"socks5://{socks.address}"}, "done"),
            ({"ALL_PROXY": f"socks://{socks.address}/"}, "done"),
            ({"ALL_PROXY": f"socks://{socks.address}/", "http_proxy": http.url.removesuffix("/v1")}, "by http"),
        ]:
            deskhand.env = usual | variables
            done = deskhand.run("task")
            assert done.stdout == f"{answer}\n", done.stderr
    assert set(socks.names) == {"model.test"}


@pytest.mark.parametrize(
    ("typed", "path"),
    [
        ("/openai/deployments/gpt/chat/completions", "/openai/deployments/gpt/chat/completions"),
        ("", "/v1/chat/completions"),
    ],
)
def test_a_urls_query_is_kept(deskhand, typed, path):
    query = "?api-version=2024-10-21&team=a"
    deskhand.do(flags=["--base-url", deskhand.server.url.removesuffix("/v1") + typed + query, "--model", "gpt"])
    assert [seen for method, seen, *_ in deskhand.server.seen if method == "POST"] == [path + query]
