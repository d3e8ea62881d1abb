"""A conversation at a real terminal: staying in it, its commands, and taking turns back."""

import os
import threading

from support.runner import posix_only, until
from support.server import after, error, read, shell, text_of, write
from support.terminal import QUESTION, Talk

pytestmark = posix_only


def told(deskhand):
    return text_of(deskhand.server.requests[-1])


def test_ctrl_c_clears_a_half_typed_line(deskhand):
    talk = Talk(deskhand)
    talk.child.send("delete everything")
    talk.child.expect("everything")
    talk.child.sendintr()
    talk.say("say hello")
    assert told(deskhand) == "say hello"


def test_an_interrupt_comes_back_to_the_prompt_wherever_it_lands(deskhand):
    talk, release = Talk(deskhand, "--allow", "sh"), threading.Event()
    talk.send("think", after(lambda: release.wait(60), "too late"))
    until(lambda: deskhand.server.requests)
    talk.child.sendintr()
    assert "Interrupted" in talk.wait()
    release.set()

    deskhand.file("slow.sh", "touch started; sleep 60")
    talk.send("run", shell("sh slow.sh"))
    until((deskhand.project / "started").exists)
    talk.child.sendintr()
    assert "Interrupted" in talk.wait()

    talk.send("ask", write("unwanted", ""))
    talk.child.expect(QUESTION)
    talk.child.sendintr()
    assert "Interrupted" in talk.wait()

    assert "still here" in talk.say("are you there?", "still here")
    assert "too late" not in told(deskhand) and not (deskhand.project / "unwanted").exists()
    talk.leave()


def test_so_do_a_server_error_and_the_step_limit(deskhand):
    talk = Talk(deskhand, "--max-steps", "2")
    assert "no credit" in talk.say("one", error(402, "no credit"))
    assert "bad key" in talk.say("two", error(401, "bad key"))
    assert "--max-steps" in talk.say("three", read("."), read("missing"))
    assert "still here" in talk.say("four", "still here")


def test_after_a_task_that_is_too_long_a_shorter_one_works(deskhand):
    deskhand.env["AGENT_CONTEXT"] = "4096"
    talk = Talk(deskhand)
    assert "does not fit" in talk.say(f"\x1b[200~{'1' * 4000}\x1b[201~")
    assert "still here" in talk.say("a shorter one", "still here")


def test_a_servers_error_is_shown_in_its_own_words(deskhand):
    shown = Talk(deskhand).say("one", error(402, "no credit"))
    assert "no credit" in shown and "{'" not in shown


def test_help_names_the_commands_and_an_unknown_one_never_goes_to_the_model(deskhand):
    talk = Talk(deskhand)
    shown = talk.say("/help")
    assert all(command in shown for command in ("/diff", "/undo", "/new"))
    assert all("/help" in talk.say(line) for line in ("/exit", "/model big", "/Undo", "/undo 2", "/"))
    assert "no turn" in talk.say("/undo") and deskhand.server.requests == []
    talk.say("/etc/hosts is what?")
    assert told(deskhand) == "/etc/hosts is what?"


def test_diff_shows_all_that_the_run_has_changed(deskhand):
    deskhand.file("a", "old\n")
    talk = Talk(deskhand, "--yes")
    assert "Nothing" in talk.say("/diff")
    talk.say("one", write("a", "draft\n"))
    talk.say("two", write("a", "new\n"), write("b", "made\n"), shell("touch by_command"))
    shown = talk.say("/diff")
    assert "-old\n+new" in shown and "+made" in shown and "by_command" in shown and "draft" not in shown


def test_new_begins_a_run_that_knows_nothing_of_the_last_and_asks_anew(deskhand):
    talk = Talk(deskhand)
    talk.say("the old task", write("a", "1"), answers="a")
    first = deskhand.log
    assert first.stem in talk.say("/new")
    talk.say("the new task", write("b", "2"), answers="n")
    assert "the old task" not in told(deskhand) and deskhand.log != first
    assert "no turn" not in talk.say("/undo") and "no turn" in talk.say("/undo")
    assert os.listdir(deskhand.project) == ["a"]


def test_undo_takes_back_files_and_conversation_a_turn_at_a_time(deskhand):
    path = deskhand.file("a", "0\n")
    talk = Talk(deskhand, "--allow-edits")
    talk.say("task one", write("a", "1\n"), "answer one")
    talk.say("task two", write("a", "2\n"), "answer two")
    talk.say("task three", write("a", "3\n"), shell("ls"), write("new/b", ""), "answer three", answers=["a correction"])
    talk.say("/undo")
    assert path.read_text() == "2\n" and os.listdir(deskhand.project) == ["a"]
    talk.say("/undo")
    assert path.read_text() == "1\n"
    talk.say("task four", write("a", "4\n"))
    assert path.read_text() == "4\n" and "answer one" in told(deskhand)
    assert not any(words in told(deskhand) for words in ("two", "three", "a correction"))
    talk.say("/undo")
    talk.say("/undo")
    assert path.read_text() == "0\n" and "Nothing" in talk.say("/diff")
    assert "changed (" not in talk.leave()


def test_a_turn_that_was_taken_back_stays_so_for_resume_replay_and_undo(deskhand):
    path = deskhand.file("a", "0\n")
    talk = Talk(deskhand, "--yes")
    talk.say("kept task", write("a", "1\n"))
    talk.say("regretted task", write("a", "2\n"), write("b", ""))
    talk.say("/undo")
    talk.leave()
    deskhand.run("--resume", "last", "go on")
    assert "kept task" in told(deskhand) and "regretted" not in told(deskhand)
    assert deskhand.run("--undo", "last").returncode == 0 and path.read_text() == "0\n"
    assert deskhand.run("--yes", "--replay", "last").returncode == 0
    assert path.read_text() == "1\n" and os.listdir(deskhand.project) == ["a"]


def test_undo_spares_and_names_what_the_user_or_a_command_changed(deskhand):
    talk = Talk(deskhand, "--yes")
    talk.say("task", write("saved", "the model's"), shell("touch by_command"))
    saved = deskhand.file("saved", "the user's")
    refusals = "\n".join(line for line in talk.say("/undo").splitlines() if "not restored" in line)
    assert "saved" in refusals and "by_command" in refusals and saved.read_text() == "the user's"
