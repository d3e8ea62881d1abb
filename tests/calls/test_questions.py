"""What a question shows, and what each answer does, at a real terminal."""

import re
import shlex

import pytest
from support.runner import finish
from support.server import shell, text_of, write
from support.terminal import QUESTION, answering, plain, watched

SIXTY = "".join(f"export NAME_{number}=1\n" for number in range(60))


def test_after_a_long_preview_the_questions_own_line_names_the_file(deskhand, tmp_path):
    deskhand.env["HOME"] = str(tmp_path)
    deskhand.file("src/a.py", SIXTY.upper())
    _, shown = answering(deskhand, "task", script=[write("~/.profile", SIXTY), write("src/a.py", SIXTY)])
    outside, inside = (line for line in shown.splitlines() if "Allow?" in line)
    assert ".profile" in outside and "src/a.py" in inside


@pytest.mark.parametrize("redirection", ["2>log", "2>&1 | cat >log"])
def test_the_preview_and_the_question_reach_the_terminal_when_output_is_redirected(deskhand, redirection):
    usual = deskhand.command
    deskhand.command = lambda *words: ["/bin/sh", "-c", f"{shlex.join(usual(*words))} {redirection}"]
    script = [write("a.txt", "the new line\n"), shell("touch made")]
    _, shown = answering(deskhand, "task", script=script, answers=["", "?", "n"])
    first, second, explained, _ = shown.split("Allow?")
    assert "a.txt" in first and "+the new line" in first and "touch made" in second and "refuse" in explained
    assert deskhand.outcomes() == [True, False]


def test_a_question_mark_explains_each_answer_and_asks_again(deskhand):
    child = watched(deskhand, "task", script=[shell("pytest -q")])
    child.expect(QUESTION)
    child.sendline("?")
    child.expect(QUESTION)
    explained = plain(child.before)
    assert all(re.search(rf"(?m)^{key} \w+: \w", explained) for key in ("Enter", "n", "a", "e", "q"))
    assert re.search("a always.*pytest.*any plain arguments", explained) and not deskhand.events("result")
    child.sendline("n")
    assert finish(child) == 0 and [event["text"] for event in deskhand.events("user")] == ["task"]


def test_a_correction_comes_alone_and_only_a_bare_no_forbids_other_ways(deskhand):
    script = [shell("rm -r build"), write("a", "x"), shell("make")]
    answering(deskhand, "task", script=script, answers=["use make clean", "no, call it b", "n"])
    *_, corrected, refused = map(text_of, deskhand.server.requests)
    assert "use make clean" in corrected and corrected.endswith("no, call it b") and "another way" not in corrected
    assert "another way" in refused
