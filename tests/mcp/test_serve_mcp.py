"""--serve-mcp, as the official SDK's client meets it."""

import asyncio
import json
import sys

import pytest
from mcp import Client, StdioServerParameters
from mcp.types import ElicitResult
from support.desktop import click
from support.runner import AGENT, posix_only


def session(home, variables, flags, *calls, **options):
    """Start the server as a host does, with next to no environment. Return its tools, and each call's result."""

    async def talk():
        env = variables | {"AGENT_HOME": str(home)}
        server = StdioServerParameters(command=sys.executable, args=[str(AGENT), "--serve-mcp", *flags], env=env)
        async with Client(server, read_timeout_seconds=60, **options) as client:
            return (await client.list_tools()).tools, *[await client.call_tool(*call) for call in calls]

    return asyncio.run(talk())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux needs DISPLAY")
def test_without_a_display_the_tools_are_listed_and_the_error_shows_what_to_pass(tmp_path):
    tools, result = session(tmp_path, {}, [], ("look", {}))
    assert {tool.name for tool in tools} == {"look", "act"}
    assert all(tool.description and tool.input_schema["type"] == "object" for tool in tools)
    assert result.is_error and "DISPLAY" in result.content[0].text and "env" in result.content[0].text


def test_look_and_act_go_through_the_gate_into_the_log(desktop, tmp_path):
    app = desktop.form("gtk3", ["button:Save", "button:Send"])
    variables = {name: desktop.variables[name] for name in ("DISPLAY", "DBUS_SESSION_BUS_ADDRESS")}
    look = "look", {"window": app.title, "image": True}
    acts = [("act", {"window": app.title, "steps": [click(name)]}) for name in ("Save", "Send")]
    _, seen, saved, sent = session(tmp_path, variables, ["--yes", "--window", app.title], look, *acts)
    assert [part.type for part in seen.content] == ["text", "image"] and 'button "Save"' in seen.content[0].text
    assert not saved.is_error and sent.is_error and "DENIED" in sent.content[0].text
    app.expect(["click", "Save"])
    [log] = tmp_path.glob("runs/*.jsonl")
    results = [event for event in map(json.loads, log.read_text().splitlines()) if event["event"] == "result"]
    assert [(event["tool"], event["ok"]) for event in results] == [("look", True), ("act", True), ("act", False)]


def test_questions_go_to_a_client_that_offers_elicitation(desktop, tmp_path):
    app, answers = desktop.form("gtk3", ["button:One", "button:Two", "button:Three"]), ["decline", "cancel", "accept"]

    async def elicit(context, params):
        return ElicitResult(action=answers.pop(0), content={})

    acts = [("act", {"window": app.title, "steps": [click(name)]}) for name in ("One", "Two", "Three")]
    _, *results = session(tmp_path, desktop.variables, ["--window", app.title], *acts, elicitation_callback=elicit)
    assert ["DENIED" in result.content[0].text for result in results] == [True, True, False]
    app.expect(["click", "Three"])


def test_with_nobody_to_ask_an_action_needs_yes(desktop):
    app = desktop.form("gtk3", ["button:Save"])
    client = desktop.serve("--window", app.title)
    result = client.act(app, click("Save"))
    assert "DENIED" in result and "--yes" in result
    assert client.look(app).ok
    app.expect()


def test_bad_calls_are_answered_and_the_server_goes_on(desktop):
    app, client = desktop.served("gtk3", ["button:Save"])
    client.process.stdin.write(b"not json\n[]\n")
    assert not client.call("shell", None, command="true").ok
    for step in (
        {"do": "fly"},
        {"do": "click"},
        {"do": "click", "x": 5},
        {"do": "drag", "target": "Save"},
        {"do": "key"},
    ):
        assert not client.act(app, step).ok, step
    assert client.request("ping") == {}
    assert client.look(app).ok
    app.expect()


@posix_only
def test_the_server_ends_with_its_input_and_needs_no_model(deskhand, server):
    hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"protocolVersion": "2024-11-05"}}
    done = deskhand.run("--serve-mcp", input=json.dumps(hello) + "\n")
    assert done.returncode == 0 and json.loads(done.stdout)["result"]["protocolVersion"] == "2024-11-05"
    assert server.seen == []
