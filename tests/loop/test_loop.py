"""The loop: its guards, its summary, its context budget, AGENTS.md and conversations."""

from itertools import pairwise

import pytest
from support.runner import finish, posix_only
from support.server import Raw, call, calls, error, sse


def reads(deskhand, count, lines=40):
    deskhand.file("long", "".join(f"this is line {number} of a long file\n" for number in range(20_000)))
    return [call("read_file", path="long", offset=1 + step * lines, limit=lines) for step in range(count)]


def rewrites(server):
    """Count the requests whose tools and messages, which a server caches, do not extend the last byte for byte."""
    prompts = [body[body.index(b'"tools":[') :] for body in server.bodies]
    return sum(not later.startswith(earlier.removesuffix(b"]}")) for earlier, later in pairwise(prompts))


def system_prompt(deskhand):
    assert (done := deskhand.run("task")).returncode == 0, done.stderr
    return deskhand.server.requests[-1]["messages"][0]["content"]


def test_only_the_answer_goes_to_standard_output_and_nothing_is_left_in_the_project(deskhand):
    done = deskhand.run("two", "--yes", "words", script=[call("shell", command="echo noise"), "The answer é中"])
    assert (done.returncode, done.stdout) == (0, "The answer é中\n")
    assert deskhand.server.requests[0]["messages"][1] == {"role": "user", "content": "two words"}
    assert list(deskhand.project.iterdir()) == []


@pytest.mark.parametrize("arguments", [[], ["--max-steps", "0", "task"], ["--nonsense"], ["--resume", "last"]])
def test_wrong_usage_ends_with_status_2(deskhand, arguments):
    done = deskhand.run(*arguments)
    assert (done.returncode, deskhand.server.requests) == (2, [])
    assert "Traceback" not in done.stderr


def test_a_wrong_tool_or_argument_goes_back_as_something_to_act_on(deskhand):
    deskhand.file("a", "1\n2\n")
    unknown, missing, extra, mistyped, lenient = deskhand.do(
        call("bash", command="ls"),
        call("write_file", path="a"),
        call("read_file", path="a", lines=3),
        call("read_file", path="a", offset="soon"),
        call("read_file", path="a", offset="2", limit=None),
    )
    assert "bash" in unknown and "shell" in unknown
    assert "content" in missing and "lines" in extra and "offset" in mistyped and lenient == "2"


def test_a_reply_that_is_only_a_call_of_no_tool_is_no_answer(deskhand):
    written = '{"name": "sort", "arguments": {"input": "a"}}'
    done = deskhand.run("task", script=[written, f"Send {written} to it."])
    assert "There is no tool 'sort'" in deskhand.server.results[0] and done.stdout == f"Send {written} to it.\n"


def test_calls_after_one_that_failed_are_not_run(deskhand):
    _, held = deskhand.do(calls(("shell", {"command": "exit 1"}), ("write_file", {"path": "a", "content": ""})))
    assert "Not run" in held and not (deskhand.project / "a").exists()


@pytest.mark.parametrize("flags, steps", [([], 50), (["--max-steps", "3"], 3)])
def test_the_step_limit_stops_a_run(deskhand, flags, steps):
    done = deskhand.run(*flags, "task", script=reads(deskhand, 60, lines=1))
    assert (done.returncode, len(deskhand.server.requests)) == (1, steps) and "--max-steps" in done.stderr


REPEATS = {
    "call": lambda _: call("read_file", path="."),
    "two calls": lambda _: calls(("read_file", {"path": "."}), ("search", {"pattern": "a"})),
    "empty": sse(),
}


@pytest.mark.parametrize("reply", REPEATS.values(), ids=REPEATS)
def test_the_same_outcome_three_times_stops_a_run(deskhand, reply):
    done = deskhand.run("task", script=[reply] * 9)
    assert (done.returncode, len(deskhand.server.requests)) == (1, 3) and "Stuck" in done.stderr


def test_the_same_call_with_new_results_is_not_stuck(deskhand):
    deskhand.do(*(call("shell", command="echo x>> count && sort count") for _ in range(5)))
    assert len(deskhand.server.results) == 5


def test_a_write_after_a_read_is_a_guess_only_if_the_read_showed_something_new(deskhand):
    deskhand.file("count", "137")
    read = "read_file", {"path": "count"}
    results = deskhand.do(*(calls(read, ("write_file", {"path": "copy", "content": text})) for text in ("5", "137")))
    assert "guessed" in results[1] and results[3] == "Wrote copy."
    assert (deskhand.project / "copy").read_text() == "137"


def test_a_copy_of_what_stands_for_an_empty_reply_is_no_answer(deskhand):
    done = deskhand.run("task", script=[sse(), lambda request: request["messages"][2]["content"], "The answer"])
    assert done.stdout == "The answer\n"
    assert [message["role"] for message in deskhand.server.requests[-1]["messages"][1:4]] == [
        "user",
        "assistant",
        "user",
    ]


def test_a_stuck_run_asks_at_a_terminal(deskhand):
    child = deskhand.terminal("task", script=[call("read_file", path=".") for _ in range(3)])
    child.expect("Stuck.*Enter continue")
    child.sendline("look elsewhere")
    assert finish(child) == 0
    assert deskhand.server.requests[-1]["messages"][-1]["content"] == "look elsewhere"


