"""A guided model chooses one step at a time under a schema, and is asked for a file's text apart."""

import json

import pytest
from support.backends import Ollama, listing
from support.runner import posix_only
from support.server import error, sse, text_of
from support.terminal import answering

DONE = '{"answer": "Done."}'
LONG = "".join(f"def step_{number}(value):\n    return value + {number}\n\n\n" for number in range(200)) + "END = 1\n"


def choose(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def block(code):
    return f"Here it is:\n\n```text\n{code}\n```\n\nUse it so:\n\n```sh\nrun it\n```"


def write(deskhand, path, *replies, task="the task"):
    done = deskhand.run("--guided", "--yes", task, script=[choose("write_file", path=path), *replies, DONE, DONE])
    assert (done.returncode, done.stdout) == (0, "Done.\n"), done.stderr


def offered(request):
    choices = request["response_format"]["json_schema"]["schema"]["anyOf"]
    return {choice["properties"].get("name", {"enum": ["answer"]})["enum"][0] for choice in choices}


@pytest.mark.parametrize(
    ("parameters", "flags", "is_guided"),
    [(3e9, [], True), (4e9, [], False), (None, [], False), (3e9, ["--no-guided"], False), (70e9, ["--guided"], True)],
)
@pytest.mark.parametrize("backend", ["Ollama", "llama-server"])
def test_the_size_that_the_server_tells_decides_unless_the_person_does(deskhand, backend, parameters, flags, is_guided):
    routes = {"/v1/models": listing("llamacpp", {"id": "model", "meta": {"n_ctx": 8192, "n_params": parameters}})}
    if backend == "Ollama":
        Ollama(deskhand.server)
        shown = {"capabilities": ["tools"], "model_info": {"general.parameter_count": parameters}}
        routes = {"/api/show": shown}
    deskhand.server.routes |= routes
    deskhand.run(*flags, "the task")
    (request,) = deskhand.server.requests
    assert ("response_format" in request, "tools" not in request) == (is_guided, is_guided)


def test_the_text_is_asked_for_with_no_tools_or_calls_in_sight_and_is_logged_as_one_call(deskhand):
    path = deskhand.file("a.txt", "one\ntwo\n")
    write(deskhand, "a.txt", block("one\n2"), task="Use a digit in a.txt")
    question = deskhand.server.requests[1]
    assert path.read_text() == "one\n2\n"
    assert "response_format" not in question and "write_file" not in str(question)
    assert text_of(question).count("one\ntwo") == 1 and "Use a digit" in text_of(question)
    reply = deskhand.events("reply")[0]
    assert reply["calls"][0]["arguments"] == {"path": "a.txt", "old": "one\ntwo", "new": "one\n2"}
    assert reply["tokens"]["completion"] == 20


def test_the_choices_extend_each_other_within_the_limit_on_the_prompt(deskhand):
    write(deskhand, "new.txt", block("hello"))
    first, _, last = (request["messages"] for request in deskhand.server.requests)
    assert last[: len(first)] == first and last[len(first)]["content"] == choose("write_file", path="new.txt")
    assert len(first[0]["content"].encode()) <= 2600


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (b"\xef\xbb\xbfone\r\ntwo\r\n", b"\xef\xbb\xbfone\r\n2\r\n"),
        (b"one\r\ntwo\n\n\n", b"one\r\n2\n\n\n"),
        (b"one\ntwo", b"one\n2"),
        ("one\ntwo\n".encode("utf-16"), "one\n2\n".encode("utf-16")),
        (b"", b"one\n2\n"),
    ],
    ids=["BOM and CRLF", "mixed endings and empty lines", "no last ending", "UTF-16", "empty"],
)
def test_a_file_keeps_its_encoding_and_line_ends(deskhand, stored, expected):
    path = deskhand.file("a.txt", stored)
    write(deskhand, "a.txt", block("one\n2"))
    assert path.read_bytes() == expected


