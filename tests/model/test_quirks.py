"""What real servers reject, drop or answer oddly, and how the run goes on."""

import io
import json

import pytest
from PIL import Image
from support.backends import Ollama, body, gemma, ministral, vllm
from support.runner import posix_only
from support.server import Raw, call, error, read, shell, sse, text_of, write
from support.terminal import Talk

import agent

CODE = "import jinja2  # Needs --jinja. Tools are not supported if an image exceeds the context size: context_size"
QUOTING_ERRORS = {
    "Ollama": error(500, f'error parsing tool call: raw=\'{{"content":"{CODE}\', err=unexpected end of JSON input'),
    "llama-server": error(500, f"Failed to parse input at pos 17: <tool_call>{CODE}"),
    "llama-server, arguments": error(
        500,
        "Failed to parse tool call arguments as JSON: [json.exception.parse_error.101] parse error at line 1, column "
        f"99: syntax error while parsing value - invalid string: missing closing quote; last read: '\"{CODE}'",
    ),
    "Groq": body(
        400, {"error": {"message": "Failed to call a function.", "code": "tool_use_failed", "failed_generation": CODE}}
    ),
}
GEMINI = "The input token count (1200293) exceeds the maximum number of tokens allowed (1048576)."
OVERFLOWS = {
    "Gemini": body(400, [{"error": {"code": 400, "message": GEMINI, "status": "INVALID_ARGUMENT"}}]),
    "LM Studio, empty": Raw(b""),
    "LM Studio, n_keep": body(400, {"error": "Cannot truncate prompt with n_keep (15028) >= n_ctx (7424)"}),
}


def picture(deskhand, shade):
    Image.new("L", (8, 8), shade).save(data := io.BytesIO(), "PNG")
    return read(deskhand.file(f"{shade}.png", data.getvalue()).name)


def pictures_in(request):
    lists = [message["content"] for message in request["messages"] if isinstance(message["content"], list)]
    return [part["image_url"]["url"] for parts in lists for part in parts if part["type"] == "image_url"]


def as_text(*paths):
    written = (json.dumps({"name": "read_file", "arguments": {"path": path}}) for path in paths)
    return "".join(f"<tool_call>{one}</tool_call>" for one in written)


@pytest.mark.parametrize("template", [gemma, ministral])
def test_a_template_that_wants_alternation_takes_images_corrections_text_calls_and_a_resume(deskhand, template):
    deskhand.server.reject = template
    deskhand.file("a.txt", "alpha")
    talk = Talk(deskhand)
    script = [as_text("a.txt", "."), picture(deskhand, 0), write("b", "x"), "", "first answer"]
    assert "first answer" in talk.say("Look at a.txt", *script, answers=["not b"])
    talk.say("then fail", error(400, "passing trouble"))
    assert "second answer" in talk.say("again", "second answer")
    talk.leave()
    assert deskhand.run("--resume", "last", "more", script=["third answer"]).stdout == "third answer\n"
    last = deskhand.server.requests[-1]
    assert len(pictures_in(last)) == 1 and "not b" in text_of(last)
    assert template is gemma or not any(map(template, deskhand.server.requests))


@posix_only
def test_it_takes_a_resume_after_a_kill_during_the_check(deskhand):
    deskhand.server.reject = ministral
    deskhand.run("--check", "kill -9 $PPID", "task", script=["first answer"])
    assert deskhand.run("--resume", "last", "more", script=["second answer"]).stdout == "second answer\n"


@pytest.mark.parametrize("kind", QUOTING_ERRORS)
def test_an_error_that_quotes_the_models_code_changes_nothing_and_is_asked_again(deskhand, kind):
    server = deskhand.server
    server.reject = lambda request: len(server.bodies) > 1 and server.bodies[1] == server.bodies[-1] and failure
    failure = QUOTING_ERRORS[kind]
    deskhand.file("long", "a line of a long file\n" * 300)
    done = deskhand.run("task", script=[picture(deskhand, 0), read("long")])
    last = server.requests[-1]
    assert done.returncode == 0 and "compacted" not in done.stderr
    assert "tools" in last and pictures_in(last) and server.results[-1].count("a line") == 300


