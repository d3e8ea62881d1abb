"""What is a call, what is an answer, and what is asked for again."""

import itertools
import json
import os

import jsonschema
import pytest
from support.backends import Ollama, listing, vllm
from support.mcp_peers import Mock, configure
from support.server import Raw, call, error, read, sse, write
from support.terminal import Talk

ARGUMENTS = '{"path": "a", "content": "x"}'
CALL = f'{{"name": "write_file", "arguments": {ARGUMENTS}}}'
MARKUPS = {
    "Mistral": f"[TOOL_CALLS]write_file[ARGS]{ARGUMENTS}",
    "Mistral, tokens stripped": f"write_file{ARGUMENTS}",
    "GLM": "I will.\n<tool_call>write_file\n<arg_key>path</arg_key>\n<arg_value>a</arg_value>\n</tool_call>",
    "gpt-oss": f"<|channel|>commentary to=functions.write_file <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
    "gpt-oss, tokens stripped": f"analysisWe need a file.assistantcommentary to=functions.write_file json{ARGUMENTS}",
    "Gemma 3": '```tool_code\nwrite_file(path="a", content="x")\n```',
    "Gemma 4": '<|tool_call>call:write_file{path:<|"|>a<|"|>,content:<|"|>x<|"|>}<tool_call|>',
    "DeepSeek 3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>write_file\n"
    f"```json\n{ARGUMENTS}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "DeepSeek 4": '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="write_file">\n<｜DSML｜parameter name="path">a',
    "Kimi": "<|tool_calls_section_begin|><|tool_call_begin|>functions.write_file:0<|tool_call_argument_begin|>"
    f"{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
    "Llama 3": f'<|python_tag|>{{"type": "function", "name": "write_file", "parameters": {ARGUMENTS}}}',
    "Llama 3, custom": f"<function=write_file>{ARGUMENTS}</function>",
    "Llama 4": '[write_file(path="a", content="x")]',
    "MiniMax": '<minimax:tool_call>\n<invoke name="write_file">\n<parameter name="path">a</parameter>\n</invoke>',
}
AFTER_WORDS = {
    "Mistral, tokens stripped": f"I will create the file.write_file{ARGUMENTS}",
    "Llama 4": 'I will create the file.\n\n[write_file(path="a", content="x")]',
}
BARE_LLAMA = {"Llama 3, token stripped": f'{{"type": "function", "name": "write_file", "parameters": {ARGUMENTS}}}'}


def chunk(**delta):
    return b"data: %s\n\n" % json.dumps({"choices": [{"index": 0, "delta": delta}]}).encode()


def native(arguments):
    return [{"id": "call1", "index": 0, "function": {"name": "write_file", "arguments": arguments}}]


def answered(deskhand, answers, *opening):
    """Have the model give each answer in a turn of one conversation. Return what they were taken to say."""
    talk, deskhand.server.script = Talk(deskhand, "--yes"), list(opening)
    for answer in answers:
        talk.say("go on", answer)
    return [reply["text"] for reply in deskhand.events("reply") if not reply["calls"] and not reply["fault"]]


def test_after_native_calls_a_quoted_call_is_text(deskhand):
    answers = [
        f"You could call it like this:\n```json\n{CALL}\n```",
        f"The model writes `<tool_call>{CALL}</tool_call>`, and we parse it.",
        "In Qwen's form: <function=shell><parameter=command>touch a</parameter></function>, for one.",
    ]
    assert answered(deskhand, answers, read(".")) == answers and os.listdir(deskhand.project) == []


def test_and_it_is_still_text_after_a_resume(deskhand):
    deskhand.do(read("."))
    done = deskhand.run("--yes", "--resume", "last", "how?", script=[answer := f"Like so: {CALL}"])
    assert done.stdout == f"{answer}\n" and os.listdir(deskhand.project) == []


def test_an_answer_that_mentions_markup_is_whole(deskhand):
    answers = [
        "The parser drops all from <think> to </think>, and `</think>` alone. It closes with </think> too.",
        'The bug was in text.split("</think>")[1], which is fixed.',
        "Use read_file on the template, which puts `<|im_start|>` and `<tool_call>` round each turn.",
        "I replaced it with re.search(pattern=p, string=s)",
    ]
    assert answered(deskhand, answers) == answers


@pytest.mark.parametrize("markups", [MARKUPS | BARE_LLAMA, AFTER_WORDS], ids=["alone", "after words"])
def test_a_call_in_any_markup_is_run_or_asked_for_again(deskhand, markups):
    reads = (read(".", offset=number) for number in itertools.count(1))  # So that the model is not stuck.
    done = deskhand.run("--yes", "task", script=itertools.chain(*zip(markups.values(), reads)))
    replies = {reply["raw"]["content"]: reply for reply in deskhand.events("reply")}
    taken = {name: replies.get(text) for name, text in markups.items()}
    assert [name for name, reply in taken.items() if not (reply and (reply["calls"] or reply["fault"]))] == []
    assert done.stdout == "done\n"