@pytest.mark.parametrize(
    ("first", "told"),
    [
        (block("import os\nSIZE = 2"), "left out area"),
        (block("SIZE = (2\n\ndef area():\n    return SIZE"), "syntax error"),
        (block("SIZE = os.cpu_count()\n\ndef area():\n    return SIZE"), "uses os"),
        (block("open('a.py', 'w').write('SIZE = 2')"), "That is a program"),
        ("Just set it to 2.", "no whole code block"),
        (sse({"content": "```\nSIZE = 2\n"}, finish="length"), "no whole code block"),
    ],
    ids=["a lost function", "syntax", "an import", "a program", "prose", "cut short"],
)
def test_a_faulty_draft_is_asked_for_again_and_never_reaches_the_disk(deskhand, first, told):
    path = deskhand.file("a.py", "SIZE = 1\n\ndef area():\n    return SIZE\n")
    write(deskhand, "a.py", first, block("SIZE = 2\n\ndef area():\n    return SIZE"))
    assert told in deskhand.server.requests[2]["messages"][-1]["content"]
    assert path.read_text().startswith("SIZE = 2\n") and len(deskhand.events("change")) == 1


def test_a_function_that_the_task_names_may_go(deskhand):
    path = deskhand.file("a.py", "SIZE = 1\ndef area(): pass\n")
    write(deskhand, "a.py", block("SIZE = 1"), task="Delete area")
    assert path.read_text() == "SIZE = 1\n"


def test_with_no_text_after_two_tries_nothing_is_written_and_the_person_is_told(deskhand):
    path = deskhand.file("a.txt", "kept\n")
    write(deskhand, "a.txt", "No.", "Still no.")
    assert path.read_text() == "kept\n" and "failed" in deskhand.events("doubt")[0]["text"]


def test_markdown_keeps_its_own_code_blocks(deskhand):
    text = "# Use\n\n```sh\nmake\n```\n\nThat is all."
    write(deskhand, "use.md", f"```markdown\n{text}\n```")
    assert (deskhand.project / "use.md").read_text() == text + "\n"


def test_a_heading_of_the_files_name_is_not_written(deskhand):
    path = deskhand.file("list.txt", "milk\n")
    write(deskhand, "list.txt", block("# list.txt\ntea"))
    assert path.read_text() == "tea\n"


def test_of_a_long_file_only_the_part_that_the_model_names_is_drafted(deskhand):
    path = deskhand.file("a.py", LONG)
    write(deskhand, "a.py", "The function `step_77`.", block("def step_77(value):\n    return -value"))
    assert path.read_text() == LONG.replace("value + 77\n", "-value\n")
    assert "step_78" not in text_of(deskhand.server.requests[2])


def test_a_heading_that_the_model_names_beats_a_line_that_mentions_it(deskhand):
    text = "## History\n\n" + "".join(f"- Release {number} mends the history.\n\n" for number in range(200))
    path = deskhand.file("notes.md", text)
    write(deskhand, "notes.md", "History", "```\n## History\n\n- New.\n```")
    assert path.read_text() == text.replace("History\n", "History\n\n- New.\n")


@pytest.mark.parametrize("name", ["get_50", "Box.get_50"])
def test_a_method_that_is_drafted_without_its_indent_stays_in_its_class(deskhand, name):
    methods = "".join(f"\n    def get_{number}(self):\n        return {number}\n" for number in range(100))
    path = deskhand.file("a.py", f"class Box:\n    size = 1\n{methods}")
    write(deskhand, "a.py", name, block("def get_50(self):\n    return None"), task="Box is wrong")
    assert path.read_text() == f"class Box:\n    size = 1\n{methods}".replace("return 50", "return None")


@pytest.mark.parametrize("text", ["x" * 5000, "line\n" * 300_000], ids=["one long line", "over a megabyte"])
def test_what_is_too_large_to_draft_is_left_as_it_is(deskhand, text):
    path = deskhand.file("big", text)
    deskhand.run("--guided", "--yes", "the task", script=[choose("write_file", path="big"), DONE, DONE, DONE])
    assert path.read_text() == text and "very large" in deskhand.events("result")[0]["text"]


