"""Replay compares all that a run saw, and after any difference uses only the values that --set vouches for."""

import os
import re
import shlex

import pytest
from support.desktop import click
from support.mcp_peers import Mock, configure
from support.person import PAUSE, act, reply
from support.runner import finish, posix_only, until
from support.server import call, edit, read, shell, text_of, write
from support.terminal import answering

pytestmark = posix_only


def replay(deskhand, *flags):
    return deskhand.run("--yes", "--replay", "last", *flags)


def test_a_file_that_was_missing_and_is_now_there_is_not_overwritten(deskhand):
    deskhand.file("keep", "")
    deskhand.do(read("sub/notes.txt"), write("sub/notes.txt", "fresh\n"))
    notes = deskhand.file("sub/notes.txt", "a week of notes\n")
    assert replay(deskhand).returncode == 1 and notes.read_text() == "a week of notes\n"


@pytest.mark.parametrize(
    ("looking", "then", "now"),
    [
        (shell("grep ERROR in.txt"), "fine\n", "ERROR\n"),
        (shell("grep -q ERROR in.txt"), "ERROR\n", "fine\n"),
        (shell("exit $(cat in.txt)"), "1\n", "2\n"),
        (call("search", pattern="ERROR"), "fine\n", "ERROR\n"),
        (read("in.txt"), "alice\nbob\n", "bob\nalice\n"),
        (shell("cat in.txt"), "alice\nbob\n", "bob\nalice\n"),
        (read("in.txt"), "a:\n  b: 1\n", "a:\nb: 1\n"),
    ],
    ids=["grep", "quiet grep", "status", "search", "order in a file", "order in output", "indent"],
)
def test_a_verdict_is_not_written_again_once_what_led_to_it_differs(deskhand, looking, then, now):
    deskhand.file("in.txt", then)
    deskhand.run("--yes", "Write OK or BAD", script=[looking, write("verdict", "OK")])
    (verdict := deskhand.project / "verdict").unlink()
    deskhand.file("in.txt", now)
    done = replay(deskhand)
    assert done.returncode == 1 and "Replay stops" in done.stderr and not verdict.exists()


def test_it_is_written_again_when_all_that_failed_fails_as_it_did(deskhand):
    deskhand.file("in.txt", "fine\n")
    looking = shell("grep ERROR in.txt"), shell("exit 3"), call("search", pattern="ERROR"), read("missing")
    deskhand.do(*looking, write("verdict", "OK"))
    (verdict := deskhand.project / "verdict").unlink()
    assert replay(deskhand).returncode == 0 and verdict.exists()


def test_a_file_that_was_read_ahead_is_compared_too(deskhand):
    deskhand.file("in.txt", "5\n")
    deskhand.run("--yes", "Is in.txt over 3? Write YES or NO to answer", script=[write("answer", "YES")])
    (answer := deskhand.project / "answer").unlink()
    deskhand.file("in.txt", "1\n")
    assert replay(deskhand).returncode == 1 and not answer.exists()


def test_an_mcp_result_is_compared_in_order(deskhand):
    def serving(text):
        mock = Mock(deskhand, replies={"tools/call": {"result": {"content": [{"type": "text", "text": text}]}}})
        return configure(deskhand, mock=mock.entry)

    deskhand.do(call("mock__echo"), write("first", "alice"), flags=serving("alice\nbob"))
    (first := deskhand.project / "first").unlink()
    assert replay(deskhand, *serving("bob\nalice")).returncode == 1 and not first.exists()


def test_a_changed_list_of_files_holds_up_file_and_shell_calls_but_no_others(deskhand):
    deskhand.file("a", "")
    flags = configure(deskhand, mock=(mock := Mock(deskhand)).entry)
    deskhand.do(call("mock__echo", word="hi"), shell("echo a > ../list"), flags=flags)
    (listed := deskhand.project.parent / "list").unlink()
    deskhand.file("b", "")
    assert replay(deskhand, *flags).returncode == 1
    assert len(mock.heard("tools/call")) == 2 and not listed.exists()


def test_a_folder_that_was_empty_and_now_is_not_holds_up_a_write(deskhand):
    deskhand.do(write("notes.txt", "fresh\n"))
    notes = deskhand.file("notes.txt", "a week of notes\n")
    assert replay(deskhand).returncode == 1 and notes.read_text() == "a week of notes\n"