@pytest.mark.parametrize(
    "bad", ["", MARKUPS["GLM"], call("write_file", command="ls")], ids=["empty", "markup", "wrong"]
)
def test_a_bad_reply_is_asked_for_again_under_a_schema_and_only_once(deskhand, bad):
    done = deskhand.run("--yes", "task", script=[bad, CALL, "", '{"answer": "All done."}'])
    requests = deskhand.server.requests
    assert ["response_format" in request for request in requests] == [False, True, False, True]
    assert done.stdout == "All done.\n" and (deskhand.project / "a").read_text() == "x"
    fits = jsonschema.Draft202012Validator(requests[1]["response_format"]["json_schema"]["schema"]).is_valid
    assert fits(json.loads(CALL)) and fits({"answer": "words"})
    assert not fits({"name": "write_file", "arguments": {"command": "ls"}}) and not fits(
        {"name": "fly", "arguments": {}}
    )


def test_an_answer_under_the_schema_that_quotes_a_call_is_an_answer(deskhand):
    answer = f"To do that, one would send {CALL} to the tool."
    done = deskhand.run("--yes", "task", script=["", json.dumps({"answer": answer})])
    assert done.stdout == f"{answer}\n" and os.listdir(deskhand.project) == []


def test_a_server_that_has_no_schemas_is_asked_without_one_from_then_on(deskhand):
    refusal = error(400, "This response_format type is unavailable now")
    deskhand.server.reject = lambda request: "response_format" in request and refusal
    deskhand.do("", write("a", "x"), "")
    assert sum("response_format" in request for request in deskhand.server.requests) == 1
    assert all("tools" in request for request in deskhand.server.requests) and deskhand.outcomes() == [True]


def llama_server(server):
    server.routes["/v1/models"] = listing("llamacpp", {"id": "a", "meta": {"n_ctx": 16_384}})


@pytest.mark.parametrize(
    ("kind", "thought", "option", "value"),
    [
        (Ollama, {"reasoning": "Hmm. " * 2000}, "reasoning_effort", "none"),
        (llama_server, {"reasoning_content": "Hmm. " * 2000}, "chat_template_kwargs", {"enable_thinking": False}),
        (vllm, {"content": "<think>" + "Hmm. " * 2000}, "chat_template_kwargs", {"enable_thinking": False}),
    ],
    ids=["Ollama", "llama-server", "vLLM"],
)
def test_a_reply_that_thinks_until_the_limit_is_asked_for_again_with_less_thinking(
    deskhand, kind, thought, option, value
):
    kind(deskhand.server)
    deskhand.do(sse(thought, finish="length"), read("."))
    assert [request.get(option) for request in deskhand.server.requests] == [None, value, None]
    assert deskhand.server.bodies[1].count(b"Hmm.") < 500


def test_arguments_are_converted_by_the_tools_schema(deskhand):
    properties = {"names": {"type": "array"}, "options": {"type": "object"}, "note": {"type": "string"}}
    properties |= {"count": {"type": "integer"}, "sure": {"type": "boolean"}}
    listed = {"name": "echo", "inputSchema": {"type": "object", "properties": properties}}
    mock = Mock(deskhand, pages={"first": {"tools": [listed]}})
    script = [
        write("a.json", {"name": "é", "list": [1]}),
        write("b.json", [1, 2]),
        call("mock__echo", names='["a", "b"]', options='{"a": 1}', note="[1]", count="3", sure="true"),
    ]
    deskhand.do(*script, flags=configure(deskhand, mock=mock.entry))
    written = [json.loads((deskhand.project / name).read_bytes()) for name in ("a.json", "b.json")]
    assert written == [{"name": "é", "list": [1]}, [1, 2]]
    sent = mock.heard("tools/call")[0]["params"]["arguments"]
    assert sent == {"names": ["a", "b"], "options": {"a": 1}, "note": "[1]", "count": 3, "sure": True}


def test_a_reply_with_no_end_is_ended_once_it_is_longer_than_the_context(deskhand):
    deskhand.env["AGENT_CONTEXT"] = "8192"
    arguments = chunk(tool_calls=[{"index": 0, "function": {"arguments": "and so on " * 20}}])
    endless = [
        itertools.repeat(chunk(content="and so on " * 20)),
        itertools.repeat(chunk(reasoning_content="and so on " * 20)),
        itertools.chain([chunk(tool_calls=native('{"path": "a", "content": "'))], itertools.repeat(arguments)),
        itertools.repeat(chunk(content="") * 100),
    ]
    script = [reply for number, stream in enumerate(endless) for reply in (Raw(stream), read(".", offset=number))]
    done = deskhand.run("--yes", "task", script=script, timeout=60)
    assert done.stdout == "done\n" and os.listdir(deskhand.project) == []


def test_replies_of_20_mb_are_read_in_good_time(deskhand):
    deskhand.env["AGENT_CONTEXT"] = "100000000"
    words = 'Here {"name" and <b> and `code` and {"a": [1]}.\n' * 100
    stream = itertools.chain(itertools.repeat(chunk(content=words), 4200), [sse().body])
    done = deskhand.run("task", script=[Raw(stream)], timeout=60)
    assert done.returncode == 0 and len(done.stdout) == len(words) * 4200


def test_arguments_nested_too_deeply_are_a_failed_call(deskhand):
    nested = ['{"path": "a", "content": %s}' % ("[" * depth + "]" * depth) for depth in (600, 20_000)]
    script = [sse({"tool_calls": native(arguments)}) for arguments in nested]
    written = [f'<tool_call>{{"name": "write_file", "arguments": {arguments}}}</tool_call>' for arguments in nested]
    deskhand.do(*script, read("."), *written)
    assert deskhand.outcomes() == [False, False, True, False, False] and os.listdir(deskhand.project) == []
