"""The model starts informed: with the folder's list, the small files that the task names, and the instructions."""

import json
import re

from support.runner import posix_only
from support.server import calls, text_of


def first_request(deskhand, task="task"):
    known = len(deskhand.server.requests)
    done = deskhand.run(task)
    assert done.returncode == 0, done.stderr
    return deskhand.server.requests[known]


def instructions(deskhand):
    return first_request(deskhand)["messages"][0]["content"]


def test_it_has_the_list_and_the_small_files_that_the_task_names_each_logged_as_a_read(deskhand):
    names = ["main.py", "src/deep/util.py", "Makefile", "数据.txt", "other.py", "built.py", "x/same.py", "y/same.py"]
    for name in names:
        deskhand.file(name, f"<inside {name}>\n")
    deskhand.file(".gitignore", "built.py\n")
    deskhand.file("large.py", "<inside large.py>\n" * 2000)
    told = text_of(first_request(deskhand, "修改main.py, `util.py`, the Makefile, same.py, large.py and 数据.txt."))
    assert [name for name in [*names, "large.py"] if f"<inside {name}>" in told] == names[:4]
    assert "other.py" in told and "built.py" not in told
    reads = [event for event in deskhand.events("preread") if event["tool"] == "read_file"]
    assert sorted(event["seen"] for event in reads) == sorted([f"<inside {name}>"] for name in names[:4])


@posix_only
def test_a_file_that_would_need_a_question_is_left_out(deskhand):
    outside = deskhand.file("../outside.txt", "hunter2")
    deskhand.file(".env", "hunter2")
    (deskhand.project / "link.txt").symlink_to(outside)
    assert "hunter2" not in text_of(first_request(deskhand, f"Read .env, link.txt, ../outside.txt and {outside}"))


def test_it_keeps_within_a_budget_in_a_large_folder_and_a_small_context(deskhand):
    names = [deskhand.file(f"module_{number}.py", "value = 1\n" * 100).name for number in range(600)]
    deskhand.env["AGENT_CONTEXT"] = "8192"
    task = f"Look at {' '.join(names[:30])}"
    told = text_of(first_request(deskhand, task))
    assert task in told and "value = 1" in told and len(told) < 8000


def test_the_system_prompt_and_tools_are_the_same_whatever_the_folder_and_the_task(deskhand):
    empty = first_request(deskhand)
    deskhand.file("a.py", "x = 1\n")
    filled = first_request(deskhand, "Mend a.py")
    assert (empty["messages"][0], empty["tools"]) == (filled["messages"][0], filled["tools"])


def test_with_the_desktop_they_take_at_most_4500_bytes(deskhand, desktop):
    deskhand.env |= desktop.variables
    request = first_request(deskhand)
    tools = json.dumps(request["tools"], separators=(",", ":"))
    assert '"act"' in tools and len((request["messages"][0]["content"] + tools).encode()) <= 4500


def test_an_edit_of_a_file_that_was_read_ahead_is_no_guess(deskhand):
    path = deskhand.file("a.py", "x = 1\n")
    batch = calls(("read_file", {"path": "a.py"}), ("edit_file", {"path": "a.py", "old": "1", "new": "2"}))
    deskhand.run("--yes", "Mend a.py", script=[batch])
    assert path.read_text() == "x = 2\n"


def test_instructions_are_read_from_the_repositorys_root_down_to_the_working_folder(deskhand):
    deskhand.repository()
    read = ["AGENTS.md", "a/CLAUDE.md", "a/b/AGENTS.md"]
    unread = ["../AGENTS.md", "CLAUDE.md", "other/AGENTS.md", "a/b/c/AGENTS.md"]
    for name in read + unread:
        deskhand.file(name, f"<rule of {name}>")
    deskhand.project /= "a/b"
    told = instructions(deskhand)
    assert re.findall("<rule of (.*?)>", told) == read


def test_outside_a_repository_only_the_folders_own_are_read(deskhand):
    deskhand.file("../AGENTS.md", "<above>")
    deskhand.file("CLAUDE.md", "<here>")
    told = instructions(deskhand)
    assert "<here>" in told and "<above>" not in told


@posix_only
def test_instructions_that_link_to_a_secret_are_left_out(deskhand):
    deskhand.repository()
    deskhand.file("secrets/db.txt", "hunter2")
    deskhand.file("docs/rules.md", "<linked rule>")
    (deskhand.project / "AGENTS.md").symlink_to("secrets/db.txt")
    (deskhand.project / "docs/CLAUDE.md").symlink_to("rules.md")
    deskhand.project /= "docs"
    told = instructions(deskhand)
    assert "<linked rule>" in told and "hunter2" not in told
