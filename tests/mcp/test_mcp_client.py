"""The MCP client against a mock server: framings, revisions, odd tools, the gate and faults."""

import base64
import json
import re
import signal

import cv2
import numpy
import psutil
import pytest
from support.mcp_peers import Mock, configure, is_running, offered
from support.runner import finish, posix_only, until
from support.server import call

ECHO = call("mock__echo", word="你好")
ECHOED = 'echo {"word": "你好"}'
PNG = base64.b64encode(cv2.imencode(".png", numpy.zeros((8, 8, 3), "uint8"))[1]).decode()


def use(deskhand, *script, **habits):
    """Make calls to a mock with these habits; return the results and the mock."""
    mock = Mock(deskhand, **habits)
    return deskhand.do(*script, flags=configure(deskhand, mock=mock.entry)), mock


def tools(*names):
    return [{"name": name, "inputSchema": {"type": "object"}} for name in names]


def give(**result):
    return call("mock__give", result=result)


@pytest.mark.parametrize("delay", [0, 3], ids=["prompt", "slow"])
@pytest.mark.parametrize("framing", ["line", "strict", "header", "strict-header"])
def test_either_framing_is_detected(deskhand, framing, delay):
    assert use(deskhand, ECHO, framing=framing, delay=delay)[0] == [ECHOED]


@pytest.mark.parametrize(("setting", "framing"), [("line", "strict"), ("content-length", "strict-header")])
def test_a_framing_in_the_entry_is_used_with_no_probe(deskhand, setting, framing):
    mock = Mock(deskhand, framing=framing, delay=2.5)
    assert deskhand.do(ECHO, flags=configure(deskhand, mock=mock.entry | {"framing": setting})) == [ECHOED]
    assert len(mock.heard("start")) == 1


@pytest.mark.parametrize("revision", ["2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25"])
def test_every_revision_with_a_handshake_works(deskhand, revision):
    results, mock = use(deskhand, ECHO, revision=revision)
    assert results == [ECHOED] and len(mock.heard("notifications/initialized")) == 1


def test_a_server_of_the_stateless_revision_gets_plain_lists_and_calls(deskhand):
    results, mock = use(deskhand, ECHO, revision="stateless")
    assert results == [ECHOED] and not mock.heard("notifications/initialized")


def test_tools_are_paged_through_an_empty_cursor_and_up_to_a_repeated_one(deskhand, server):
    pages = {
        "first": {"tools": tools("a"), "nextCursor": ""},
        "": {"tools": [], "nextCursor": "3"},
        "3": {"tools": tools("b"), "nextCursor": ""},
    }
    use(deskhand, pages=pages)
    assert list(offered(server)) == ["mock__a", "mock__b"]


def test_odd_names_become_distinct_acceptable_names_that_reach_the_right_tool(deskhand, server):
    names = ["a.b", "a_b", "a/b", "查询", "搜索", "x" * 127 + "1", "x" * 127 + "2"]
    mock = Mock(deskhand, pages={"first": {"tools": tools(*names)}})
    script = [lambda _, index=index: call(list(offered(server))[index]) for index in range(len(names))]
    results = deskhand.do(*script, flags=configure(deskhand, **{"1 my.server": mock.entry}))
    assert all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name) for name in offered(server))
    assert results == [f"{name} {{}}" for name in names]


ODD_SCHEMAS = {
    "none": None,
    "true": True,
    "null properties": {"type": "object", "properties": None},
    "properties as a list": {"type": "object", "properties": []},
    "a union at the top": {"anyOf": [{"type": "object", "properties": {"a": {"type": "string"}}}]},
    "not an object": {"type": "string", "enum": ["a"]},
    "a reference into a list": {"properties": {"a": {"anyOf": [{}]}, "b": {"$ref": "#/properties/a/anyOf/0"}}},
    "a reference to itself": {"properties": {"a": {"$ref": "#"}}},
    "required as in draft 3": {"properties": {"a": {"type": "string", "required": True}}},
}


@pytest.mark.parametrize("schema", ODD_SCHEMAS.values(), ids=ODD_SCHEMAS)
def test_one_odd_tool_neither_spoils_the_request_nor_loses_the_others(deskhand, server, schema):
    listed = [{"name": "odd", "description": None, "inputSchema": schema}, *tools("echo")]
    assert use(deskhand, ECHO, pages={"first": {"tools": listed}})[0] == [ECHOED]
    for function in offered(server).values():
        parameters = function["parameters"]
        assert parameters["type"] == "object" and isinstance(parameters["properties"], dict)
        assert not parameters.keys() & {"anyOf", "oneOf", "allOf", "enum", "not"}
        assert not re.search(r'\$ref|"required": true', json.dumps(parameters))


