"""A whole-file write never takes away what the model has not seen, or has not repeated."""

import os
from functools import partial

import pytest
from support.runner import needs, posix_only
from support.server import after, edit, read, shell, write

FORTY = "".join(f"value_{number} = {number}\n" for number in range(40))


def saves(path, text="the user's\n"):
    return partial(path.write_text, text)


def test_a_file_that_the_user_saved_after_the_read_must_be_read_again(deskhand):
    path, between = deskhand.file("a.txt", "old\n"), []
    rewrite = write("a.txt", "the model's\n")
    again = after(lambda: between.append(path.read_text()), read("a.txt"))
    results = deskhand.do(read("a.txt"), after(saves(path), rewrite), again, rewrite)
    assert between == ["the user's\n"] and "read it again" in results[1].lower()
    assert path.read_text() == "the model's\n"


@posix_only
def test_it_is_sent_back_however_the_model_came_to_know_the_file(deskhand):
    names = ["named.txt", "written.txt", "missing.txt", "edited.txt", "target.txt", "formatted.txt"]
    named, written, missing, edited, target, formatted = paths = [deskhand.file(name, "old\n") for name in names]
    missing.unlink()
    (deskhand.project / "link.txt").symlink_to(target)
    script = [
        after(saves(named), write("named.txt", "lost")),
        *[write("written.txt", "first\n"), after(saves(written), write("./written.txt", "lost"))],
        *[read("missing.txt"), after(saves(missing), write("missing.txt", "lost"))],
        *[read("edited.txt"), after(saves(edited, "the user's\nold\n"), edit("edited.txt", "old\n", ""))],
        write("edited.txt", "lost"),
        *[read("link.txt"), after(saves(target), write("target.txt", "lost"))],
        *[read("formatted.txt"), shell('echo "the user\'s" > formatted.txt'), write(formatted, "lost")],
    ]
    deskhand.run("--yes", "Mend named.txt", script=script)
    assert {path.name: path.read_text() for path in paths} == dict.fromkeys(names, "the user's\n")


def test_what_the_model_has_seen_is_known_after_a_resume(deskhand):
    saved, untouched = deskhand.file("saved", "old\n"), deskhand.file("untouched", "old\n")
    deskhand.do(read("saved"), read("untouched"))
    saved.write_text("the user's\n")
    deskhand.run("--yes", "--resume", "last", "go on", script=[write("saved", "new\n"), write("untouched", "new\n")])
    assert (saved.read_text(), untouched.read_text()) == ("the user's\n", "new\n")


def test_the_models_own_changes_and_a_save_that_changed_nothing_hold_up_no_write(deskhand):
    path = deskhand.file("a", "one\n")
    script = [read("a"), edit("a", "one", "two"), write("a", "three\n"), write("a", "four", append=True)]
    deskhand.do(*script, after(lambda: path.write_bytes(path.read_bytes()), write("a", "five\n")))
    assert all(deskhand.outcomes()) and path.read_text() == "five\n"


def test_a_comment_that_stands_for_real_lines_is_sent_back(deskhand):
    comments = [
        "# ... rest unchanged",
        "    // ... existing code ...",
        "<!-- The rest of the file remains the same -->",
        "/* other functions omitted for brevity */",
        "# ... 其余代码不变",
        "# ... (rest of the code)",
    ]
    paths = {comment: deskhand.file(f"{number}.txt", FORTY) for number, comment in enumerate(comments)}
    script = [write(path, f"value_0 = 1\n{comment}\n") for comment, path in paths.items()]
    edited = paths["an edit"] = deskhand.file("edited.txt", FORTY)
    deskhand.do(*script, edit(edited, FORTY, "value_0 = 1\n# ... rest unchanged\n"))
    assert [comment for comment, path in paths.items() if path.read_text() != FORTY] == []
    assert not any(deskhand.outcomes())


def test_a_comment_that_stands_for_nothing_is_written(deskhand):
    kept = "# ... rest unchanged\n"
    deskhand.file("had.txt", kept + FORTY)
    deskhand.file("shrunk.txt", FORTY)
    deskhand.do(write("new.txt", kept), write("had.txt", kept + "x = 1\n"), write("shrunk.txt", "# Only one.\nx = 1\n"))
    assert deskhand.outcomes() == [True] * 3


def test_an_ordinary_sentence_in_a_comment_is_not_taken_for_a_placeholder(deskhand):
    deskhand.file("a.py", FORTY)
    deskhand.do(write("a.py", "# Each value is the same as the previous one, plus 1.\nvalues = list(range(40))\n"))
    assert deskhand.outcomes() == [True]


@pytest.mark.parametrize("stored", [b"same\n", b"\xef\xbb\xbfsame\r\n"])
def test_a_write_that_changes_nothing_says_so(deskhand, stored):
    os.utime(path := deskhand.file("a", stored), (1, 1))
    (result,) = deskhand.do(write("a", "same\n"))
    assert "Nothing changed" in result and "Wrote" not in result
    assert path.stat().st_mtime == 1 and deskhand.events("end")[0]["summary"]["changed"] == []


@posix_only
@pytest.mark.parametrize("powers", ["-chown,-dac_override,-fowner", "-net_raw"], ids=["a group member", "root"])
def test_another_owners_file_keeps_its_owner_group_and_mode(deskhand, powers):
    if os.geteuid():
        pytest.skip("needs root, to give a file away")
    needs("setpriv")
    paths = [deskhand.file(name, "old\n") for name in ("edited", "written")]
    for path in paths:
        os.chown(path, 4321, 4242)
        path.chmod(0o660)
    usual, member = deskhand.command, ["setpriv", "--groups=4242", f"--bounding-set={powers}"]
    deskhand.command = lambda *arguments: member + usual(*arguments)
    deskhand.do(edit("edited", "old", "new"), write("written", "new\n"))
    found = [(path.read_text(), path.stat()) for path in paths]
    assert [(text, one.st_uid, one.st_gid, one.st_mode & 0o777) for text, one in found] == [
        ("new\n", 4321, 4242, 0o660)
    ] * 2
