"""Coming back tomorrow: listing runs, naming one, and going on with it."""

import re
import shutil
import time

from support.runner import posix_only
from support.server import ScriptedServer, error, shell, write
from support.terminal import Talk, answering

pytestmark = posix_only


def test_runs_lists_this_folders_newest_first_with_date_task_and_outcome(deskhand):
    assert deskhand.run("--runs").stdout == ""
    days = {time.strftime("%Y-%m-%d")}
    deskhand.run("first task\nwith a second line")
    first = deskhand.log
    deskhand.run("second task", script=[error(400, "no")])
    deskhand.run("third task", script=[shell("ls")])
    here, deskhand.project = deskhand.project, deskhand.file("inner/a", "").parent
    deskhand.run("task elsewhere")
    deskhand.project = here
    first.touch()
    status, shown = answering(deskhand, "--runs")
    rows = re.findall(r"(?m)^\S+ +(\S+) .*?(\w+): (\w+) task", shown)
    assert status == 0 and len(shown.splitlines()) == 3 and first.stem in shown.splitlines()[-1]
    assert [row[1:] for row in rows] == [("refused", "third"), ("failed", "second"), ("done", "first")]
    assert {row[0] for row in rows} <= days | {time.strftime("%Y-%m-%d")}


def test_a_damaged_log_hides_no_other_run(deskhand):
    deskhand.do(write("a", "1"))
    good = deskhand.log
    damaged = good.with_stem("270101-broken")
    damaged.write_text(good.read_text().replace('"event": "user"', "?"))
    assert good.stem in deskhand.run("--runs").stdout


def test_a_unique_start_of_an_id_names_a_run(deskhand):
    deskhand.do()
    for name in ("250101-abc123", "250101-abd456"):
        shutil.copy(deskhand.log, deskhand.log.with_stem(name))
    assert deskhand.run("--review", "250101-abc").stdout.strip().endswith("250101-abc123.html")
    done = deskhand.run("--undo", "250101-ab")
    assert done.returncode == 2 and "250101-abc123" in done.stderr and "250101-abd456" in done.stderr


def test_resume_shows_the_last_exchange_and_keeps_the_runs_model(deskhand):
    deskhand.server.routes["/v1/models"] = {"data": [{"id": "usual"}, {"id": "chosen"}]}
    talk = Talk(deskhand, "--model", "chosen")
    talk.say("first question", "first answer")
    talk.say("last question", "last answer")
    talk.leave()
    deskhand.file(deskhand.home / "settings.toml", 'model = "usual"')
    talk = Talk(deskhand, "--resume", "last")
    assert "last question" in talk.opening and "last answer" in talk.opening and "first" not in talk.opening
    talk.say("more")
    assert deskhand.server.requests[-1]["model"] == "chosen"


def test_a_flag_or_another_server_changes_the_model_of_a_resumed_run(deskhand):
    deskhand.run("--model", "chosen", "task")
    deskhand.run("--resume", "last", "--model", "typed", "more")
    with ScriptedServer() as other:
        deskhand.run("--resume", "last", "--base-url", other.url, "more")
    assert [request["model"] for request in deskhand.server.requests + other.requests] == [
        "chosen",
        "typed",
        "scripted",
    ]
