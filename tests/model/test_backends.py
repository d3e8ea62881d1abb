"""Finding a backend: a given URL however it is typed, or a local server on its usual port."""

import socket
from contextlib import ExitStack

from support.isolation import isolated
from support.runner import finish
from support.server import Raw, ScriptedServer

KEY = "sk-made-up-0123456789"


def test_a_url_works_as_people_type_it(deskhand):
    host = f"127.0.0.1:{deskhand.server.server_port}"
    named = host.replace("127.0.0.1", "localhost")
    typed = [f"http://{host}", f"http://{host}/v1/", host, f" {named}/v1", f"http://{host}/v1/chat/completions"]
    assert [deskhand.run("--base-url", url, "task").stdout for url in typed] == ["done\n"] * 5
    assert {path for method, path, *_ in deskhand.server.seen if method == "POST"} == {"/v1/chat/completions"}


def test_flags_beat_the_environment_and_the_first_line_names_both(deskhand):
    deskhand.env["AGENT_MODEL"] = "from-variable"
    assert "from-variable" in deskhand.run("task").stderr.splitlines()[0]
    with ScriptedServer() as other:
        first = deskhand.run("--base-url", other.url, "--model", "from-flag", "task").stderr.splitlines()[0]
    assert other.url in first and "from-flag" in first
    assert [request["model"] for request in deskhand.server.requests + other.requests] == ["from-variable", "from-flag"]


def test_loopback_bypasses_proxies(deskhand):
    with ScriptedServer() as proxy:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"):
            deskhand.env[name] = proxy.url.removesuffix("/v1")
        deskhand.env |= {"NO_PROXY": "", "no_proxy": ""}
        assert deskhand.run("task").stdout == "done\n"
    assert proxy.seen == []


def test_a_server_that_lists_no_models_needs_one_named(deskhand):
    deskhand.server.routes.clear()
    done = deskhand.run("task")
    assert done.returncode == 2 and "--model" in done.stderr
    assert deskhand.run("--model", "any", "task").stdout == "done\n"


def test_null_fields_in_the_list_of_models_are_taken_as_absent(deskhand):
    deskhand.server.routes["/v1/models"] = {"data": [{"id": "a", "meta": None, "max_model_len": None}]}
    assert deskhand.run("task").stdout == "done\n"


def test_a_given_url_that_does_not_answer_is_reported(deskhand):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = deskhand.run("--base-url", url := f"127.0.0.1:{closed.getsockname()[1]}", "task")
    assert done.returncode == 2 and url in done.stderr and "Traceback" not in done.stderr


@isolated
def test_each_local_server_is_found_on_its_usual_port_and_never_sent_the_key(deskhand):
    del deskhand.env["OPENAI_BASE_URL"]
    deskhand.env["OPENAI_API_KEY"] = KEY
    with ExitStack() as running:  # Each is preferred to those before it, which stay up.
        for port, name in {1234: "LM Studio", 8080: "llama-server", 8000: "vLLM", 11434: "Ollama"}.items():
            server = running.enter_context(ScriptedServer(name, port=port))
            done = deskhand.run("task")
            assert done.stdout == f"{name}\n"
            assert name in (first := done.stderr.splitlines()[0]) and "scripted" in first
            assert not any(KEY in str(headers) for _, _, headers, _ in server.seen)


@isolated
def test_other_programs_on_those_ports_are_passed_over(deskhand):
    del deskhand.env["OPENAI_BASE_URL"]
    with ScriptedServer(port=8000) as site, ScriptedServer(port=8080) as api, ScriptedServer(port=1234):
        site.routes["/v1/models"], api.routes["/v1/models"] = Raw(b"<html></html>"), {"data": [1, 2]}
        assert deskhand.run("task").stdout == "done\n"
    assert site.requests == api.requests == []


@isolated
def test_with_no_backend_and_the_offer_declined_it_says_how_to_name_one(deskhand, tmp_path):
    del deskhand.env["OPENAI_BASE_URL"]
    deskhand.env |= {"PATH": str(tmp_path), "OPENAI_API_KEY": KEY}
    child = deskhand.terminal("task")
    child.expect(r"Install Ollama.*MB.*GB.*\[Y/n\]")
    child.sendline("n")
    assert finish(child) == 2 and "--base-url" in child.before
    assert not (deskhand.home / "ollama").exists()
