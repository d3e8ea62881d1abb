"""Every reply recorded from real Ollama and llama-server, played back to the real program."""

import json
from pathlib import Path

import pytest
from support.server import Raw, call

WIRE = Path(__file__).parents[1] / "wire"
ANSWERS = {
    "llamacpp-text": "The capital of France is Paris.",
    "ollama-text": "The capital of France is Paris.",
    "ollama-refusal-instead-of-call": "The given question lacks the necessary parameters for the function to work.",
    "ollama-prompt-over-context-256": 'The secret word is "cat".',
}
CALLS = {  # recording: (each call's tool and whether it succeeded, the files made)
    "llamacpp-tool-call": ([("write_file", True)], {"hello.txt": "hello"}),
    "llamacpp-two-tool-calls": ([("read_file", True), ("read_file", True)], {}),
    "llamacpp-write-guessed-before-read": ([("read_file", True), ("write_file", False)], {}),
    "llamacpp-tool-call-cut-by-max-tokens": ([("write_file", False)], {}),
    "llamacpp-complete-call-finish-length": ([("shell", False)], {}),
    "ollama-tool-call": ([("click", False)], {}),
    "ollama-needless-call": ([("shell", True)], {}),
    "ollama-json-call-in-content": ([("write_file", True)], {"hello.txt": "hello world"}),
    "ollama-json-schema-call": ([("write_file", True)], {"calc.py": "def add(a, b):\n    return a + b"}),
    "ollama-two-json-calls-in-content": ([("read_file", True), ("write_file", False)], {}),
    "ollama-two-tool-calls-missing-argument": ([("read_file", True), ("write_file", False)], {}),
}
NEITHER_CALL_NOR_ANSWER = [
    "llamacpp-tool-choice-required",
    "llamacpp-unknown-model",
    "llamacpp-parrots-tool-response",
    "ollama-image-to-text-model",
    "ollama-parrots-tool-response",
    "ollama-tool-call-cut-by-max-tokens",
]
FAILURES = {  # recording: exit status
    "llamacpp-bad-arguments-in-history": 1,
    "ollama-bad-arguments-in-history": 1,
    "ollama-null-content": 1,
    "ollama-reasoning-effort": 1,
    "ollama-unknown-model": 2,
}
BMP = bytes.fromhex("424d3a00000000000000360000002800000001000000010000000100180000000000" + "00" * 20 + "0000ff00")


def recorded(name):
    (path,) = WIRE.glob(f"{name}.*")
    return Raw(path.read_bytes(), int(path.suffixes[0][1:]) if len(path.suffixes) > 1 else 200)


@pytest.fixture
def ollama(server):
    """Makes the server answer as the recorded Ollama did. A copy of a model loads with the context it was made with."""
    loaded, made = json.loads(recorded("ollama-api-ps").body), {}

    def load(request):
        context = min(8192, made.get(request["model"], {}).get("num_ctx", 4096))
        loaded["models"][0] |= {"name": request["model"], "context_length": context}
        return {"done": True}

    server.routes = {
        "/api/version": {"version": "0.24.0"},
        "/v1/models": recorded("ollama-v1-models"),
        "/api/show": recorded("ollama-api-show-trimmed"),
        "/api/create": lambda request: made.update({request["model"]: request["parameters"]}) or {"status": "success"},
        "/api/generate": load,
        "/api/ps": lambda _: loaded,
    }
    return made


def long_reads(deskhand):
    deskhand.file("long", "".join(f"this is line {number} of a long file\n" for number in range(5000)))
    return [call("read_file", path="long", offset=offset) for offset in range(1, 4000, 500)]


def test_every_recording_is_played():
    source = Path(__file__).read_text()
    assert [path.name for path in WIRE.iterdir() if f'"{path.name.split(".")[0]}"' not in source] == []


@pytest.mark.parametrize("name", ANSWERS)
def test_text_is_the_answer(deskhand, name):
    done = deskhand.run("task", script=[recorded(name)])
    assert (done.returncode, done.stdout) == (0, ANSWERS[name] + "\n")
    assert deskhand.events("end")[0]["summary"]["tokens"]["prompt"] > 0


@pytest.mark.parametrize("name", CALLS)
def test_calls_are_run_or_answered_and_the_history_stays_valid(deskhand, name):
    given = [deskhand.file(file, "1\n") for file in ("a.txt", "b.txt", "nums.txt")]
    deskhand.do(recorded(name))
    outcomes = [(event["tool"], event["ok"]) for event in deskhand.events("result")]
    made = {path.name: path.read_text() for path in deskhand.project.iterdir() if path not in given}
    assert (outcomes, made) == CALLS[name]


