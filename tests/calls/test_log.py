"""The log, and what reads it: --json, --resume and --undo."""

import json
import os
import re
from pathlib import Path

import psutil
import pytest
from support.person import reply
from support.runner import ROOT, finish, posix_only, until
from support.server import call, calls


def write(path, content):
    return call("write_file", path=path, content=content)


def test_the_log_is_versioned_grows_as_things_happen_and_holds_raw_replies(deskhand):
    raw = '<think>why not</think>{"name": "read_file", "arguments": {"path": "."}}'
    so_far = []
    deskhand.do(raw, lambda _: so_far.extend(deskhand.events()) or "done")
    assert [event["event"] for event in so_far] == ["start", "user", "reply", "approval", "result"]
    assert so_far[0]["format"] == 1 and so_far[2]["raw"]["content"] == raw


@posix_only
def test_logs_and_undo_copies_are_private(deskhand):
    deskhand.file("a", "old")
    deskhand.do(write("a", "new"))
    private = [deskhand.log, *(deskhand.home / name for name in ("runs", "undo", "output"))]
    assert [path for path in private if path.stat().st_mode & 0o077] == []


@pytest.mark.parametrize("flags, status", [(["--yes"], 0), ([], 3), (["--yes", "--max-steps", "1"], 1)])
def test_json_prints_the_events_and_ends_with_the_summary_and_the_reason(deskhand, flags, status):
    done = deskhand.run("--json", *flags, "task", script=[write("a", "é")])
    *_, end = events = list(map(json.loads, done.stdout.splitlines()))
    assert events == deskhand.events()
    assert (end["event"], end["status"], done.returncode) == ("end", status, status) and end["reason"]
    assert end["summary"]["changed"] == (["a"] if flags else [])


@posix_only
def test_a_call_left_open_by_a_kill_is_answered_interrupted_and_not_run_again(deskhand):
    pid = deskhand.file("pid", "")
    batch = calls(("shell", {"command": "echo $$ >> pid; exec sleep 30"}), ("shell", {"command": "touch later"}))
    process = deskhand.start("--yes", "the task", script=[batch])
    sleeper = psutil.Process(int(until(pid.read_text, 60)))
    process.kill()
    sleeper.kill()
    done = deskhand.run("--yes", "--resume", "last")
    assert (done.returncode, done.stdout) == (0, "done\n")
    assert ["Interrupted" in result for result in deskhand.server.results] == [True, True]
    assert pid.read_text().split() == [str(sleeper.pid)] and not (deskhand.project / "later").exists()


def test_a_log_torn_within_any_line_can_be_resumed(deskhand):
    deskhand.do(write("a", "new"))
    path, lines = deskhand.log, deskhand.log.read_bytes().splitlines(keepends=True)
    for whole in range(2, len(lines) - 1):
        path.write_bytes(b"".join(lines[:whole]) + lines[whole][:-9])
        done = deskhand.run("--resume", path)
        assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr
        assert deskhand.server.requests[-1]["messages"][1]["content"] == "the task"
        assert deskhand.events()[-1]["event"] == "end"


def test_a_finished_run_takes_a_new_instruction_in_its_own_folder(deskhand, tmp_path):
    deskhand.do(write("a", "1"), "first answer")
    project, deskhand.project = deskhand.project, tmp_path
    assert deskhand.run("--resume", "last", "more").returncode == 2
    assert deskhand.run("--yes", "--resume", deskhand.log.stem, "more", script=[write("b", "2")]).returncode == 0
    assert deskhand.server.bodies[2].startswith(deskhand.server.bodies[1].removesuffix(b"]}"))
    assert [message["content"] for message in deskhand.server.requests[2]["messages"][-2:]] == ["first answer", "more"]
    assert sorted(os.listdir(project)) == ["a", "b"]