def test_a_command_that_failed_runs_again_through_the_gate_and_one_that_was_interrupted_does_not(deskhand):
    script = [shell("echo failed >> ../trace; false"), shell("echo interrupted >> ../trace; touch ../up; sleep 60")]
    child = deskhand.terminal("--yes", "task", script=script)
    until((deskhand.project.parent / "up").exists)
    child.sendintr()
    reply(child, PAUSE, "")
    assert finish(child) == 0
    assert deskhand.run("--replay", "last").returncode == 3 and replay(deskhand).returncode == 0
    assert (deskhand.project.parent / "trace").read_text().split() == ["failed", "interrupted", "failed"]


@pytest.fixture
def stale(deskhand):
    """A recording whose input has changed since. Gives the file that it writes."""
    deskhand.file("in.txt", "3\n4\n")
    deskhand.do(read("in.txt"), write("sum", "it's 7\n"), shell("echo 7 >> sum"))
    deskhand.file("in.txt", "3\n5\n")
    (deskhand.project / "sum").unlink()
    return deskhand.project / "sum"


def test_after_a_difference_each_value_needs_a_typed_y_even_under_yes(deskhand, stale):
    status, shown = answering(deskhand, "--yes", "--replay", "last", answers=["", "y", "n"])
    assert status == 1 and shown.count("Allow?") == 3 and "in.txt" in shown and stale.read_text() == "it's 7\n"


def test_a_stop_prints_the_set_that_lets_it_go_on(deskhand, stale):
    done = replay(deskhand)
    assert done.returncode == 1 and not stale.exists()
    assert replay(deskhand, *shlex.split(re.search("--set .*", done.stderr)[0])).returncode == 0
    assert stale.read_text() == "it's 7\n7\n"


def test_resume_hands_the_rest_to_the_model_with_what_the_replay_saw(deskhand, stale):
    run = re.search(r"--resume (\S+)", replay(deskhand).stderr)[1]
    assert deskhand.run("--yes", "--resume", run, script=[write("sum", "8")]).returncode == 0
    told = text_of(deskhand.server.requests[-1])
    assert "the task" in told and "3\n5" in told and stale.read_text() == "8"


def test_a_value_that_holds_more_than_an_old_is_not_vouched_for(deskhand, stale):
    assert replay(deskhand, "--set", "7", "8").returncode == 1 and not stale.exists()


def test_a_value_that_is_all_of_an_old_is_the_users_own(deskhand, stale):
    assert replay(deskhand, "--set", "it's 7", "8", "--set", "echo 7 >> sum", "true").returncode == 0
    assert stale.read_text() == "8\n"


def test_set_replaces_whole_words_wherever_they_are_written_run_or_sent(deskhand):
    template = deskhand.file("../out/template", "DAY\n")
    flags = configure(deskhand, mock=(mock := Mock(deskhand)).entry)
    script = [
        write("../out/2027-01-02.txt", "Ann, Anna, Ann's 7 17 7.5 x7 (7) 2027-01-02 2027-01-021 日期2027-01-02\n"),
        edit(template, "DAY", "2027-01-02"),
        shell("echo Ann > ../out/who"),
        call("mock__echo", who=["Ann"], count=7),
    ]
    deskhand.do(*script, flags=flags)
    template.write_text("DAY\n")
    settings = ["--set", "2027-01-02", "2027-03-04", "--set", "Ann", "7", "--set", "7", "9"]
    assert replay(deskhand, *flags, *settings).returncode == 0
    written = [(template.parent / name).read_text() for name in ("2027-03-04.txt", "template", "who")]
    assert written == ["7, Anna, 7's 9 17 7.5 x7 (9) 2027-03-04 2027-01-021 日期2027-03-04\n", "2027-03-04\n", "7\n"]
    assert mock.heard("tools/call")[-1]["params"]["arguments"] == {"who": ["7"], "count": 9}


def test_set_replaces_what_is_chosen_in_a_window(deskhand, desktop):
    deskhand.env |= desktop.variables
    app = desktop.form("gtk3", ["check:Monday", "check:Tuesday"], title="Rota")
    deskhand.do(act(app, click("Monday")), flags=["--yes", "--window", "Rota"])
    assert replay(deskhand, "--window", "Rota", "--set", "Monday", "Tuesday").returncode == 0
    app.expect(["check", "Monday", True], ["check", "Tuesday", True])


def test_an_old_that_occurs_nowhere_is_a_usage_error_and_nothing_runs(deskhand):
    deskhand.run("--yes", "Greet Bob", script=[write("a", "Anna")])
    (deskhand.project / "a").unlink()
    for old in ("Ann", "Bob", ""):
        done = replay(deskhand, "--set", old, "x")
        assert done.returncode == 2 and f"--set {old}" in done.stderr and os.listdir(deskhand.project) == []
