"""Whole tasks on a desktop, with a scripted model."""

import json
import re
import shlex
import sys

import pytest
from support.desktop import click, key, type_in
from support.runner import finish, needs, until
from support.server import call

GREETING = "你好，世界！今天天气很好。"
GREETER = f"""
from mcp.server import MCPServer

server = MCPServer("greeter")

@server.tool()
def greeting() -> str:
    return {GREETING!a}

server.run()
"""


@pytest.fixture
def deskhand(deskhand, desktop):
    deskhand.env |= desktop.variables
    return deskhand


def last_result(request):
    return [message["content"] for message in request["messages"] if message["role"] == "tool"][-1]


def tool_names(request):
    return {tool["function"]["name"] for tool in request["tools"]}


def test_the_desktop_tools_are_offered_only_on_a_desktop_and_fit_in_4500_bytes(deskhand, server):
    deskhand.do()
    deskhand.do(flags=["--no-desktop"])
    del deskhand.env["DISPLAY"]
    deskhand.do()
    assert [tool_names(request) & {"look", "act"} for request in server.requests] == [{"look", "act"}, set(), set()]
    tools = json.dumps(server.requests[0]["tools"], separators=(",", ":"), ensure_ascii=False)
    assert len((server.requests[0]["messages"][0]["content"] + tools).encode()) <= 4500
    assert "not_delivered" in tools


@pytest.mark.parametrize("toolkit", ["gtk3", "tk"])
def test_a_program_is_started_and_the_sum_of_its_numbers_is_written(deskhand, desktop, toolkit):
    command, _ = desktop.form_command(toolkit, ["label:12"], ["label:23"], ["label:45"], title="Numbers")

    def add_up(request):
        numbers = re.findall(r'(?m)^e\d+ \w+ "(\d+)"', last_result(request))
        return call("write_file", path="result.txt", content=str(sum(map(int, numbers))))

    start = call("shell", command=f"sleep 60 | {shlex.join(command)} &")  # A form ends with its input.
    results = deskhand.do(start, call("look", window="Numbers"), add_up)
    assert (deskhand.project / "result.txt").read_text() == "80", results


def test_a_window_can_be_named_by_the_command_that_opened_it(deskhand, desktop):
    command, _ = desktop.form_command("gtk3", ["label:Welcome"], title="Numbers")
    deskhand.file("launcher", f"sleep 60 | {shlex.join(command)}\n")
    results = deskhand.do(call("shell", command="sh ./launcher &"), call("look", window="./launcher"))
    assert "Welcome" in results[-1], results


def test_a_guided_model_is_told_of_the_desktop_within_4500_bytes(deskhand, server):
    deskhand.do(flags=["--guided"])
    prompt = server.requests[0]["messages"][0]["content"]
    assert '"look"' in prompt and len(prompt.encode()) <= 4500


def test_chinese_text_from_an_mcp_server_is_saved_through_mousepad_in_one_batch(deskhand, desktop):
    needs("mousepad")
    desktop.start("mousepad", "--disable-server", title="Mousepad", cwd=deskhand.project)
    entry = {"command": sys.executable, "args": [str(deskhand.file("greeter.py", GREETER))]}
    config, saved = deskhand.file("servers.json", json.dumps({"mcpServers": {"greeter": entry}})), "问候.txt"

    def save(request):
        path = str(deskhand.project / saved)
        steps = [type_in("", last_result(request)), click("File > Save As"), type_in("Name", path), click("Save")]
        return call("act", window="mousepad", steps=steps)

    flags = "--yes", "--window", "mousepad", "--mcp-config", config
    results = deskhand.do(call("greeter__greeting"), save, flags=flags)
    assert (deskhand.project / saved).exists(), results
    assert (deskhand.project / saved).read_text().strip() == GREETING
    assert saved in results[-1]


