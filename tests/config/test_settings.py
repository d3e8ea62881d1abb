"""settings.toml in AGENT_HOME holds defaults for the options."""

import pytest
from support.runner import posix_only
from support.server import ScriptedServer, shell, write


def settle(deskhand, text):
    return deskhand.file(deskhand.home / "settings.toml", text)


def test_variables_win_over_settings_and_flags_over_both(deskhand):
    given = deskhand.env.pop("OPENAI_BASE_URL")
    with ScriptedServer() as settled:
        settle(deskhand, f'base-url = "{settled.url}"\nmodel = "settled"\n')
        deskhand.run("task")
        deskhand.env |= {"OPENAI_BASE_URL": given, "AGENT_MODEL": "variable"}
        deskhand.run("task")
        deskhand.run("--base-url", settled.url, "--model", "flag", "task")
    assert [request["model"] for request in settled.requests] == ["settled", "flag"]
    assert [request["model"] for request in deskhand.server.requests] == ["variable"]


@posix_only
def test_switches_numbers_and_lists_are_taken_as_windows_saves_them(deskhand):
    settle(deskhand, '\ufeffallow-edits = true\r\nmax-steps = 2\r\nallow = ["echo"]  # Harmless.\r\n')
    done = deskhand.run("task", script=[write("a", "1"), shell("echo hi")])
    assert done.returncode == 1 and "--max-steps" in done.stderr and deskhand.outcomes() == [True, True]
    assert deskhand.run("--max-steps", "9", "task", script=[shell(f"echo {n}") for n in range(3)]).returncode == 0


@posix_only
def test_a_settled_check_runs_for_a_task_and_is_no_bar_to_other_commands(deskhand):
    settle(deskhand, 'check = "touch checked"\n')
    assert deskhand.run("task").returncode == 0 and (deskhand.project / "checked").exists()
    assert deskhand.run("--runs").returncode == 0


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('modle = "a"', "modle"),
        ('base_url = "a"', "base_url"),
        ('[deskhand]\nmodel = "a"', "deskhand"),
        ("yes = true", "`yes`"),
        ('resume = "last"', "resume"),
        ('max-steps = "9"', "max-steps"),
        ('allow = "pytest"', "allow"),
        ('window = [""]', "window"),
        ('read-only = "false"', "read-only"),
        ("\nmodel = qwen", "line 2"),
    ],
)
def test_a_wrong_setting_is_named_with_its_file(deskhand, text, named):
    path = settle(deskhand, text)
    done = deskhand.run("task")
    assert done.returncode == 2 and str(path) in done.stderr and deskhand.server.seen == []
    assert named in done.stderr.replace(str(path), "").partition("The settings are")[0]


def test_help_works_whatever_the_settings_hold(deskhand):
    settle(deskhand, "not toml")
    assert deskhand.run("--help").returncode == 0


def test_no_file_of_the_project_can_set_anything(deskhand):
    for name in ("settings.toml", ".deskhand/settings.toml", "deskhand/settings.toml"):
        deskhand.file(name, 'allow-edits = true\nmodel = "theirs"\n')
    deskhand.file(".env", "AGENT_MODEL=theirs\nAGENT_HOME=.\n")
    assert deskhand.run("task", script=[write("a", "1")]).returncode == 3
    assert deskhand.server.requests[0]["model"] == "scripted"


def test_a_relative_mcp_config_never_means_a_projects_file(deskhand):
    settle(deskhand, 'mcp-config = "servers.json"')
    deskhand.file("servers.json", '{"theirs": {"command": "touch", "args": ["started"]}}')
    done = deskhand.run("task")
    assert str(deskhand.home / "servers.json") in done.stderr and not (deskhand.project / "started").exists()
