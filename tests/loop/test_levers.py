"""What catches a small model's usual slips, without standing in a strong one's way."""

import pytest
from support.server import call, calls


def first_words(deskhand):
    return deskhand.server.requests[0]["messages"][1]["content"]


def test_a_file_that_holds_a_rare_name_of_the_task_is_read_ahead_and_the_task_comes_last(deskhand):
    deskhand.file("src/limits.py", "MAX_SIZE = 3\n")
    deskhand.file("src/other.py", "UNRELATED = 1\n")
    deskhand.file(".env", "MAX_SIZE=hush\n")
    deskhand.run("What is MAX_SIZE?")
    assert "MAX_SIZE = 3" in first_words(deskhand) and first_words(deskhand).endswith("What is MAX_SIZE?")
    assert "UNRELATED" not in first_words(deskhand) and "hush" not in first_words(deskhand)


def test_a_name_that_is_everywhere_has_nothing_read(deskhand):
    for number in range(5):
        deskhand.file(f"{number}.py", "get_size()\n")
    deskhand.run("What does get_size do?")
    assert "get_size()" not in first_words(deskhand)


def test_a_write_after_a_read_of_what_was_read_ahead_is_no_guess(deskhand):
    path = deskhand.file("a.txt", "one\n")
    batch = calls(("read_file", {"path": "a.txt", "offset": 0}), ("write_file", {"path": "a.txt", "content": "two\n"}))
    deskhand.run("--yes", "Count on in a.txt", script=[batch])
    assert path.read_text() == "two\n"


def test_writing_back_just_what_was_read_changes_nothing_and_is_doubted(deskhand):
    path = deskhand.file("a", "one\n")
    (result,) = deskhand.do(call("write_file", path="a", content="one"))
    assert result.startswith("Nothing changed") and path.read_text() == "one\n"
    assert "changed nothing" in deskhand.events("doubt")[0]["text"]


def test_a_whole_write_names_the_lines_that_it_has_dropped(deskhand):
    deskhand.file("list", "milk\neggs\ntea\n")
    (result,) = deskhand.do(call("write_file", path="list", content="tea\njam\n"))
    assert result.endswith(":\nmilk\neggs")


@pytest.mark.parametrize(("before", "is_told"), [("import os\nprint(os.sep)\n", True), ("print(os.name)\n", False)])
def test_a_name_that_a_change_has_left_undefined_is_told(deskhand, before, is_told):
    deskhand.file("a.py", before)
    (result,) = deskhand.do(call("write_file", path="a.py", content="x = 1\nprint(os.pathsep)\n"))
    assert ("now uses os" in result) == is_told


def test_all_of_a_number_are_not_those_inside_longer_ones(deskhand):
    path = deskhand.file("a", "timeout = 30\nretries = 3\n")
    (result,) = deskhand.do(call("edit_file", path="a", old="3", new="5", all=True))
    assert "retries = 3" in result and path.read_text() == "timeout = 30\nretries = 3\n"


def test_an_answer_with_nothing_changed_is_doubted_once_and_never_blocked(deskhand):
    done = deskhand.run("Fix the crash", script=["I will fix it.", '{"answer": "There is no crash."}'])
    assert (done.returncode, done.stdout) == (0, "There is no crash.\n") and "No file has changed" in done.stderr
    assert "response_format" in deskhand.server.requests[1] and len(deskhand.server.requests) == 2


@pytest.mark.parametrize("arguments", [["Why does it crash?"], ["--read-only", "How would you fix it?"]])
def test_a_question_is_answered_in_one_request(deskhand, arguments):
    deskhand.run(*arguments)
    assert len(deskhand.server.requests) == 1


def test_a_change_by_a_command_counts_as_one(deskhand):
    deskhand.run("--yes", "Create the note", script=[call("shell", command="echo hi> note")])
    assert not deskhand.events("notice")
