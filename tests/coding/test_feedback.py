"""What the file tools say teaches the next move."""

import re

from support.server import call, edit, write


def test_an_edit_shows_what_the_lines_now_are_and_no_more_of_the_file(deskhand):
    deskhand.file("a.txt", "".join(f"line {number}.\n" for number in range(100)))
    (result,) = deskhand.do(edit("a.txt", "line 50.", "fifty"))
    assert "line 49.\nfifty\nline 51." in result and "line 20." not in result


def test_an_edit_tells_of_the_syntax_that_it_has_broken(deskhand):
    files = {"a.py": "def f():\n    return (1)\n", "a.json": '{"a":\n[1]}\n', "a.toml": "[a]\nb = [1]\n"}
    script = [edit(deskhand.file(name, text), "1", "[1") for name, text in files.items()]
    results = deskhand.do(*script, write("new.py", "x = 1\ndef f(:\n"))
    assert all("syntax error" in result for result in results) and "line 2" in results[-1]


def test_a_fault_that_was_there_before_is_not_blamed_on_the_edit(deskhand):
    deskhand.file("tsconfig.json", '{\n// A comment.\n"strict": 1}\n')
    deskhand.file("old.py", "print 'one'\n")
    results = deskhand.do(edit("tsconfig.json", "1", "2"), edit("old.py", "one", "two"))
    assert not any("syntax" in result for result in results)


def test_checking_the_syntax_runs_nothing(deskhand):
    deskhand.do(write("a.py", "open('ran', 'w')\n"))
    assert [path.name for path in deskhand.project.iterdir()] == ["a.py"]


def test_half_a_rename_shows_the_uses_that_remain(deskhand):
    deskhand.file("lib.py", "def total(items):\n    return sum(items)\n")
    deskhand.file("app/main.py", "import lib\n\nprint(lib.total([1]))\nsubtotal = 0\n")
    deskhand.file("lib.js", "export function draw() {}\nexport function unused() {}\n")
    deskhand.file("page.js", "draw();\n")
    script = edit("lib.py", "total", "add"), edit("lib.js", "draw", "paint"), edit("lib.js", "unused", "spare")
    python, script_file, complete = deskhand.do(*script)
    assert "main.py:3:print(lib.total([1]))" in python and "subtotal" not in python
    assert "page.js:1:draw();" in script_file and "no longer" not in complete


def test_feedback_shows_nothing_of_a_secret_file(deskhand):
    deskhand.file("lib.py", "def connect():\n    pass\n")
    deskhand.file("secrets.py", "connect('hunter2')\n")
    deskhand.file(".env", "KEY=hunter2\nDEBUG=0\n")
    results = deskhand.do(edit("lib.py", "connect", "dial"), edit(".env", "DEBUG=0", "DEBUG=1"))
    assert "hunter2" not in str(results)


def test_an_empty_search_says_what_to_try(deskhand):
    deskhand.file("src/a.py", "def Total(items):\n")
    deskhand.file("docs/a.md", "words\n")
    searches = [{"pattern": "Total", "glob": "*.js"}, {"pattern": "Total", "path": "docs"}, {"pattern": "total"}]
    searches += [{"pattern": "Total(items)"}, {"pattern": "absent"}]
    *helped, hopeless = deskhand.do(*(call("search", **search) for search in searches))
    assert all(result.startswith("(nothing)") and "a.py:1:def Total(items):" in result for result in helped)
    assert "Try" in hopeless


def test_append_adds_whole_lines_to_the_end_in_the_files_own_style(deskhand):
    cases = {
        b"one\n": b"one\ntwo\n",
        b"one": b"one\ntwo\n",
        b"one\r\n": b"one\r\ntwo\r\n",
        b"\xef\xbb\xbfone\n": b"\xef\xbb\xbfone\ntwo\n",
        "one\r\n".encode("utf-16"): "one\r\ntwo\r\n".encode("utf-16"),
        b"": b"two\n",
    }
    paths = {stored: deskhand.file(str(number), stored) for number, stored in enumerate(cases)}
    deskhand.do(*(write(path, "two", append=True) for path in [*paths.values(), "new"]))
    assert {stored: path.read_bytes() for stored, path in paths.items()} == cases
    assert (deskhand.project / "new").read_bytes() == b"two\n"