@pytest.mark.parametrize("said", ["", "Let me write that."])
def test_when_ollama_ends_a_stream_at_a_call_it_cannot_parse_the_model_is_told(deskhand, said):
    Ollama(deskhand.server)
    chunk = {"choices": [{"index": 0, "delta": {"role": "assistant", "content": said}, "finish_reason": None}]}
    done = deskhand.run("task", script=[Raw(b"data: %s\n\n" % json.dumps(chunk).encode() if said else b"")])
    _, second = deskhand.server.requests
    assert done.stdout == "done\n" and "call could not be read" in second["messages"][-1]["content"]


@pytest.mark.parametrize("obeys_schema", [True, False])
def test_vllm_that_swallows_the_calls_of_gpt_oss_works_or_names_its_flags(deskhand, obeys_schema):
    vllm(deskhand.server, "openai/gpt-oss-20b")
    constrained = [json.dumps({"name": "write_file", "arguments": {"path": "a", "content": "x"}}), '{"answer": "ok"}']

    def respond(request):
        if obeys_schema and "response_format" in request:
            return constrained.pop(0)
        return sse({"role": "assistant", "content": ""}, {"reasoning": "We need to call write_file."})

    deskhand.server.reject = respond
    done = deskhand.run("--yes", "task")
    if obeys_schema:
        assert done.stdout == "ok\n" and (deskhand.project / "a").exists()
    else:
        assert done.returncode == 1 and "--enable-auto-tool-choice" in done.stderr


@pytest.mark.parametrize("most", [1, 2])
def test_a_limit_on_images_keeps_the_newest(deskhand, most):
    server, refusal = deskhand.server, f"At most {most} image(s) may be provided in one prompt. (parameter=image)"
    server.reject = lambda request: len(pictures_in(request)) > most and error(400, refusal)
    deskhand.do(*(picture(deskhand, shade) for shade in (0, 80, 160, 240)))
    every = list(dict.fromkeys(url for request in server.requests for url in pictures_in(request)))
    assert len(every) == 4 and pictures_in(server.requests[-1]) == every[-most:]


@pytest.mark.parametrize("has_correction", [False, True], ids=["a second task", "a correction"])
def test_deepseek_gets_reasoning_content_with_every_reply(deskhand, has_correction):
    def deepseek(request):
        if any(one["role"] == "assistant" and "reasoning_content" not in one for one in request["messages"]):
            return error(400, "The `reasoning_content` in the thinking mode must be passed back to the API.")

    def thinking(reply):
        return Raw(sse({"reasoning_content": "Hmm."}).body.partition(b"\n\n")[0] + b"\n\n" + reply.body)

    deskhand.server.reject = deepseek
    talk = Talk(deskhand)
    first = shell("ls") if has_correction else read(".")
    talk.say("one", thinking(first), thinking(sse({"content": "first"})), answers=["skip it"] * has_correction)
    assert "second answer" in talk.say("two", thinking(sse({"content": "second answer"})))
    assert deskhand.server.requests[-1]["messages"][-2]["reasoning_content"] == "Hmm."


@pytest.mark.parametrize("kind", OVERFLOWS)
def test_an_overflow_is_understood_and_compacted(deskhand, kind):
    deskhand.server.reject = lambda request: len(json.dumps(request)) > 24_000 and OVERFLOWS[kind]
    deskhand.file("long", "".join(f"this is line {number} of a long file\n" for number in range(3000)))
    deskhand.do(*(call("read_file", path="long", offset=offset) for offset in (1, 1000, 2000)))
    assert deskhand.outcomes() == [True] * 3 and "the task" in text_of(deskhand.server.requests[-1])


def test_a_models_name_is_not_taken_for_the_complaint():
    assert agent.quirk_in("400 llama3.2-vision does not support tools")[0] == "tools"
