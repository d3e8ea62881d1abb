"""What catches a small model's usual slips, without standing in a strong one's way."""

import pytest
from support.server import call, calls, edit, read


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


@pytest.mark.parametrize(
    ("head", "is_told"),
    [("class A:", True), ("class A(Base):", False), ("class A:\n    def size(self): pass", False)],
)
def test_a_method_that_a_change_calls_and_no_class_has_is_told(deskhand, head, is_told):
    deskhand.file("a.py", "Base = object\n")
    content = f"Base = object\n{head}\n    def top(self):\n        return self.size()\n"
    (result,) = deskhand.do(call("write_file", path="a.py", content=content))
    assert ("now uses self.size" in result) == is_told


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


def offered_by_schema(request):
    choices = request.get("response_format", {}).get("json_schema", {}).get("schema", {}).get("anyOf", [])
    return [choice["properties"].get("name", {"enum": ["answer"]})["enum"][0] for choice in choices]


def test_a_model_that_only_reads_again_what_it_has_must_next_act_or_answer(deskhand):
    deskhand.file("a.txt", "one\n")
    deskhand.file("b.txt", "two\n")
    script = [read("b.txt"), read("a.txt"), edit("a.txt", "one", "two"), read("a.txt"), read("a.txt")]
    deskhand.run("--yes", "Repair a.txt", script=script)
    offered = list(map(offered_by_schema, deskhand.server.requests))
    assert offered == [[], [], ["edit_file", "write_file", "shell", "answer"], [], [], []]


def test_files_come_with_a_task_that_hints_at_them_or_quotes_from_them(deskhand):
    files = {
        "requirements.txt": "click==8",
        "Dockerfile": "FROM scratch",
        "page.html": "Recieve it",
        "other.txt": "zzz",
    }
    for name, text in files.items():
        deskhand.file(name, text)
    for task in "What is in the requirements?", "Which Docker base?", 'Where is "Recieve"?':
        deskhand.run(task)
    given = [[name for name, text in files.items() if text in str(request)] for request in deskhand.server.requests]
    assert given == [["requirements.txt"], ["Dockerfile"], ["page.html"]]


def test_a_file_that_comes_with_the_task_comes_with_its_syntax_error(deskhand):
    deskhand.file("menu.json", '{"a": 1\n"b": 2}')
    deskhand.run("What is menu.json?")
    assert "does not parse: Expecting ',' delimiter: line 2" in deskhand.server.requests[0]["messages"][1]["content"]


def test_a_method_outside_its_class_is_told_of(deskhand):
    deskhand.file("stack.py", "class Stack:\n    items = []\n")
    appended = call("write_file", path="stack.py", content="def peek(self):\n    pass", append=True)
    assert "peek takes self, but is outside its class" in deskhand.do(appended)[0]


def test_a_missed_edit_suggests_a_whole_write_only_of_a_tiny_file(deskhand):
    deskhand.file("tiny", "a: 2\nb:\na: 2\n")
    deskhand.file("large", "line\n" * 500)
    tiny, large = deskhand.do(edit("tiny", "a: 2", "a: 6"), edit("large", "absent", "new"))
    assert "lines above" in tiny and "write_file" in tiny and "write_file" not in large