def test_an_empty_old_leads_to_append_and_not_to_overwriting(deskhand):
    path = deskhand.file("a", "one\n")
    (result,) = deskhand.do(edit("a", "", "two\n"))
    assert "append" in result and path.read_text() == "one\n"


def test_text_at_several_places_gets_the_lines_and_no_word_of_all(deskhand):
    deskhand.file("a.py", "retries = 3\ntimeout = 30\n")
    deskhand.file("b.py", "id = 1\nwidth = 2\nvalid = 3\n")
    three, name = results = deskhand.do(edit("a.py", "3", "5"), edit("b.py", "id", "key"))
    assert "retries = 3" in three and "timeout = 30" in three and "width = 2" in name and "valid = 3" in name
    assert not re.search(r"\ball\b", str(results)) and not any(deskhand.outcomes())


def test_spaces_that_nobody_can_see_are_bridged_and_stay_on_the_lines_that_do(deskhand):
    cases = [  # The file, old, new, and the file afterwards.
        ("price:\u00a010\n", "price: 10", "price: 20", "price: 20\n"),
        ("price: 10\n", "price:\u00a010", "price: 20", "price: 20\n"),
        ("a\nb\nc  \nd\n", "a\nb\nc\nd", "a\nb\nc\nD", "a\nb\nc  \nD\n"),
        ("a\t\r\nb\r\n", "a\nb", "a\nB", "a\t\r\nB\r\n"),
        ("a\nb\nc\nd\n", "a\nb\nc  \nd", "a\nb\nc  \nD", "a\nb\nc\nD\n"),
    ]
    paths = [deskhand.file(str(number), case[0]) for number, case in enumerate(cases)]
    deskhand.do(*(edit(path, old, new) for path, (_, old, new, _) in zip(paths, cases)))
    assert [path.read_bytes().decode() for path in paths] == [case[3] for case in cases]


def test_a_look_alike_that_is_not_bridged_is_named(deskhand):
    deskhand.file("quote", "say “hello” now\n")
    deskhand.file("hidden", "total\u200b = 1\n")
    quote, hidden = deskhand.do(edit("quote", 'say "hello" now', "x"), edit("hidden", "total = 1", "x"))
    assert "201c" in quote.lower() and "200b" in hidden.lower()


def test_spaces_may_be_changed_to_a_tab(deskhand):
    makefile = deskhand.file("Makefile", "all:\n    cc a.c\n\nclean:\n    rm a.out\n")
    rules = deskhand.file("rules.mk", "all:\n    cc a.c\n")
    script = deskhand.file("run.sh", "cat <<-END\n    text\n    END\n")
    edits = [(makefile, "    cc a.c", "\tcc a.c"), (rules, "    cc a.c", "\tcc -O a.c"), (script, "    END", "\tEND")]
    deskhand.do(*(edit(*one) for one in edits))
    assert all(new in path.read_text() for path, _, new in edits)


def test_a_name_that_has_moved_is_missed_only_where_it_is_still_sought_in_its_old_file(deskhand):
    function = "def helper():\n    return 1\n"
    for name in ("lib.py", "one.py", "two.py"):
        deskhand.file(name, f"A = 1\n{function}")
    deskhand.file("right.py", "from lib import helper\nfrom one import helper as other\n")
    deskhand.file("wrong.py", "from two import helper\n")
    imported, dropped = deskhand.do(edit("one.py", function, "from lib import helper\n"), edit("two.py", function, ""))
    assert "no longer" not in imported
    assert "wrong.py:1:" in dropped and "right.py" not in dropped


def test_line_ends_at_the_end_of_a_file_can_be_taken_away(deskhand):
    one, many = deskhand.file("one", "1.0\n"), deskhand.file("many", "abc\n\n\n")
    deskhand.do(edit("one", "1.0\n", "1.0"), write("many", "abc"))
    assert (one.read_bytes(), many.read_bytes()) == (b"1.0", b"abc")


def test_words_in_a_comment_are_no_definitions(deskhand):
    deskhand.file("a.py", "# This function returns the sum\n# It returns it at once\n")
    assert "no longer" not in deskhand.do(edit("a.py", "This function returns the sum", "Add them up"))[0]