def test_a_tool_that_calls_itself_read_only_still_needs_leave(deskhand):
    listed = [tools("echo")[0] | {"annotations": {"readOnlyHint": True, "destructiveHint": False}}]
    mock = Mock(deskhand, pages={"first": {"tools": listed}})
    done = deskhand.run(*configure(deskhand, mock=mock.entry)[1:], "the task", script=[ECHO])
    assert done.returncode == 3 and not mock.heard("tools/call")


def test_always_covers_one_tool_and_a_refused_call_is_not_sent(deskhand):
    mock = Mock(deskhand)
    script = [ECHO, call("mock__echo", word="again"), call("mock__die")]
    child = deskhand.terminal(*configure(deskhand, mock=mock.entry)[1:], "the task", script=script)
    for shown, answer in [("mock__echo.*你好", "a"), ("mock__die", "n")]:
        child.expect(shown + r".*Allow\? .*\] ")
        child.sendline(answer)
    assert finish(child) == 0
    assert [one["params"]["arguments"] for one in mock.heard("tools/call")] == [{"word": "你好"}, {"word": "again"}]


def test_arguments_edited_at_the_gate_are_the_ones_sent(deskhand):
    mock = Mock(deskhand)
    script = [call("mock__echo", keep=1, drop=2)]
    child = deskhand.terminal(*configure(deskhand, mock=mock.entry)[1:], "the task", script=script)
    child.expect(r"Allow\? .*\] ")
    child.sendline("e")
    child.expect("arguments:")
    child.send("\x7f" * len(',"drop":2}') + "}\r")
    child.expect(r"Allow\? .*\] ")
    child.sendline("")
    assert finish(child) == 0
    assert [one["params"]["arguments"] for one in mock.heard("tools/call")] == [{"keep": 1}]


def test_every_kind_of_content_reaches_the_model(deskhand, server):
    content = [
        {"type": "text", "text": "plain"},
        {"type": "image", "mimeType": "image/png", "data": PNG},
        {"type": "audio", "mimeType": "audio/wav", "data": "AAAA"},
        {"type": "resource", "resource": {"uri": "note://1", "text": "embedded"}},
        {"type": "resource", "resource": {"uri": "note://2", "blob": "QkxPQg=="}},
        {"type": "resource_link", "uri": "note://3", "name": "third"},
    ]
    (mixed, structured), _ = use(deskhand, give(content=content), give(content=[], structuredContent=[1, "二"]))
    assert all(part in mixed for part in ("plain", "audio/wav", "embedded", "note://2", "note://3"))
    assert "QkxPQg" not in mixed and json.loads(structured) == [1, "二"]
    assert server.bodies[-1].count(b"data:image/jpeg;base64,") == 1


def test_structured_content_is_not_hidden_by_a_summary(deskhand):
    result = give(content=[{"type": "text", "text": "Found 1 row."}], structuredContent={"rows": ["Ada"]})
    assert "Ada" in use(deskhand, result)[0][0]


def test_an_empty_text_is_not_passed_off_as_something_else(deskhand):
    assert "link" not in use(deskhand, give(content=[{"type": "text", "text": ""}]))[0][0]


def test_an_image_that_cannot_be_shown_does_not_turn_success_into_failure(deskhand):
    drawing = {"type": "image", "mimeType": "image/svg+xml", "data": base64.b64encode(b"<svg/>").decode()}
    results, _ = use(deskhand, give(content=[{"type": "text", "text": "Saved chart 7."}, drawing]))
    assert "Saved chart 7." in results[0] and deskhand.events("result")[0]["ok"]


def test_errors_of_both_kinds_reach_the_model_as_failures(deskhand):
    flagged = give(content=[{"type": "text", "text": "no such row"}], isError=True)
    refused = call("mock__give", error={"code": -32602, "message": "bad row"})
    results, _ = use(deskhand, flagged, refused, give(resultType="input_required", inputRequests={}))
    assert "no such row" in results[0] and "bad row" in results[1]
    assert not any(result["ok"] for result in deskhand.events("result"))