@pytest.mark.parametrize("name", [".env", "../outside.txt"])
def test_a_file_that_needs_permission_is_not_shown_for_a_draft(deskhand, name):
    deskhand.file(name, "TOKEN=hush\n")
    done = deskhand.run("--guided", "--allow-edits", "the task", script=[choose("write_file", path=name)])
    assert done.returncode == 3 and "hush" not in str(deskhand.server.requests)


@pytest.mark.parametrize("name", [".", "a\0b", "~nobody-here/a"])
def test_a_name_that_is_no_file_is_an_ordinary_result(deskhand, name):
    write(deskhand, name)
    assert [result["tool"] for result in deskhand.events("result")] == ["read_file"]


def test_a_change_by_the_person_during_a_draft_is_not_lost(deskhand):
    path = deskhand.file("a.txt", "one\n")

    def meanwhile(_):
        path.write_text("mine\n")
        return block("two")

    write(deskhand, "a.txt", meanwhile)
    assert path.read_text() == "mine\n"


@posix_only
def test_a_draft_is_asked_about_as_any_edit_is(deskhand):
    path = deskhand.file("a.txt", "one\n")
    script = [choose("write_file", path="a.txt"), block("two"), DONE]
    _, screen = answering(deskhand, "--guided", "the task", script=script)
    assert "+two" in screen and "Here it is" not in screen and path.read_text() == "one\n"


@posix_only
def test_a_draft_knows_what_commands_and_the_check_have_shown(deskhand):
    script = [choose("shell", command="echo $((6 * 7))"), DONE, choose("write_file", path="n"), block("42"), DONE]
    done = deskhand.run("--guided", "--yes", "--check", "cat n", "the task", script=script)
    question = text_of(deskhand.server.requests[3])
    assert done.returncode == 0 and "42" in question and "No such file" in question


def test_a_tiny_folder_comes_whole_and_then_there_is_nothing_to_search(deskhand):
    deskhand.file("a.txt", "alpha\n")
    deskhand.file(".env", "TOKEN=hush\n")
    deskhand.run("--guided", "the task")
    deskhand.file("large.txt", "line\n" * 1000)
    deskhand.run("--guided", "the task")
    tiny, larger = deskhand.server.requests
    assert "alpha" in text_of(tiny) and "hush" not in text_of(tiny) and "alpha" not in text_of(larger)
    assert offered(larger) - offered(tiny) == {"read_file", "search"}


def test_a_tool_that_has_led_nowhere_is_left_out_for_one_step(deskhand):
    search = choose("search", pattern="x")
    deskhand.run("--guided", "the task", script=[search, search, choose("read_file", path="."), DONE])
    assert ["search" in offered(request) for request in deskhand.server.requests] == [True, True, False, True]


def test_read_only_offers_no_way_to_write(deskhand):
    deskhand.file("a.txt", "one\n")
    deskhand.run("--guided", "--read-only", "the task", script=[choose("write_file", path="a.txt"), DONE])
    first, _ = deskhand.server.requests
    assert offered(first) == {"read_file", "search", "answer"} and "write_file" not in str(first)


def test_a_server_with_no_schemas_is_guided_by_the_examples_alone(deskhand):
    deskhand.server.reject = lambda request: "response_format" in request and error(400, "no response_format")
    write(deskhand, "a.txt", block("hello"))
    assert (deskhand.project / "a.txt").read_text() == "hello\n"


def test_a_guided_run_can_be_undone_and_replayed(deskhand):
    path = deskhand.file("a.txt", "one\n")
    write(deskhand, "a.txt", block("two"))
    deskhand.run("--yes", "--undo", "last")
    undone = path.read_text()
    deskhand.run("--yes", "--replay", "last")
    assert (undone, path.read_text()) == ("one\n", "two\n")


