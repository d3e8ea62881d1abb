"""One policy for secrets serves reading, searching and reading ahead."""

import re

from support.runner import posix_only
from support.server import call, edit, read, shell, text_of, write

import agent

SECRET = ["secrets.ini", "secrets.py", "Secrets.YAML", ".env-prod", ".env_local", "prod.env", "id_ed25519_work"]
SECRET += ["id_rsa.old", "secrets/db.txt", "deploy/.secrets/a/b.txt", ".git/config", "vendor/lib/.git/config"]
ORDINARY = ["secretary.py", ".env.example", "environment.md", "docs/keys.md", ".gitignore", ".github/ci.yml"]


def needed_leave(deskhand, *paths):
    """Those of the paths whose reading would have been a question, but for --yes."""
    deskhand.do(*map(read, paths))
    approvals = deskhand.events("approval")
    assert len(approvals) == len(paths)
    return [path for path, approval in zip(paths, approvals) if approval["by"] == "--yes"]


def hits(result):
    return sorted(re.findall(r"(?m)^(\S+):\d+:", result.replace("\\", "/")))


def test_reading_a_secret_asks_and_reading_a_look_alike_does_not(deskhand):
    for name in SECRET + ORDINARY:
        deskhand.file(name, "token\n")
    assert needed_leave(deskhand, *SECRET, *ORDINARY) == SECRET


def test_no_search_and_no_first_request_shows_what_reading_would_ask_about(deskhand):
    for name in SECRET + ORDINARY:
        deskhand.file(name, "token hunter2\n" if name in SECRET else "token\n")
    searches = [
        call("search", pattern="token"),
        call("search", pattern="HUNTER"),
        call("search", pattern="2", glob="*"),
    ]
    assert deskhand.run(f"Look at {', '.join(SECRET)}", script=searches).returncode == 0
    assert hits(deskhand.server.results[0]) == sorted(ORDINARY)
    assert "hunter2" not in text_of(deskhand.server.requests[-1])


@posix_only
def test_a_link_is_judged_by_both_its_names(deskhand):
    links = {".env": "config/plain.txt", "notes.txt": "config/.env.local", "secrets": "config", "alias": "config"}
    for name in ("config/plain.txt", "config/.env.local"):
        deskhand.file(name, "token\n")
    for name, target in links.items():
        (deskhand.project / name).symlink_to(target)
    secret = [".env", "notes.txt", "secrets/plain.txt", "alias/.env.local"]
    assert needed_leave(deskhand, *secret, "alias/plain.txt") == secret


def test_a_failed_edit_quotes_a_secret_only_with_leave(deskhand):
    deskhand.file("secrets.ini", "password = hunter2\n")
    done = deskhand.run("task", script=[edit("secrets.ini", "password = x", "y")])
    assert done.returncode == 3 and "hunter2" not in done.stderr + deskhand.log.read_text()


def test_a_search_from_the_home_folder_shows_no_keys_of_other_programs_and_no_undo_copy(deskhand):
    home = str(deskhand.project)
    deskhand.env |= {"HOME": home, "USERPROFILE": home}
    deskhand.home = deskhand.project / "state"
    deskhand.env["AGENT_HOME"] = str(deskhand.home)
    keys = [".config/gh/hosts.yml", ".cache/huggingface/token", ".claude.json", "Library/App/keys.json", "work/.env"]
    for name in keys:
        deskhand.file(name, "token hunter2\n")
    deskhand.file("work/.github/ci.yml", "token\n")
    _, found = deskhand.do(write("work/.env", "token hunter3\n"), call("search", pattern="token"))
    assert list(deskhand.home.glob("undo/*")) and hits(found) == ["work/.github/ci.yml"]
    assert needed_leave(deskhand, *keys) == keys


def test_a_project_inside_a_dot_folder_of_the_home_is_an_ordinary_project(deskhand):
    deskhand.env |= dict.fromkeys(["HOME", "USERPROFILE"], str(deskhand.project))
    deskhand.project = deskhand.project / ".config" / "editor"
    deskhand.file("init.lua", "token\n")
    _, found = deskhand.do(read("init.lua"), call("search", pattern="token"), flags=())
    assert hits(found) == ["init.lua"]


@posix_only
def test_our_state_folder_asks_but_for_this_runs_command_output(deskhand):
    deskhand.home = deskhand.project / "state"
    deskhand.env["AGENT_HOME"] = str(deskhand.home)
    deskhand.file("a", "old\n")
    deskhand.do(write("a", "new\n"), shell("seq 100000"))
    earlier = [deskhand.log, *deskhand.home.glob("undo/*"), *deskhand.home.glob("output/*")]

    def read_own_output(request):
        return read(re.search(r"are in (\S+)", request["messages"][-1]["content"])[1], limit=1)

    deskhand.do(shell("seq 100000"), read_own_output, *(read(path, limit=1) for path in earlier))
    assert [approval["by"] for approval in deskhand.events("approval")] == ["--yes", "none", *["--yes"] * 3]


def test_the_key_is_masked_under_any_name_of_an_argument(deskhand):
    key = deskhand.env["OPENAI_API_KEY"] = "sk-0123456789abcdef"
    deskhand.do(call("unknown", id=key, file={"folder": key}))
    assert key not in deskhand.log.read_text() and "<masked>" in deskhand.log.read_text()


def test_a_secret_that_holds_another_is_masked_whole():
    assert agent.masked("hunter2secret", ["hunter2", "hunter2secret"]) == "<masked>"
