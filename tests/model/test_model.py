"""Talking to a model: hosted APIs' quirks, calls written as text, and servers that fail."""

import json
import re
import threading

import pytest
from support.server import Raw, call, error, sse

WRITE = json.dumps({"name": "write_file", "arguments": {"path": "a", "content": "1"}})


def piece(name=None, arguments="", **fields):
    return {"tool_calls": [{**fields, "function": {"name": name, "arguments": arguments}}]}


def writing(path):
    return json.dumps({"path": path, "content": "1"})


def made(deskhand):
    return sorted(path.name for path in deskhand.project.iterdir())


def broken_off(reply):
    """Send the start of a reply, and drop the connection."""
    yield reply.body.split(b"\n\n")[0] + b"\n\n"
    raise ConnectionAbortedError


def test_calls_are_told_apart_however_the_stream_numbers_them(deskhand):
    same_index = [piece("write_file", writing(name), id=name, index=0) for name in "ab"]
    no_index = [piece("write_file", writing(name), id=name) for name in "cd"]
    no_id = [piece("write_file", writing(name)) for name in "ef"]
    interleaved = [piece("write_file", id=name, index=index) for index, name in enumerate("gh")]
    interleaved += [piece(arguments=writing(name), index=index) for index, name in enumerate("gh")]
    id_repeated = [piece("write_file", part, id="i", index=0) for part in (writing("i")[:9], writing("i")[9:])]
    deskhand.do(*(sse(*pieces) for pieces in (same_index, no_index, no_id, interleaved, id_repeated)))
    assert made(deskhand) == list("abcdefghi")


def test_arguments_sent_as_an_object_are_taken(deskhand):
    deskhand.do(sse(piece("write_file", {"path": "a", "content": "1"}, id="one", index=0)))
    assert made(deskhand) == ["a"]


@pytest.mark.parametrize("finish", ["length", "tool_calls"])
def test_arguments_cut_short_are_not_run_and_the_history_holds_valid_json(deskhand, finish):
    (result,) = deskhand.do(sse(piece("write_file", '{"path":"a', id="one", index=0), finish=finish))
    assert made(deskhand) == [] and "cut short" in result
    assert deskhand.server.requests[-1]["messages"][2]["tool_calls"][0]["function"]["arguments"] == "{}"


def test_reasoning_goes_back_under_the_name_it_came_by(deskhand):
    parts = {"reasoning_content": ["I ", "think"], "reasoning": ["So ", "do I"]}
    parts["reasoning_details"] = [[{"type": "reasoning.text", "text": "a"}], [{"type": "reasoning.encrypted"}]]
    ending = [piece("read_file", json.dumps({"path": ".", "limit": n}), id=f"call{n}") for n in range(3)]
    deskhand.do(*(sse({key: one}, {key: two}, last) for (key, (one, two)), last in zip(parts.items(), ending)))
    replies = deskhand.server.requests[-1]["messages"][2::2]
    echoed = [{key: reply[key] for key in parts if key in reply} for reply in replies]
    assert echoed == [{key: one + two} for key, (one, two) in parts.items()]


def test_geminis_signature_goes_back_even_when_it_came_in_a_delta_of_its_own(deskhand):
    signature = {"google": {"thought_signature": "c2ln"}}
    deskhand.do(sse(piece("write_file", writing("a"), id="one"), {"tool_calls": [{"extra_content": signature}]}))
    assert deskhand.server.requests[-1]["messages"][2]["tool_calls"][0]["extra_content"] == signature


def test_a_request_holds_nothing_that_some_provider_rejects(deskhand):
    deskhand.do(WRITE)
    request = deskhand.server.requests[-1]
    assert not {"max_tokens", "temperature", "reasoning_effort", "tool_choice"} & set(request)
    assert not re.search(r'"(\$\w+|const|additionalProperties|anyOf)"', json.dumps(request["tools"]))
    assert re.fullmatch("[a-zA-Z0-9]{9}", request["messages"][2]["tool_calls"][0]["id"])
    assert len(deskhand.server.requests) == 2


def test_reasoning_is_turned_off_for_a_model_that_refuses_it_with_tools(deskhand):
    refusal = error(400, "Function tools with reasoning_effort are not supported for this model")
    deskhand.server.reject = lambda request: request.get("reasoning_effort") != "none" and refusal
    deskhand.do(WRITE)
    assert "tools" in deskhand.server.requests[-1] and len(deskhand.server.requests) == 3


def test_vllm_without_its_tool_flags_gets_the_tools_in_the_prompt(deskhand):
    refusal = error(400, '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set')
    deskhand.server.reject = lambda request: "tools" in request and refusal
    deskhand.do(f"<tool_call>{WRITE}</tool_call>")
    assert made(deskhand) == ["a"] and "edit_file" in deskhand.server.requests[-1]["messages"][0]["content"]


def test_a_call_written_as_text_is_a_call(deskhand):
    def bare(path, key="arguments"):
        return json.dumps({"name": "write_file", key: {"path": path, "content": "1"}})

    xml = "<function=write_file>\n<parameter=path>\n{}\n</parameter>\n<parameter=content>\n1\n</parameter>\n</function>"
    deskhand.do(
        bare("a"),
        f"Here:\n```json\n{bare('b')}\n```",
        f"<think>hmm</think><tool_call>\n{bare('c')}\n</tool_call>",
        f"<tool_call>[{bare('d')}, {bare('e')}]</tool_call>",
        f"<|python_tag|>{bare('f', 'parameters')}",
        f"[TOOL_CALLS][{bare('g')}]",
        f"[TOOL_REQUEST]{bare('h')}[END_TOOL_REQUEST]",
        f"<tool_call>\n{xml.format('i')}\n</tool_call>",
        xml.format("j") + "\n</tool_call>",
    )
    assert {path.name: path.read_text() for path in deskhand.project.iterdir()} == dict.fromkeys("abcdefghij", "1")


