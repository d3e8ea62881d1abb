"""Logs, undo copies, approvals and lessons that release 0.2.0 wrote still work.

tests/logs/0.2.0 holds them as written, but for FOLDER in place of the project's path, which was /var/opt/project.
files.jsonl has calls that failed, were held, were refused in every way, and were interrupted.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.isolation import isolated
from support.mcp_peers import MOCK, offered
from support.person import look
from support.runner import ROOT, posix_only
from support.server import text_of

pytestmark = posix_only
OLD = ROOT / "tests/logs/0.2.0"
BEFORE, AFTER = "café\r\nold\r\n".encode(), "café\r\nnew\r\n".encode()


@pytest.fixture(autouse=True)
def old_state(deskhand):
    for folder in ("undo", "approved", "lessons"):
        shutil.copytree(OLD / folder, deskhand.home / folder)


def old_log(deskhand, name):
    text = (OLD / name).read_text().replace("FOLDER", str(deskhand.project))
    return deskhand.file(deskhand.home / "runs" / f"{json.loads(text.splitlines()[0])['id']}.jsonl", text)


def test_it_is_listed_and_reviewed(deskhand):
    log = old_log(deskhand, "files.jsonl")
    listed = deskhand.run("--runs").stdout
    assert log.stem in listed and "interrupted: Mend the notes" in listed
    page = Path(deskhand.run("--review", "last").stdout.strip()).read_text("utf-8")
    assert all(words in page for words in ("Call 14", "+new", "leave the trace alone", "Mended."))


def test_it_is_undone_from_its_copies(deskhand):
    old_log(deskhand, "files.jsonl")
    notes, made = deskhand.file("notes.txt", AFTER), deskhand.file("sub/made.txt", "made\n")
    assert deskhand.run("--undo", "last").returncode == 0
    assert notes.read_bytes() == BEFORE and not made.exists()


def test_it_is_resumed_with_all_that_was_said_and_nothing_run_again(deskhand):
    log = old_log(deskhand, "files.jsonl")
    recorded = log.read_text()
    done = deskhand.run("--yes", "--resume", "last", "And now?")
    told = text_of(deskhand.server.requests[0])
    assert done.returncode == 0 and len(deskhand.server.results) == 14
    assert all(words in told for words in ("Mend the notes", "leave the trace alone", "Mended.", "And now?"))
    assert os.listdir(deskhand.project) == [] and log.read_text().startswith(recorded)
    assert deskhand.events("end")[-1]["summary"]["ran"][0] == "grep absent notes.txt"


def test_its_replay_repeats_what_failed_and_never_what_was_refused_or_interrupted(deskhand):
    old_log(deskhand, "files.jsonl")
    notes = deskhand.file("notes.txt", BEFORE)
    done = deskhand.run("--yes", "--replay", "last")
    assert done.returncode == 0, done.stderr
    assert deskhand.outcomes() == [False, True, False, True, True, True]
    assert notes.read_bytes() == AFTER and (deskhand.project / "trace").read_text() == "ran\n"


@pytest.mark.parametrize(("name", "text"), [("missing.txt", "here"), ("notes.txt", "old\r\ncafé\r\n")])
def test_its_replay_stops_when_what_it_saw_has_changed(deskhand, name, text):
    old_log(deskhand, "files.jsonl")
    deskhand.file("notes.txt", BEFORE)
    deskhand.file(name, text)
    assert deskhand.run("--yes", "--replay", "last").returncode == 1 and not (deskhand.project / "sub").exists()


def test_a_desktop_routine_is_replayed_with_a_new_value_and_its_lesson_comes_with_a_look(deskhand, desktop):
    old_log(deskhand, "desktop.jsonl")
    deskhand.env |= desktop.variables
    app = desktop.form("gtk3", ["entry:Name"], ["button:First", "button:Second"], title="Ledger")
    flags = "--yes", "--window", "Ledger"
    done = deskhand.run(*flags, "--replay", "last", "--set", "Ann", "Bob")
    assert done.returncode == 0, done.stderr
    app.expect(["click", "Second"])
    assert app.text("Name") == "Bob"
    assert "Press Second, never First" in deskhand.do(look(app), flags=flags)[0]


@isolated
def test_an_approved_mcp_server_needs_no_new_approval(deskhand):
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/var/opt"], check=True)  # An approval is for one folder.
    deskhand.project = Path("/var/opt/project")
    deskhand.file("serve.sh", f"exec '{sys.executable}' '{MOCK}'")
    shutil.copy(OLD / "mcp_servers.json", deskhand.project)
    deskhand.do(flags=())
    assert "mock__echo" in offered(deskhand.server)
