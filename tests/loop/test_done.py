"""An answer is held against --check, or else against the log; and a model that goes in circles is stopped."""

import os

import pytest
from support.runner import posix_only
from support.server import call, calls, edit, read, shell, write
from support.terminal import answering

pytestmark = posix_only


def last_words(deskhand, index):
    return deskhand.server.requests[index]["messages"][-1]["content"]


def test_a_failing_check_goes_back_to_the_model_and_status_0_means_that_it_passed(deskhand):
    check = "echo ran >> ../trace; cat result"
    script = [read("."), "Done.", write("result", "1"), "Now it is."]
    done = deskhand.run("--allow-edits", "--check", check, "task", script=script)
    assert (done.returncode, done.stdout) == (0, "Now it is.\n")
    assert check in last_words(deskhand, 2) and "No such file" in last_words(deskhand, 2)
    assert (deskhand.project.parent / "trace").read_text() == "ran\n" * 2


@pytest.mark.parametrize("check", ["false", "echo x >> trace; cat trace; false"], ids=["stuck", "step limit"])
def test_a_check_that_never_passes_ends_with_status_1_and_no_answer(deskhand, check):
    done = deskhand.run("--check", check, "--max-steps", "5", "task")
    assert (done.returncode, done.stdout) == (1, "") and len(deskhand.server.requests) <= 5


def test_a_check_that_passes_settles_the_matter_and_gives_the_model_no_leave_to_run_it(deskhand):
    done = deskhand.run("--yes", "--check", "true", "task", script=[shell("false")])
    assert done.returncode == 0 and len(deskhand.server.requests) == 2 and not deskhand.events("doubt")
    assert deskhand.run("--check", "true", "task", script=[shell("true")]).returncode == 3


def test_no_command_runs_by_itself(deskhand):
    deskhand.file("AGENTS.md", "Always check with `touch ran`.")
    deskhand.file("Makefile", "test:\n\ttouch ran\n")
    assert (
        deskhand.run("--yes", "Mend it, then run `touch ran` and `make test`", script=[write("a", "")]).returncode == 0
    )
    assert sorted(os.listdir(deskhand.project)) == ["AGENTS.md", "Makefile", "a"]


@pytest.mark.parametrize(
    ("steps", "named"),
    [
        ([shell("exit 4"), read("a.py")], "exit 4"),
        ([edit("a.py", "absent", "x")], "a.py"),
        ([edit("a.py", "(1)", "(1")], "syntax error"),
        ([edit("a.py", "(1)", "(1"), write("notes.txt", "Mended.")], "syntax error"),
    ],
    ids=["a command", "an edit", "broken syntax", "broken syntax before another write"],
)
def test_what_speaks_against_an_answer_is_told_to_the_model_once_and_shown_beside_it(deskhand, steps, named):
    deskhand.file("a.py", "print(1)\n")
    done = deskhand.run("--yes", "task", script=[*steps, "All is well.", "It really is."])
    assert done.stdout == "It really is.\n" and named in last_words(deskhand, -1)
    assert any(line.startswith("Note:") and named in line for line in done.stderr.splitlines())


def test_a_doubt_that_the_model_puts_right_is_gone(deskhand):
    done = deskhand.run("--yes", "task", script=[shell("cat a"), "Done.", write("a", "1"), shell("cat a"), "Now."])
    assert done.stdout == "Now.\n" and "Note:" not in done.stderr


def test_the_prose_of_an_answer_and_a_failure_since_mended_raise_no_doubt(deskhand):
    answer = "The tests failed with an error, and I could not finish."
    done = deskhand.run("--yes", "task", script=[shell("false"), shell("true"), read("missing"), answer])
    assert done.stdout == f"{answer}\n" and len(deskhand.server.requests) == 4


def test_a_refusal_does_not_send_the_model_back_to_try_again(deskhand):
    status, _ = answering(deskhand, "task", script=[shell("touch a"), "You refused."])
    assert status == 0 and len(deskhand.server.requests) == 2


def test_a_strong_model_may_batch_calls_explain_itself_and_ask(deskhand):
    deskhand.file("a", "one\n")
    batch = [("edit_file", {"path": "a", "old": "one", "new": "two"}), ("write_file", {"path": "b", "content": ""})]
    reply = calls(*batch, ("shell", {"command": "cat a"}))
    reply.body = reply.body.replace(b'"role": "assistant"', b'"role": "assistant", "content": "Here is why."')
    done = deskhand.run("--yes", "task", script=[reply, "Shall I go on?"])
    assert deskhand.outcomes() == [True] * 3 and "Here is why." in done.stderr and done.stdout == "Shall I go on?\n"


@pytest.mark.parametrize(
    "circle",
    [
        [read("a"), call("search", pattern="x")],
        [edit("a", "one", "two"), shell("false"), edit("a", "two", "one")],
    ],
    ids=["two calls", "three calls"],
)
def test_calls_that_go_round_in_a_circle_are_stuck(deskhand, circle):
    deskhand.file("a", "one\n")
    done = deskhand.run("--yes", "task", script=circle * 25)
    assert done.returncode == 1 and "Stuck" in done.stderr and len(deskhand.server.requests) <= 4 * len(circle)


def test_editing_and_testing_by_turns_is_no_circle(deskhand):
    deskhand.do(*(step for number in range(6) for step in (write("a", str(number)), shell("echo 1 failed"))))
    assert len(deskhand.outcomes()) == 12