def test_a_call_written_as_text_goes_through_the_gate(deskhand):
    assert deskhand.run("task", script=[WRITE]).returncode == 3
    assert made(deskhand) == []


@pytest.mark.parametrize(
    "text",
    [
        f"<think>{WRITE}</think>No need.",
        f"{WRITE}</think>No need.",
        f"<think>{WRITE}",
        f"<tool_call>{WRITE[:-2]}",
        "<function=write_file><parameter=path>a</parameter><parameter=content>1</parameter>",
    ],
    ids=["thought", "thought-opened-by-template", "thought-unfinished", "json-cut", "xml-cut"],
)
def test_a_call_that_is_only_thought_of_or_cut_short_is_not_run(deskhand, text):
    done = deskhand.run("--yes", "task", script=[text])
    assert (done.returncode, made(deskhand)) == (0, [])
    assert done.stdout in ("No need.\n", "done\n")


def test_json_that_names_no_tool_is_an_answer(deskhand):
    text = 'Use this:\n```json\n{"name": "my-package", "arguments": {"a": 1}}\n```'
    assert deskhand.run("task", script=[text]).stdout == text + "\n"


def test_a_stream_may_be_split_anywhere_and_hold_comments_and_crlf(deskhand):
    chunk = {"choices": [{"delta": {"content": "é中\u2028😀"}, "finish_reason": "stop"}]}
    body = f": keep-alive\r\n\r\ndata:{json.dumps(chunk, ensure_ascii=False)}\r\n\r\ndata: [DONE]".encode()
    assert deskhand.run("task", script=[Raw(bytes([byte]) for byte in body)]).returncode == 0
    assert deskhand.events("reply")[0]["text"] == "é中\u2028😀"


def test_content_sent_as_a_list_of_parts_is_read_without_its_thoughts(deskhand):
    thought = {"type": "thinking", "thinking": [{"type": "text", "text": WRITE}]}
    reply = sse({"content": [thought]}, {"content": [thought, {"type": "text", "text": "The "}]}, {"content": "answer"})
    assert deskhand.run("task", script=[reply]).stdout == "The answer\n"


def test_a_stream_that_says_it_is_done_needs_no_finish_reason(deskhand):
    script = [sse(piece("write_file", writing("a"), id="one"), finish=None), sse({"content": "Made."}, finish=None)]
    assert deskhand.run("--yes", "task", script=script).stdout == "Made.\n"
    assert made(deskhand) == ["a"] and len(deskhand.server.requests) == 2


def test_the_run_recovers_from_passing_faults_and_runs_each_call_once(deskhand):
    def hang_up(request):
        raise ConnectionAbortedError

    def append(word):
        return call("shell", command=f"echo {word}>> out")

    faults = {
        "limit": error(429, "Rate limit reached: too many tokens"),
        "crash": error(500, "internal error"),
        "hangup": hang_up,
        "dropped": Raw(broken_off(append("dropped"))),
        "unfinished": Raw(append("unfinished").body.split(b"\n\n")[0] + b"\n\n"),
        "inline": Raw(b'data: {"error": {"message": "provider overloaded"}}\n\n'),
        "garbled": Raw(b'data: {"choices": [\n\n'),
    }
    deskhand.do(*(reply for word, fault in faults.items() for reply in (fault, append(word))))
    assert (deskhand.project / "out").read_text().split() == list(faults)


def test_a_stalled_stream_is_asked_for_again(deskhand):
    release = threading.Event()

    def stalled():
        yield b": waiting\n\n"
        release.wait(100)

    deskhand.env["AGENT_TIMEOUT"] = "2"
    done = deskhand.run("task", script=[Raw(stalled()), "the answer"], timeout=60)
    release.set()
    assert (done.returncode, done.stdout) == (0, "the answer\n")


@pytest.mark.parametrize(
    "fault, words",
    [
        (lambda: error(429, "slow down"), "slow down"),
        (lambda: error(500, "out of memory"), "out of memory"),
        (lambda: Raw(b'[{"error": {"message": "in a list"}}]', 400), "in a list"),
        (lambda: Raw(broken_off(sse({"content": "half"}))), "server failed"),
    ],
    ids=["429", "500", "list", "dropped"],
)
def test_a_lasting_fault_ends_in_a_clear_message_and_the_run_can_be_resumed(deskhand, fault, words):
    deskhand.server.reject = lambda _: fault()
    done = deskhand.run("task")
    assert (done.returncode, done.stdout) == (1, "")
    assert words in done.stderr and "--resume" in done.stderr and len(deskhand.server.requests) <= 4
    deskhand.server.reject = lambda _: None
    assert deskhand.run("--resume", "last").stdout == "done\n"


def test_a_rejected_key_says_what_to_check(deskhand):
    done = deskhand.run("task", script=[error(401, "bad key")])
    assert done.returncode == 2 and "OPENAI_API_KEY" in done.stderr