def test_to_choose_the_same_file_at_once_again_leads_to_the_answer(deskhand):
    path = deskhand.file("a.txt", "one\n")
    write(deskhand, "a.txt", block("two"), choose("write_file", path="./a.txt"))
    assert offered(deskhand.server.requests[3]) == {"answer"} and path.read_text() == "two\n"


def test_a_draft_that_changes_nothing_leaves_writing_on_offer_and_keeps_its_remark(deskhand):
    deskhand.file("a.txt", "one\n")
    write(deskhand, "a.txt", "```\none\n```\n\nThe cause is elsewhere.")
    request = deskhand.server.requests[2]
    assert "write_file" in offered(request) and "The cause is elsewhere." in text_of(request)


@posix_only
def test_three_misses_in_a_row_end_the_run_with_status_1(deskhand):
    script = [choose("shell", command=f"exit {status}") for status in range(1, 9)]
    done = deskhand.run("--guided", "--yes", "the task", script=script)
    assert (done.returncode, len(deskhand.server.requests)) == (1, 3)


def test_a_correction_later_in_the_same_reply_is_taken(deskhand):
    write(deskhand, "a.py", "```py\nprint(os.sep)\n```\nOr rather:\n```py\nimport os\nprint(os.sep)\n```")
    assert (deskhand.project / "a.py").read_text() == "import os\nprint(os.sep)\n"


@pytest.mark.parametrize(
    ("stored", "first", "told"),
    [("one line\n", "```\n```", "left out"), ("", block("6 * (3 + 4) = 42"), "your working")],
    ids=["an emptied file", "a calculation"],
)
def test_a_draft_of_plain_text_can_be_faulty_too(deskhand, stored, first, told):
    path = deskhand.file("a.txt", stored)
    write(deskhand, "a.txt", first, block("42"))
    assert told in deskhand.server.requests[2]["messages"][-1]["content"] and path.read_text() == "42\n"


@pytest.mark.parametrize(("stored", "expected"), [("buy milk\n", "buy milk\n"), ("1\n", "echo twenty-two\n")])
def test_one_files_new_text_replaces_another_only_if_they_were_alike(deskhand, stored, expected):
    deskhand.file("a", "1\n")
    path = deskhand.file("b", stored)
    write(deskhand, "a", block("echo twenty-two"), choose("write_file", path="b"), block("echo twenty-two"))
    assert path.read_text() == expected


def test_a_file_that_needs_no_change_is_no_failure_once_work_is_done(deskhand):
    deskhand.file("b.txt", "fine\n")
    again = choose("write_file", path="b.txt")
    write(deskhand, "a.txt", block("new"), again, block("fine"), again)
    assert offered(deskhand.server.requests[-1]) == {"answer"} and not deskhand.events("notice")


def test_a_model_that_cannot_change_a_file_is_stuck_and_is_not_made_to_answer(deskhand):
    deskhand.file("a.txt", "one\n")
    done = deskhand.run("--guided", "--yes", "the task", script=[choose("write_file", path="a.txt"), block("one")] * 4)
    assert (done.returncode, done.stdout, len(deskhand.server.requests)) == (1, "", 6)


@pytest.mark.parametrize(("lines", "is_cut"), [(500, True), (50, False)])
def test_a_draft_that_repeats_itself_without_end_is_cut_short(deskhand, lines, is_cut):
    pieces = ["```\n", *["again", " and", "\n"] * lines, "```"]
    first = sse(*({"content": piece} for piece in pieces), finish="stop")
    write(deskhand, "a.txt", first, *[block("once")] * is_cut)
    assert (deskhand.project / "a.txt").read_text() == ("once\n" if is_cut else "again and\n" * lines)


@pytest.mark.parametrize(("task", "is_reminded"), [("Write a.txt", True), ("Write a.txt and b.txt", False)])
def test_after_a_write_it_is_reminded_to_answer_unless_the_task_names_more_files(deskhand, task, is_reminded):
    write(deskhand, "a.txt", block("hello"), task=task)
    assert deskhand.server.requests[2]["messages"][-1]["content"].endswith("If not, answer.") == is_reminded