@pytest.mark.parametrize("name", NEITHER_CALL_NOR_ANSWER)
def test_a_reply_that_is_neither_call_nor_answer_is_asked_for_again(deskhand, name):
    done = deskhand.run("task", script=[recorded(name), "the answer"])
    assert (done.returncode, done.stdout) == (0, "the answer\n")
    assert deskhand.server.requests[-1]["messages"][-1]["role"] == "user"


@pytest.mark.parametrize("name", FAILURES)
def test_an_error_with_no_cure_ends_the_run_in_the_servers_words(deskhand, name):
    deskhand.server.reject = lambda _: recorded(name)
    done = deskhand.run("task")
    assert done.returncode == FAILURES[name]
    assert json.loads(recorded(name).body)["error"]["message"][:20] in done.stderr


def test_a_model_without_tool_support_gets_the_tools_in_the_prompt(deskhand):
    deskhand.server.reject = lambda request: "tools" in request and recorded("ollama-no-tool-support")
    deskhand.do(recorded("ollama-json-call-in-content"))
    system, *_, result = messages = deskhand.server.requests[-1]["messages"]
    assert "edit_file" in system["content"] and "Wrote hello.txt" in result["content"]
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "user"]


def test_an_image_follows_the_results_and_is_dropped_if_the_server_rejects_it(deskhand):
    server = deskhand.server
    server.reject = lambda request: "image_url" in str(request) and recorded("llamacpp-image-to-text-model")
    deskhand.file("dot.bmp", BMP)
    deskhand.do(call("read_file", path="dot.bmp"))
    *_, result, _, picture = server.requests[1]["messages"]
    assert (result["role"], picture["role"]) == ("tool", "user")
    assert picture["content"][-1]["image_url"]["url"].startswith("data:image/")
    assert b"image_url" not in server.bodies[-1]


def test_no_request_holds_more_than_six_pictures_and_the_latest_is_always_there(deskhand):
    names = [deskhand.file(f"{number}.bmp", BMP).name for number in range(8)]
    deskhand.do(*(call("read_file", path=name) for name in names))
    assert [body.count(b"data:image/") for body in deskhand.server.bodies] == [0, 1, 2, 3, 4, 5, 6, 1, 2]


def test_an_error_that_only_sounds_like_a_refusal_of_images_costs_the_model_none(deskhand):
    deskhand.file("dot.bmp", BMP)
    deskhand.do(Raw(b'data: {"error": "still provisioning"}\n\n'), call("read_file", path="dot.bmp"))
    assert b"image_url" in deskhand.server.bodies[-1]


def test_a_prompt_over_the_context_is_compacted_and_sent_again(deskhand):
    deskhand.server.reject = lambda request: len(str(request)) > 16_000 and recorded("llamacpp-prompt-over-context")
    deskhand.do(*long_reads(deskhand))
    assert len(deskhand.events("result")) == 8
    assert all(b"the task" in body for body in deskhand.server.bodies)


def test_llama_server_is_named_and_its_context_is_kept_to(deskhand):
    deskhand.server.routes["/v1/models"] = recorded("llamacpp-v1-models")
    done = deskhand.run("the task", script=long_reads(deskhand))
    assert done.returncode == 0
    assert "llama-server" in (first := done.stderr.splitlines()[0]) and "smol" in first
    assert max(map(len, deskhand.server.bodies)) < 4096 * 3


def test_ollama_gets_a_copy_with_a_real_context_and_no_chat_request_is_spent_on_probing(deskhand, ollama):
    done = deskhand.run("the task", script=long_reads(deskhand))
    assert "Ollama" in (first := done.stderr.splitlines()[0]) and "smol:latest" in first
    (copy,) = {request["model"] for request in deskhand.server.requests}
    assert ollama[copy]["num_ctx"] >= 8192 and len(deskhand.server.requests) == 9
    assert all(b"the task" in body and len(body) < 8192 * 3 for body in deskhand.server.bodies)
    assert deskhand.server.requests[0]["temperature"] < 1


def test_an_ollama_that_makes_no_copy_is_never_sent_more_than_its_4096_tokens(deskhand, ollama):
    del deskhand.server.routes["/api/create"]
    deskhand.do(*long_reads(deskhand))
    assert all(b"the task" in body and len(body) < 4096 * 3 for body in deskhand.server.bodies)


def test_ollama_is_sent_no_image_for_a_text_model_since_it_would_lose_it_silently(deskhand, ollama):
    deskhand.file("dot.bmp", BMP)
    deskhand.do(call("read_file", path="dot.bmp"))
    assert deskhand.events("result")[0]["ok"] and b"image_url" not in deskhand.server.bodies[-1]
