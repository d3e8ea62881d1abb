"""What is approved ahead of time: by the answer `a`, --allow, --allow-edits and --read-only."""

import os

import pytest
from support.mcp_peers import Mock, configure
from support.runner import posix_only
from support.server import call, edit, read, shell, write
from support.terminal import answering

pytestmark = posix_only


@pytest.fixture(autouse=True)
def harmless_programs(deskhand):
    for name in ("pytest", "ruff", "git", "npm", "cargo", "make"):
        deskhand.file(f"../bin/{name}", "#!/bin/sh\n").chmod(0o755)
    deskhand.env["PATH"] = f"{deskhand.project.parent / 'bin'}{os.pathsep}{os.environ['PATH']}"


def ran(deskhand, key):
    return [result["arguments"][key] for result in deskhand.events("result") if not result["stopped"]]


def test_always_covers_any_plain_arguments_of_a_test_runner_a_linter_and_git_status_and_says_so(deskhand):
    first = ["pytest -q", "ruff check .", "git status", "npm test 2>&1"]
    later = ["pytest", "pytest tests/test_a.py::test_b -x -k 'one or two'", "pytest -q 2>&1", "ruff check src"]
    later += ["git status --short", "npm test -- --watch=false"]
    _, shown = answering(deskhand, "task", script=map(shell, first + later), answers="aaaa")
    assert ran(deskhand, "command") == first + later and shown.count("Allow?") == 4
    assert shown.count("any plain arguments") == 4


def test_it_covers_no_operator_no_other_program_and_no_argument_that_writes(deskhand):
    others = ["pytest; touch x", "pytest > out", "pytest 2>&1 | cat", "pytest $(touch x)", "pytest-watch"]
    others += ["pytest --basetemp=src", "git stash", "ruff check --fix", "ruff check --add-noqa"]
    others += ["pytest --log-file=a.py", "pytest --debug=a.py", "ruff check -o a.py", "pytest exec -- rm a.py"]
    others += ['pytest "--basetemp=src"', "ruff check '--fix' .", "pytest '/etc'"]
    first = ["pytest -q", "git status", "ruff check"]
    answering(deskhand, "task", script=map(shell, first + others), answers="aaa")
    assert ran(deskhand, "command") == first


def test_for_any_other_command_it_covers_just_that_and_lasts_one_run(deskhand):
    commands = ["make test", "make test", "make test clean"]
    answering(deskhand, "task", script=map(shell, commands), answers="a")
    assert ran(deskhand, "command") == commands[:2]
    assert deskhand.run("--resume", "last", "again", script=[shell("make test")]).returncode == 3


def test_allow_takes_a_closing_redirection_of_errors_for_no_operator(deskhand):
    commands = ["make test 2>&1", "make test 2>&1 >out", "make test 2>&1; touch x 2>&1"]
    deskhand.do(*map(shell, commands), flags=["--allow", "make test", "--yes"])
    assert [approval["by"] for approval in deskhand.events("approval")] == ["--allow", "--yes", "--yes"]


@pytest.fixture
def linked_instructions(deskhand):
    deskhand.file("docs/rules.md", "old\n")
    (deskhand.project / "AGENTS.md").symlink_to("docs/rules.md")


def test_always_for_edits_covers_no_instructions_whatever_their_name(deskhand, linked_instructions):
    script = [write(path, "new\n") for path in ("a.py", "src/b.py", "AGENTS.md", "CLAUDE.md")]
    answering(deskhand, "task", script=script, answers="a")
    assert ran(deskhand, "path") == ["a.py", "src/b.py"]


def test_nor_does_allow_edits_cover_them_or_a_secret_or_the_outside(deskhand, linked_instructions):
    guarded = ["AGENTS.md", "docs/rules.md", "CLAUDE.md", "src/agents.md", "secrets.py", "../outside"]
    deskhand.do(*(write(path, path) for path in ["src/b.py", *guarded]), flags=["--allow-edits", "--yes"])
    assert [approval["by"] for approval in deskhand.events("approval")] == ["--allow-edits", *["--yes"] * len(guarded)]


def test_with_allow_edits_a_job_edits_and_runs_only_what_allow_names(deskhand):
    script = [write("a", "1\n"), edit("a", "1", "2"), shell("pytest -q"), shell("touch b")]
    done = deskhand.run("--allow-edits", "--allow", "pytest", "task", script=script)
    assert done.returncode == 3 and os.listdir(deskhand.project) == ["a"]
    assert [approval["by"] for approval in deskhand.events("approval")] == ["--allow-edits"] * 2 + ["--allow"]


def test_read_only_offers_only_the_tools_that_observe_and_runs_no_other(deskhand):
    path, mock = deskhand.file("a", "old\n"), Mock(deskhand)
    script = [read("a"), write("a", "new"), shell("touch b"), call("mock__echo")]
    deskhand.do(*script, flags=[*configure(deskhand, mock=mock.entry), "--read-only", "--allow-edits"])
    assert [tool["function"]["name"] for tool in deskhand.server.requests[0]["tools"]] == ["read_file", "search"]
    assert deskhand.outcomes() == [True, False, False, False] and not mock.heard("tools/call")
    assert os.listdir(deskhand.project) == ["a"] and path.read_text() == "old\n"


def test_on_a_desktop_read_only_offers_look_and_not_act(deskhand, desktop):
    deskhand.env |= desktop.variables
    deskhand.do(flags=["--read-only"])
    offered = [tool["function"]["name"] for tool in deskhand.server.requests[0]["tools"]]
    assert offered == ["read_file", "search", "look"]
