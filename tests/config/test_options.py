"""A value that cannot be what was meant is a usage error that names it."""

import pytest


@pytest.mark.parametrize("flag", ["--window", "--allow", "--resume", "--check", "--mcp-config", "--base-url"])
def test_an_empty_value_is_a_usage_error(deskhand, flag):
    done = deskhand.run(flag, "", "task")
    assert done.returncode == 2 and flag in done.stderr.splitlines()[-1] and deskhand.server.seen == []


def test_so_is_a_window_of_spaces_alone_which_would_match_nearly_all(deskhand):
    assert deskhand.run("--window", " ", "task").returncode == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [("AGENT_TIMEOUT", "10s"), ("AGENT_TIMEOUT", "-1"), ("AGENT_CONTEXT", "32k"), ("AGENT_CONTEXT", "32,768")],
)
def test_a_variable_that_is_no_plain_number_is_named(deskhand, name, value):
    deskhand.env[name] = value
    done = deskhand.run("task")
    assert done.returncode == 2 and name in done.stderr and value in done.stderr and deskhand.server.seen == []


@pytest.mark.parametrize(
    "arguments",
    [["--replay", "last", "use another name"], ["--undo", "last", "only a.py"], ["--set", "a", "b", "task"]],
    ids=" ".join,
)
def test_words_that_would_be_ignored_are_a_usage_error(deskhand, arguments):
    done = deskhand.run(*arguments)
    assert done.returncode == 2 and "usage" in done.stderr and deskhand.server.seen == []