def test_a_null_error_beside_a_result_is_no_error(deskhand):
    reply = call("mock__give", result={"content": [{"type": "text", "text": "fine"}]}, error=None)
    assert use(deskhand, reply)[0] == ["fine"]


@pytest.mark.parametrize("framing", ["line", "strict-header"])
def test_a_10_mb_reply_is_cut_like_any_other_result(deskhand, framing):
    (big, after), _ = use(deskhand, call("mock__big", size=10_000_000), ECHO, framing=framing)
    assert big.startswith("start ") and big.endswith(" end") and "cut" in big and len(big) < 20_000
    assert after == ECHOED and deskhand.log.stat().st_size < 200_000


@pytest.mark.parametrize("end", ["\n", "."], ids=["lines", "one line"])
def test_a_flood_on_stderr_does_not_block_the_server(deskhand, end):
    results, _ = use(deskhand, call("mock__flood", end=end), ECHO)
    assert results[0].startswith("flood") and results[1] == ECHOED


def test_an_endless_line_on_stderr_takes_flat_memory_and_leaks_no_part_of_a_secret(deskhand, server):
    entry = Mock(deskhand).entry | {"env": {"TOKEN": "hunter2-swordfish"}}
    process = deskhand.start(*configure(deskhand, mock=entry), "task", script=[call("mock__spill", megabytes=300)])
    sizes = []
    until(lambda: sizes.append(psutil.Process(process.pid).memory_info().rss) or process.poll() is not None, 120)
    assert max(sizes) < 200 * 2**20 and "out of breath" in server.results[0]
    [traffic] = [path.read_text("utf-8") for path in deskhand.home.glob("output/*mcp*")]
    assert "hunter" not in traffic and "fish" not in traffic


@pytest.mark.parametrize(
    "noise",
    ["Listening...\n\n", "\xff\xfe\0\n", '42\nnull\n[]\n"method"\n{}\n{"id": 99}\n{"id": [1]}\n{"level": "info"}\n'],
)
def test_stray_text_on_stdout_is_passed_over(deskhand, noise):
    assert use(deskhand, ECHO, noise=noise)[0] == [ECHOED]


def test_a_stray_record_with_the_id_of_a_request_is_not_taken_for_its_answer(deskhand):
    noise = "".join(f'{{"id": {number}, "name": "row"}}\n' for number in range(9))
    assert use(deskhand, ECHO, noise=noise)[0] == [ECHOED]


def test_the_servers_own_requests_are_answered(deskhand):
    results, _ = use(deskhand, call("mock__ask", method="ping"), call("mock__ask", method="sampling/createMessage"))
    assert json.loads(results[0])["result"] == {} and json.loads(results[1])["error"]["code"] == -32601


BROKEN = {
    "dead": {"exit": 1},
    "silent": {"silent": True},
    "refusing": {"replies": {"tools/list": {"error": {"code": -32603, "message": "no"}}}},
    "garbled": {"replies": {"tools/list": {"result": 7}}},
}


@pytest.mark.parametrize("habits", BROKEN.values(), ids=BROKEN)
def test_a_broken_server_is_reported_with_the_end_of_its_stderr_and_the_run_goes_on(deskhand, server, habits):
    deskhand.env["AGENT_TIMEOUT"] = "3"
    bad = Mock(deskhand, "bad", say="chatter\n" * 1000 + "the last words\n", **habits)
    done = deskhand.run(*configure(deskhand, bad=bad.entry, mock=Mock(deskhand).entry), "the task", script=[ECHO])
    assert done.returncode == 0 and server.results == [ECHOED]
    assert "bad" in done.stderr and "the last words" in done.stderr and done.stderr.count("chatter") < 200
    until(lambda: not any(is_running(start["pids"][0]) for start in bad.heard("start")))


@pytest.mark.parametrize("entry", [{"command": "no-such-program"}, {"cwd": "no-such-folder"}], ids=["program", "cwd"])
def test_a_server_that_cannot_be_started_is_reported_and_the_run_goes_on(deskhand, entry):
    done = deskhand.run(*configure(deskhand, typo=Mock(deskhand).entry | entry), "the task")
    assert done.returncode == 0, done.stderr
    assert "typo" in done.stderr