def test_a_log_that_is_damaged_newer_or_no_log_is_refused_and_left_as_it_is(deskhand):
    deskhand.do()
    first, *rest = deskhand.log.read_text().splitlines(keepends=True)
    newer = json.dumps(json.loads(first) | {"format": 99}) + "\n"
    for lines, words in [([first, "{\n", *rest], "line 2"), ([newer, *rest], "format"), ([], "not a log")]:
        path = deskhand.file("run.jsonl", text := "".join(lines))
        done = deskhand.run("--resume", path, "more")
        assert done.returncode != 0 and words in done.stderr and path.read_text() == text


def test_undo_needs_no_model_and_restores_every_byte(deskhand):
    edited = deskhand.file("edited", before := b"\xef\xbb\xbfa\r\nb\xe9\n")
    edited.chmod(0o755)
    mode = edited.stat().st_mode
    deskhand.do(call("edit_file", path="edited", old="a", new="A"), write("edited", "x"), write("created", "y"))
    seen = len(deskhand.server.seen)
    for _ in range(2):
        assert deskhand.run("--undo", "last").returncode == 0
        assert (edited.read_bytes(), edited.stat().st_mode, os.listdir(deskhand.project)) == (before, mode, ["edited"])
    assert len(deskhand.server.seen) == seen


def test_undo_spares_what_the_user_has_changed_since(deskhand):
    theirs, ours = deskhand.file("theirs", "old"), deskhand.file("ours", "old")
    deskhand.do(*(write(name, "new") for name in ("theirs", "ours", "created")))
    theirs.write_text("mine")
    created = deskhand.file("created", "mine")
    done = deskhand.run("--undo", "last")
    assert [path.read_text() for path in (theirs, created, ours)] == ["mine", "mine", "old"]
    assert done.returncode == 1 and re.search("not restored.*theirs", done.stderr)


def test_undo_spares_what_the_user_changed_between_two_edits(deskhand):
    path = deskhand.file("a", "old")
    deskhand.do(write("a", "first"), lambda _: path.write_text("mine") and call("read_file", path="a"), write("a", "2"))
    assert path.read_text() == "2"
    assert "partly restored: a" in deskhand.run("--undo", "last").stderr
    assert path.read_text() == "mine" and deskhand.events("undo")[0]["files"] == ["a"]


def test_undo_with_the_saved_copy_missing_refuses_that_file_alone(deskhand):
    lost, kept = deskhand.file("lost", "one"), deskhand.file("kept", "two")
    deskhand.do(write("lost", "new"), write("kept", "new"))
    next(copy for copy in (deskhand.home / "undo").iterdir() if copy.read_text() == "one").unlink()
    done = deskhand.run("--undo", "last")
    assert (done.returncode, lost.read_text(), kept.read_text()) == (1, "new", "two")


def test_last_is_not_hidden_by_a_command_that_had_no_task(deskhand):
    path = deskhand.file("a", "old")
    deskhand.do(write("a", "new"))
    assert deskhand.run().returncode == 2
    deskhand.run("--undo", "last")
    assert path.read_text() == "old"


def test_a_log_of_the_first_release_is_replayed_reviewed_resumed_and_undone(deskhand):
    recorded = (ROOT / "tests/logs/format-1.jsonl").read_text()
    log = deskhand.file("../old.jsonl", recorded.replace("FOLDER", deskhand.project.as_posix()))
    assert deskhand.run("--replay", log, "--yes").returncode == 0
    assert (deskhand.project / "note.txt").read_text() == "hello\n"
    assert "Written." in Path(deskhand.run("--review", log).stdout.strip()).read_text("utf-8")
    assert deskhand.run("--resume", log, "go on").stdout == "done\n"
    assert "note.txt:1:hello" in [message["content"] for message in deskhand.server.requests[0]["messages"]]
    reply(child := deskhand.terminal("--undo", log), "type y", "y")
    assert finish(child) == 0 and not (deskhand.project / "note.txt").exists()
