"""The summary comes from the disk, and leaves out what is empty."""

import os
import re
from functools import partial

from support.desktop import click
from support.mcp_peers import Mock, configure
from support.person import act
from support.runner import posix_only
from support.server import after, call, error, read, shell, write


def summary(done):
    """The lines after "Run ...", by their labels."""
    return dict(re.findall(r"(?m)^  (.+?) \(\d+\): (.*)", done.stderr.rpartition("\nRun ")[2]))


@posix_only
def test_files_that_a_command_changed_are_listed_as_beyond_undo(deskhand):
    for name in ("a", "b", "src/c", "untouched"):
        deskhand.file(name, "old\n")
    script = [shell("sed -i.bak s/old/new/ a b src/c && rm *.bak src/*.bak"), write("ours", "x")]
    lines = summary(deskhand.run("--yes", "task", script=script))
    assert lines["changed"] == "a; b; ours; src/c" and lines["--undo cannot restore"] == "a; b; src/c"


@posix_only
def test_so_are_files_made_removed_moved_or_changed_behind_an_old_date_however_the_run_ends(deskhand):
    for name in ("removed", "from", "dated", "both", "same"):
        deskhand.file(name, "old\n")
    deskhand.file(".gitignore", "build/\n")
    command = "touch made; rm removed; mv from to; echo new > dated; touch -r same dated; echo more >> both"
    script = [write("both", "new\n"), shell(f"{command}; mkdir build; touch build/out"), error(400, "no")]
    done = deskhand.run("--yes", "task", script=script)
    lines = summary(done)
    assert done.returncode == 1
    assert lines["changed"] == lines["--undo cannot restore"] == "both; dated; from; made; removed; to"


@posix_only
def test_a_file_that_ends_as_it_began_is_not_listed(deskhand):
    deskhand.file("a", "old\n")
    script = [write("a", "new\n"), write("a", "old\n"), shell("touch scratch; cat a; rm scratch")]
    assert list(summary(deskhand.run("--yes", "task", script=script))) == ["ran"]


def test_mcp_calls_and_the_files_that_changed_meanwhile_are_listed(deskhand):
    flags = configure(deskhand, mock=Mock(deskhand).entry)
    script = [call("mock__echo"), after(partial(deskhand.file, "saved", "x"), "done")]
    lines = summary(deskhand.run(*flags, "task", script=script))
    assert lines["MCP calls"] == "mock__echo" and lines["changed"] == "saved"


def test_desktop_steps_are_listed(deskhand, desktop):
    deskhand.env |= desktop.variables
    app = desktop.form("gtk3", ["button:Refresh"])
    done = deskhand.run("--yes", "--window", app.title, "task", script=[act(app, click("Refresh"))])
    assert "Refresh" in summary(done)["desktop steps"]


def test_it_leaves_out_what_is_empty_and_shows_no_python_values(deskhand):
    done = deskhand.run("task", script=[read("."), read("missing"), call("search", wrong={"a": [1]})])
    assert list(summary(done)) == ["failed or refused"]
    assert not re.search(r"[{}\[\]]|\(0\)|None", done.stderr.rpartition("\nRun ")[2])


@posix_only
def test_one_change_among_many_files_is_found(deskhand):
    first = deskhand.file("first", "")
    for folder in range(100):
        (deskhand.project / str(folder)).mkdir()
        for number in range(100):
            os.link(first, f"{deskhand.project}/{folder}/{number}")
    assert summary(deskhand.run("--yes", "task", script=[shell("touch 99/new")]))["changed"] == "99/new"


@posix_only
def test_the_oldest_long_outputs_go_past_200_mb_and_this_runs_stays(deskhand):
    for age in (1, 2, 3):
        os.truncate(path := deskhand.file(deskhand.home / "output" / f"aged{age}", ""), 90 * 2**20)
        os.utime(path, (1000 - age, 1000 - age))
    deskhand.do(shell("seq 100000"))
    own, *aged = sorted(path.name for path in deskhand.home.glob("output/*"))
    assert aged == ["aged1", "aged2"] and own in deskhand.server.results[0]


def test_output_that_another_run_may_be_using_stays(deskhand):
    os.truncate(path := deskhand.file(deskhand.home / "output" / "recent", ""), 250 * 2**20)
    deskhand.do()
    assert path.exists()