def test_the_summary_comes_from_the_log_and_not_from_the_model(deskhand):
    script = [call("write_file", path="real.txt", content=""), call("edit_file", path="ghost.txt", old="a", new="b")]
    done = deskhand.run("--yes", "task", script=[*script, call("shell", command="exit 4"), "All is fixed.", "It is."])
    _, summary = done.stderr.split(f"Run {deskhand.log.stem}")
    tokens, changed, ran, failed = summary.splitlines()
    assert "500" in tokens and changed.endswith(": real.txt") and ran.endswith(": exit 4")
    assert "ghost.txt" in failed and "exit 4" in failed
    assert "Report failures" in deskhand.server.requests[0]["messages"][0]["content"]


def test_each_request_extends_the_last_byte_for_byte(deskhand):
    as_text = '{"name": "read_file", "arguments": {"path": "."}}'
    deskhand.do(*reads(deskhand, 5), call("nothing"), sse(), as_text, call("write_file", path="é", content="中"))
    assert (len(deskhand.server.bodies), rewrites(deskhand.server)) == (10, 0)


def test_a_request_built_step_by_step_equals_one_built_from_the_whole_log(deskhand):
    deskhand.do(*reads(deskhand, 3), call("nothing"), sse(), call("write_file", path="é", content="中"))
    deskhand.run("--resume", "last", "go on")
    assert (len(deskhand.server.bodies), rewrites(deskhand.server)) == (8, 0)


def test_two_runs_begin_with_the_same_bytes(deskhand):
    deskhand.do()
    deskhand.do()
    assert deskhand.server.bodies[0] == deskhand.server.bodies[1]


def test_compaction_is_rare_and_keeps_the_task_the_corrections_and_the_latest_result(deskhand):
    deskhand.env["AGENT_CONTEXT"] = "12000"
    child = deskhand.terminal("the task", script=[call("shell", command="echo"), *reads(deskhand, 45)])
    child.expect("Allow")
    child.sendline("never use the shell")
    assert finish(child) == 0
    bodies = deskhand.server.bodies
    assert 1 <= rewrites(deskhand.server) <= 5 and max(map(len, bodies)) < 12_000 * 3
    assert all(b"the task" in body and b"never use the shell" in body for body in bodies[1:])
    assert all(len(request["messages"][-1]["content"].splitlines()) == 40 for request in deskhand.server.requests[2:])


@pytest.mark.parametrize(
    "refusal",
    [error(400, "maximum context length exceeded"), Raw(b'{"error": "context length exceeded"}', 400), Raw(b"no", 413)],
    ids=["message", "bare-text", "413"],
)
def test_a_server_that_rejects_every_request_over_20_kb_still_gets_the_task_done(deskhand, refusal):
    server = deskhand.server
    server.reject = lambda _: len(server.bodies[-1]) > 20_000 and refusal
    deskhand.do(*reads(deskhand, 12, lines=400))
    assert len(deskhand.events("result")) == 12 and all(b"the task" in body for body in server.bodies)


def test_a_task_too_large_for_the_context_is_refused_and_never_cut(deskhand):
    deskhand.env["AGENT_CONTEXT"] = "4096"
    done = deskhand.run("-", input="word " * 10_000)
    assert (done.returncode, deskhand.server.requests) == (1, []) and "AGENT_CONTEXT" in done.stderr


@pytest.mark.parametrize(
    "name, encoding", [("AGENTS.md", "utf-8"), ("agents.md", "utf-8-sig"), ("AGENTS.md", "utf-16")]
)
def test_agents_md_is_in_the_system_prompt(deskhand, name, encoding):
    deskhand.file(name, "Use tabs.\r\nSay café.\r\n".encode(encoding))
    assert system_prompt(deskhand).endswith(":\nUse tabs.\nSay café.")


def test_an_agents_md_that_looks_binary_does_not_stop_the_run(deskhand):
    deskhand.file("AGENTS.md", "Use tabs.\0\n")
    assert deskhand.run("task").stdout == "done\n"


def test_a_huge_agents_md_leaves_room_for_the_task(deskhand):
    deskhand.env["AGENT_CONTEXT"] = "4096"
    deskhand.file("AGENTS.md", "First rule.\n" + "Another rule.\n" * 50_000)
    assert "First rule." in system_prompt(deskhand)


@posix_only
@pytest.mark.parametrize("target", ["../outside", ".env", "absent", "."])
def test_an_agents_md_that_links_to_no_ordinary_file_of_the_project_is_left_out(deskhand, target):
    deskhand.file("../outside", "hush")
    deskhand.file(".env", "hush")
    (deskhand.project / "AGENTS.md").symlink_to(target)
    assert "hush" not in system_prompt(deskhand)


def say(child, keys):
    child.expect("deskhand>")
    child.send(keys)


def test_a_conversation_has_line_editing_and_history_that_outlasts_it(deskhand):
    child = deskhand.terminal(script=["answer one", "answer two"])
    say(child, "irst\x01f\r")  # Ctrl-A goes to the start of the line.
    child.expect("answer one")
    say(child, "second\r")
    child.expect("answer two")
    say(child, "\x04")
    assert finish(child) == 0
    said = [message["content"] for message in deskhand.server.requests[-1]["messages"][1:]]
    assert said == ["first", "answer one", "second"] and rewrites(deskhand.server) == 0

    child = deskhand.terminal(script=["answer three"])
    say(child, "\x1b[A")
    child.expect("second")
    child.send(" again\r")
    child.expect("answer three")
    assert deskhand.server.requests[-1]["messages"][1]["content"] == "second again"