def test_a_window_that_the_agent_did_not_start_is_not_granted_by_yes(deskhand, desktop):
    app = desktop.form("gtk3", ["label:Salary"])
    assert deskhand.run("--yes", "read it", script=[call("look", window=app.title)]).returncode == 3
    assert "Salary" not in deskhand.log.read_text()


def test_three_acts_that_change_nothing_stop_the_run(deskhand, desktop):
    app = desktop.form("gtk3", [f"button:Button {n}" for n in range(5)])
    script = [call("act", window=app.title, steps=[click(f"Button {n}")]) for n in range(5)]
    assert deskhand.run("--yes", "--window", app.title, "press", script=script).returncode == 1
    app.expect(*(["click", f"Button {n}"] for n in range(3)))


def test_the_same_act_may_be_repeated_while_it_changes_something(deskhand, desktop):
    app = desktop.form("gtk3", ["entry:Name"])
    script = [call("act", window=app.title, steps=[key("a")]) for _ in range(4)]
    deskhand.do(*script, flags=["--yes", "--window", app.title])
    assert app.text("Name") == "aaaa"


def test_on_a_terminal_enter_approves_a_batch_but_not_a_grant_or_a_sensitive_step(deskhand, desktop):
    app = desktop.form("gtk3", ["button:Save", "button:Send"])
    script = [call("act", window=app.title, steps=[click(name)]) for name in ("Save", "Send")]
    child = deskhand.terminal("press", script=script)
    for answer, clicks in [("", 0), ("y", 0), ("a", 0), ("", 1), ("y", 1)]:
        child.expect(r"Allow\? \[.*?\]")
        assert len(app.events()) == clicks
        child.sendline(answer)
    assert finish(child) == 0
    app.expect(["click", "Save"], ["click", "Send"])


def test_escape_is_refused_while_the_agents_own_terminal_has_the_focus(deskhand, desktop, server):
    needs("xterm")
    server.script += [call("act", window="Own window", steps=[key("escape")])]
    command = deskhand.command("--yes", "--window", "Own window", "press escape")
    desktop.spawn("xterm", "-T", "Own window", "-e", *command, env=deskhand.env, cwd=deskhand.project)
    until(lambda: len(server.requests) >= 2, 60)
    assert "DENIED" in server.results[0]


def test_old_pictures_leave_the_prompt_in_batches(deskhand, desktop, server):
    app = desktop.form("gtk3", ["label:Count"])

    def look(request):
        app.order("set", "Count", f"Count {len(server.requests)}")
        return call("look", window=app.title, image=True)

    deskhand.env["AGENT_CONTEXT"] = "100000"
    deskhand.do(*[look] * 10, flags=["--window", app.title])
    pictures = [body.count(b"data:image/") for body in server.bodies]
    assert max(pictures) < 10 and min(pictures[1:]) >= 1
    histories = [request["messages"] for request in server.requests]
    rewritten = [new[: len(old)] != old for old, new in zip(histories, histories[1:])]
    assert 1 <= sum(rewritten) <= 2


def test_a_task_that_names_its_granted_window_comes_with_the_map_and_replay_compares_that(deskhand, desktop, server):
    app = desktop.form("gtk3", ["label:QX417"], ["entry:Code"])
    flags = "--yes", "--window", app.title
    deskhand.run(*flags, "What time is it?")
    deskhand.run(*flags, f"Fill in {app.title}", script=[call("act", steps=[type_in("Code", "QX417")])])
    unnamed, named, _ = (request["messages"][1]["content"] for request in server.requests)
    assert "QX417" not in unnamed and 'label "QX417"' in named and app.text("Code") == "QX417"
    recording = deskhand.log
    app.order("set", "Code", "")
    assert deskhand.run(*flags, "--replay", recording).returncode == 0 and app.text("Code") == "QX417"
    app.order("set", "Code", "")
    app.order("set", "QX417", "ZZ999")
    assert deskhand.run(*flags, "--replay", recording).returncode == 1 and app.text("Code") == ""
