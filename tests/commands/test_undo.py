"""--undo takes back the right run, trusts only our own logs, is logged, and loses nothing."""

import hashlib
import json
import os
import shutil
import threading

import pytest
from support.person import reply
from support.runner import finish, posix_only, until
from support.server import after, read, shell, text_of, write


def sha(text):
    return hashlib.sha256(text.encode()).hexdigest()


def foreign_log(deskhand, name, victim, before=""):
    """A log that came with a clone, and says that its run made or changed a file."""
    start = {"event": "start", "format": 1, "id": "a", "mode": "task", "folder": str(deskhand.project), "version": "1"}
    change = {"event": "change", "file": str(victim), "before": before, "after": sha(victim.read_text())}
    return deskhand.file(name, "".join(json.dumps(event) + "\n" for event in (start, change)))


def note(deskhand, run):
    child = deskhand.terminal("--review", run)
    reply(child, "went wrong", "1")
    if child.expect(["Why", child.delimiter]) == 0:
        child.sendline("a note")
    return finish(child)


def test_last_is_never_a_path(deskhand):
    victim = deskhand.file("../victim", "precious")
    foreign_log(deskhand, "last", victim)
    assert deskhand.run("--undo", "last").returncode == 2
    deskhand.do(write("made", "x"))
    assert deskhand.run("--undo", "last").returncode == 0
    assert victim.read_text() == "precious" and os.listdir(deskhand.project) == ["last"]


def test_a_log_from_elsewhere_is_undone_only_after_a_typed_y(deskhand):
    victim = deskhand.file("../victim", "precious")
    log = foreign_log(deskhand, "run.jsonl", victim)
    assert deskhand.run("--yes", "--undo", log).returncode == 3
    assert str(victim) in reply(child := deskhand.terminal("--undo", log), "type y", "")
    assert finish(child) != 0 and victim.read_text() == "precious"


def test_a_saved_copy_is_found_only_by_its_digest(deskhand):
    victim, planted = deskhand.file("../victim", "precious"), deskhand.file("planted", "theirs")
    deskhand.file(deskhand.home / "undo" / sha("honest"), "damaged")
    for before in (str(planted), "../../project/planted", sha("honest")):
        reply(child := deskhand.terminal("--undo", foreign_log(deskhand, "run.jsonl", victim, before)), "type y", "y")
        assert finish(child) == 1 and victim.read_text() == "precious"


def test_last_is_the_run_that_last_worked_here_whatever_was_noted_or_run_elsewhere(deskhand, tmp_path):
    deskhand.do(write("older", "x"))
    older, here = deskhand.log, deskhand.project
    deskhand.do(write("newer", "x"))
    assert note(deskhand, older.stem) == 0
    deskhand.project = deskhand.file("../other/a", "").parent
    deskhand.do(write("elsewhere", "x"))
    deskhand.project = here
    assert deskhand.run("--undo", "last").returncode == 0
    assert os.listdir(here) == ["older"] and (tmp_path / "other/elsewhere").exists()


def test_after_a_replay_last_is_that_replay(deskhand):
    path = deskhand.file("a", "first\n")
    deskhand.do(write("a", "second\n", append=True))
    assert deskhand.run("--yes", "--replay", "last").returncode == 0
    assert deskhand.run("--undo", "last").returncode == 0
    assert path.read_text() == "first\nsecond\n"


@posix_only
def test_a_live_run_has_one_writer(deskhand):
    release = threading.Event()
    script = [write("a", "1"), after(lambda: release.wait(120), write("b", "2"))]
    process = deskhand.start("--yes", "task", script=script)
    until(lambda: len(deskhand.server.requests) == 2, 60)
    others = [deskhand.run("--resume", "last", "more"), deskhand.run("--undo", deskhand.log.stem)]
    noted = note(deskhand, "last")
    release.set()
    assert process.wait(60) == 0 and noted != 0
    assert all(done.returncode != 0 and "still going on" in done.stderr for done in others)
    assert deskhand.outcomes() == [True, True] and sorted(os.listdir(deskhand.project)) == ["a", "b"]
    assert [event["text"] for event in deskhand.events("user")] == ["task"] and not deskhand.events("note")


def test_an_undo_is_logged_and_a_resumed_model_is_told_of_it(deskhand):
    path = deskhand.file("changed.txt", "old\n")
    deskhand.do(read("changed.txt"), write("changed.txt", "new\n"), write("made.txt", "x"), "Both are done.")
    deskhand.run("--undo", "last")
    assert deskhand.events()[-1]["event"] == "undo"
    deskhand.run("--yes", "--resume", "last", "go on")
    told = text_of(deskhand.server.requests[-1]).partition("Both are done.")[2]
    assert all(word in told for word in ("undone", "changed.txt", "made.txt")) and path.read_text() == "old\n"


def test_undo_keeps_a_copy_of_what_it_removes_and_takes_away_only_the_folders_that_the_run_made(deskhand):
    (deskhand.project / "empty").mkdir()
    deskhand.file("changed", "old")
    names = ["a/b/c.txt", "a/b/d/e.txt", "a/z.txt", "empty/new/f.txt", "shared/g.txt", "changed"]
    deskhand.do(*(write(name, f"work in {name}") for name in names))
    deskhand.file("shared/mine.txt", "mine")
    done = deskhand.run("--undo", "last")
    left = sorted(path.relative_to(deskhand.project).as_posix() for path in deskhand.project.rglob("*"))
    assert done.returncode == 0 and left == ["changed", "empty", "shared", "shared/mine.txt"]
    assert {path.read_text() for path in deskhand.home.glob("undo/*")} >= {f"work in {name}" for name in names}
    assert sha("work in a/b/c.txt") in done.stderr


@posix_only
def test_undo_names_what_a_command_changed_and_leaves_it(deskhand):
    deskhand.do(write("ours", "x"), shell("echo x > theirs"))
    done = deskhand.run("--undo", "last")
    assert os.listdir(deskhand.project) == ["theirs"]
    assert any("not restored" in line and "theirs" in line for line in done.stderr.splitlines())


@pytest.mark.parametrize("run", ["id", "last"])
def test_resuming_after_the_folder_has_moved_says_what_to_do(deskhand, tmp_path, run):
    deskhand.do(write("a", "1"))
    deskhand.project = shutil.move(old := deskhand.project, tmp_path / "moved")
    done = deskhand.run("--resume", deskhand.log.stem if run == "id" else run, "more")
    assert done.returncode == 2 and "Errno" not in done.stderr
    assert str(old) in done.stderr and "Move it back" in done.stderr if run == "id" else "--runs" in done.stderr


def test_undo_after_the_folder_has_moved_does_not_claim_to_have_removed_anything(deskhand, tmp_path):
    deskhand.do(write("made", "1"))
    deskhand.project = shutil.move(deskhand.project, tmp_path / "moved")
    done = deskhand.run("--undo", deskhand.log.stem)
    assert (done.returncode == 0) == (os.listdir(deskhand.project) == [])