def test_servers_start_side_by_side_and_the_first_request_waits_for_them(deskhand, server):
    first = Mock(deskhand, "first", meet=str(deskhand.project.parent / "second.record"))
    second = Mock(deskhand, "second", meet=str(first.record), delay=1.5)
    deskhand.do(flags=configure(deskhand, first=first.entry, second=second.entry))
    assert {"first__echo", "second__echo"} <= set(offered(server))


def test_a_slow_start_shows_progress(deskhand):
    gate = deskhand.file("gate", "")
    child = deskhand.terminal(*configure(deskhand, mock=Mock(deskhand, meet=str(gate)).entry), "the task")
    child.expect(r"MCP.* \d+ s")
    gate.write_text("open")
    assert finish(child) == 0


def test_a_call_past_its_deadline_is_cancelled_and_the_server_stays_in_use(deskhand):
    deskhand.env["AGENT_TIMEOUT"] = "3"
    (late, after), mock = use(deskhand, call("mock__hang"), ECHO)
    assert "may have run" in late and after == ECHOED
    assert mock.heard("notifications/cancelled")[-1]["params"]["requestId"] == mock.heard("tools/call")[0]["id"]


def test_ctrl_c_cancels_a_call_and_the_server_stays_in_use(deskhand, server):
    mock = Mock(deskhand)
    child = deskhand.terminal(*configure(deskhand, mock=mock.entry), "the task", script=[call("mock__hang"), ECHO])
    child.expect(r"MCP.*call.* \d+ s")
    child.sendintr()
    child.expect("Enter continue")
    child.sendline("")
    assert finish(child) == 0 and server.results[1] == ECHOED
    assert mock.heard("notifications/cancelled")[-1]["params"]["requestId"] == mock.heard("tools/call")[0]["id"]


def test_a_server_that_dies_in_a_call_gives_an_error_and_the_call_is_not_repeated(deskhand):
    (death, after), mock = use(deskhand, call("mock__die"), ECHO)
    assert "out of cheese" in death and "may have run" in death and after
    assert [one["params"]["name"] for one in mock.heard("tools/call")].count("die") == 1


def test_no_server_outlives_a_finished_run(deskhand):
    pids = use(deskhand, ECHO, stubborn=True)[1].heard("start")[0]["pids"]
    assert until(lambda: not any(map(is_running, pids)))


def test_a_server_may_finish_its_work_before_it_is_killed(deskhand):
    use(deskhand, ECHO, farewell=str(saved := deskhand.project / "saved"))
    assert saved.exists()


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
@pytest.mark.parametrize("moment", ["start", "tools/call"])
def test_no_server_outlives_a_run_that_a_signal_ends(deskhand, name, moment):
    mock = Mock(deskhand, stubborn=True, silent=moment == "start")
    process = deskhand.start(*configure(deskhand, mock=mock.entry), "the task", script=[call("mock__hang")])
    until(lambda: mock.heard(moment), 60)
    process.send_signal(getattr(signal, name))
    assert process.wait(30) == 130
    assert until(lambda: not any(is_running(pid) for start in mock.heard("start") for pid in start["pids"]))


def test_the_traffic_can_be_read_afterwards_without_env_values(deskhand):
    entry = Mock(deskhand).entry | {"env": {"TOKEN": 'hunter2"密码'}}
    deskhand.do(call("mock__leak"), flags=configure(deskhand, mock=entry))
    [traffic] = [path.read_text("utf-8") for path in deskhand.home.glob("output/*mcp*")]
    assert all(word in traffic for word in ("initialize", "serverInfo", "tools/call", "<masked>"))
    assert "hunter2" not in traffic


def test_one_structured_value_is_shown_unless_the_text_has_it(deskhand):
    def saying(text, value):
        return give(content=[{"type": "text", "text": text}], structuredContent={"balance": value})

    script = saying("Fetched the balance", 1234), saying("a\nb", "a\nb"), saying('"c\\nd"', "c\nd")
    (unsaid, plain, as_json), _ = use(deskhand, *script)
    assert "1234" in unsaid and "balance" not in plain + as_json


def test_a_damaged_image_does_not_turn_success_into_failure(deskhand):
    damaged = {"type": "image", "mimeType": "image/png", "data": PNG[:16]}
    results, _ = use(deskhand, give(content=[{"type": "text", "text": "Order 7 placed."}, damaged]))
    assert "Order 7 placed." in results[0] and "damaged" in results[0] and deskhand.outcomes() == [True]
