"""Replaying a run with no model: in files, and in real windows that have been restarted, moved and changed."""

import json
import shutil

import pytest
from support.desktop import click, key, type_in
from support.mcp_peers import Mock, configure
from support.person import ALLOW, act, look, painted_spot, ref, reply
from support.runner import finish, posix_only, until
from support.server import call

FLAGS = "--yes", "--window", "Ledger"


def record(deskhand, task, *script, flags=FLAGS):
    done = deskhand.run(*flags, task, script=script)
    assert done.returncode == 0, done.stderr
    return [result["ok"] for result in deskhand.events("result")]


def replay(deskhand, status=0, run="last", flags=FLAGS):
    """Replay, and see that it ends so and asks the backend nothing. Return the last that it said."""
    before = len(deskhand.server.seen)
    done = deskhand.run(*flags, "--replay", run)
    assert done.returncode == status, done.stderr
    assert len(deskhand.server.seen) == before
    return done.stderr.split("failed or refused")[-1]


@pytest.fixture
def show(deskhand, desktop):
    """Close every window, and show a form in a new process and a new place."""
    deskhand.env |= desktop.variables
    places = iter([(100, 100), (900, 500), (400, 300)])

    def show(*rows, toolkit="gtk3", title="Ledger", **options):
        desktop.clear()
        app = desktop.form(toolkit, *rows, title=title, **options)
        app.move(*next(places))
        return app

    return show


def test_only_the_calls_that_succeeded_are_repeated(deskhand):
    failing = call("edit_file", path="notes.txt", old="a", new="b")
    assert record(deskhand, "task", failing, call("shell", command="echo hi>> out.txt")) == [False, True]
    notes = deskhand.file("notes.txt", "a")
    replay(deskhand)
    replay(deskhand)
    assert (deskhand.project / "out.txt").read_text().split() == ["hi"] * 3 and notes.read_text() == "a"


def test_a_replay_passes_the_gate(deskhand):
    record(deskhand, "task", call("write_file", path="out.txt", content="hi"))
    (out := deskhand.project / "out.txt").unlink()
    replay(deskhand, 3, flags=())
    reply(child := deskhand.terminal("--replay", "last"), ALLOW, "n")
    assert finish(child) == 1 and not out.exists()


def test_a_refused_call_is_not_replayed(deskhand):
    reply(child := deskhand.terminal("task", script=[call("shell", command="echo hi> out.txt")]), ALLOW, "n")
    assert finish(child) == 0
    replay(deskhand)
    assert not (deskhand.project / "out.txt").exists()


def test_an_mcp_call_is_replayed(deskhand):
    flags = configure(deskhand, mock=(mock := Mock(deskhand)).entry)
    record(deskhand, "task", call("mock__echo", word="hi"), flags=flags)
    replay(deskhand, flags=flags)
    assert [one["params"]["arguments"] for one in mock.heard("tools/call")] == [{"word": "hi"}] * 2


@pytest.mark.parametrize(
    ("task", "numbers", "settings", "status"),
    [
        ("Sum in.txt into out.txt", "3\n4\n", [], 0),
        ("Sum in.txt into out.txt", "4\n3\n", [], 1),
        ("Sum in.txt into out.txt", "3\n5\n", [], 1),
        ("Sum in.txt into out.txt", "3\n4\n4\n", [], 1),
        ("Read in.txt, then put 7 in out.txt.", "3\n5\n", [], 1),
        ("Read in.txt, then put 7 in out.txt.", "3\n5\n", ["--set", "7", "7"], 0),
        ("读in.txt，把7写入out.txt", "3\n5\n", ["--set", "7", "7"], 0),
    ],
)
def test_a_value_is_replayed_only_if_it_was_set_or_nothing_has_changed(deskhand, task, numbers, settings, status):
    deskhand.file("in.txt", "3\n4\n")
    record(deskhand, task, call("read_file", path="in.txt"), call("write_file", path="out.txt", content="7\n"))
    (out := deskhand.project / "out.txt").unlink()
    deskhand.file("in.txt", numbers)
    said = replay(deskhand, status, flags=[*FLAGS, *settings])
    assert out.exists() == (status == 0) and (status == 0 or "read_file" in said)


@posix_only
def test_a_date_that_a_command_gave_is_not_replayed_on_another_day(deskhand):
    deskhand.env["TODAY"] = "2030-01-01"
    writing = call("write_file", path="out.txt", content="2030-01-01")
    record(deskhand, "Put the date in out.txt", call("shell", command="echo $TODAY"), writing)
    deskhand.env["TODAY"] = "2030-01-02"
    assert "2030-01-02" in replay(deskhand, 1)


DAMAGE = {
    "newer": lambda text: text.replace('"format": 1', '"format": 2'),
    "garbled": lambda text: text.replace("\n", "\n}{\n", 1),
    "empty": lambda text: "",
    "a field lost": lambda text: text.replace('"seen"', '"sean"'),
    "cut short": lambda text: text[: text.rindex('"event": "result"')],
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_or_newer_log_is_refused_by_name_before_anything_runs(deskhand, damage):
    record(deskhand, "task", call("shell", command="echo a> out.txt"), call("shell", command="echo b>> out.txt"))
    (out := deskhand.project / "out.txt").unlink()
    assert "routine.jsonl" in replay(deskhand, 1, deskhand.file("routine.jsonl", damage(deskhand.log.read_text())))
    assert not out.exists()


@pytest.mark.parametrize("toolkit", ["gtk3", "qt", "tk"])
def test_a_routine_survives_a_restart_a_move_and_another_home(deskhand, show, tmp_path, toolkit):
    rows = ["button:Apples"], ["button:Pears"]
    app = show(*rows, toolkit=toolkit)
    assert all(record(deskhand, "task", look(app), lambda request: act(app, click(ref(request, "Pears")))))
    log = shutil.copy(deskhand.log, tmp_path / "routine.jsonl")
    shutil.rmtree(deskhand.home)
    app = show(*rows[::-1], toolkit=toolkit)
    replay(deskhand, run=log)
    app.expect(["click", "Pears"])


def test_typing_keys_menus_and_dialogs_are_replayed(deskhand, show):
    rows = ["entry:Name"], [{"is": "button:Next", "then": [["dialog", "Which?", "Left", "Right"]]}]
    app = show(*rows, menu=(menu := {"File": {"Open": None}}))
    steps = type_in("Name", "好 Ada", enter=True), key("enter"), click("File > Open"), click("Next"), click("Right")
    assert all(record(deskhand, "Enter 好 Ada", look(app), act(app, *steps)))
    app = show(*rows, menu=menu)
    replay(deskhand)
    app.expect(["enter", "Name"], ["enter", "Name"], ["menu", "Open"], ["click", "Next"], ["click", "Right"])
    assert app.text("Name") == "好 Ada"


def people(*names):
    return [[f"label:{name}", {"is": "button:Open", "id": name}] for name in names]


def open_row(deskhand, app, task):
    assert all(record(deskhand, task, look(app), lambda request: act(app, click(ref(request, "button", "Bob")))))


@pytest.mark.parametrize(("settings", "names"), [([], "Bob Cy Ann"), (["--set", "Bob", "Bob"], "Di Cy Ann Bob")])
def test_a_twin_is_found_by_its_row_after_the_rows_are_reordered(deskhand, show, settings, names):
    open_row(deskhand, show(*people("Ann", "Bob", "Cy")), "Open Bob")
    app = show(*people(*names.split()))
    replay(deskhand, flags=[*FLAGS, *settings])
    app.expect(["click", "Bob"])


@pytest.mark.parametrize(
    ("task", "names", "named"),
    [("Open the newest", "Ann Bob Di", "Di"), ("Open Bob", "Ann Cy", "Bob"), ("Open Bob", "Ann Bob Bob", "AMBIGUOUS")],
    ids=["chosen from what was seen", "missing", "ambiguous"],
)
def test_a_row_that_is_stale_missing_or_ambiguous_stops_the_replay_by_name(deskhand, show, task, names, named):
    open_row(deskhand, show(*people("Ann", "Bob")), task)
    app = show(*people(*names.split()))
    settings = ["--set", "Bob", "Bob"] if task == "Open Bob" else []
    assert named in replay(deskhand, 1, flags=[*FLAGS, *settings]).strip().split("Replay stops")[-1]
    app.expect()


@pytest.mark.parametrize(("numbers", "status", "typed"), [("4 3", 0, "7"), ("3 5", 1, "")])
def test_a_sum_is_typed_again_only_for_the_same_numbers(deskhand, show, numbers, status, typed):
    app = show(["label:3"], ["label:4"], ["entry:Total"], ["button:Other"])
    assert all(record(deskhand, "Add them up", look(app), act(app, type_in("Total", "7"))))
    app = show(["button:Other"], *[[f"label:{number}"] for number in numbers.split()], ["entry:Total"])
    said = replay(deskhand, status)
    assert app.text("Total") == typed and (status == 0 or '"5"' in said)


def test_a_value_that_was_read_from_the_title_is_not_replayed_under_another_title(deskhand, show):
    show(["entry:Number"], title="Ledger 41")
    typing = call("act", window="Ledger", steps=[type_in("Number", "41")])
    assert all(record(deskhand, "Copy the number", call("look", window="Ledger"), typing))
    app = show(["entry:Number"], title="Ledger 42")
    replay(deskhand, 1)
    assert app.text("Number") == ""


def test_a_window_that_was_granted_by_its_id_is_found_again(deskhand, desktop, show):
    app = show(["button:Apples", "button:Pears"])
    script = [call("look"), call("look", window=f"w{app.id}"), call("act", steps=[click("Pears")])]
    reply(child := deskhand.terminal("--yes", "task", script=script), ALLOW, "y")
    assert finish(child) == 0
    desktop.clear()
    desktop.form("gtk3", ["button:Pears"], title="Takes the old id")
    again = desktop.form("gtk3", ["button:Apples", "button:Pears"], title="Ledger")
    replay(deskhand)
    again.expect(["click", "Pears"])


def test_a_spot_with_no_name_is_found_again(deskhand, show):
    app = show(["label:Draw here"], ["canvas"])
    (x, y), (left, top, width, height) = until(lambda: painted_spot(app)), app.box
    step = {"do": "click", "x": 1000 * (x - 60 - left) // width, "y": 1000 * (y - 20 - top) // height}
    assert all(record(deskhand, "task", look(app, image=True), act(app, step, intent="mark the spot")))
    until(lambda: len(app.events("mouse")) == 2)
    then, app = app.events("mouse"), show(["label:Draw here"], ["canvas"])
    replay(deskhand)
    app.expect(*then)


def test_a_drag_never_ends_on_another_control(deskhand, desktop, show):
    def drag(request):
        return act(app, {"do": "drag", "target": "Card", "to": ref(request, "Done")})

    app = show(["label:Card"], ["label:Done"], ["label:Later"])
    assert all(record(deskhand, "task", look(app), drag))
    log, app = deskhand.log, show(["label:Card"], ["label:Later"], ["label:Done"])
    replay(deskhand, run=log)
    replayed = desktop.pointer()
    assert all(record(deskhand, "task", look(app), drag))
    assert replayed == desktop.pointer()


def test_of_a_batch_that_failed_only_the_delivered_steps_are_repeated(deskhand, show):
    app = show(["button:Apples", "button:Figs"])
    assert record(deskhand, "task", act(app, click("Apples"), click("Pears"), click("Figs"))) == [False]
    app = show(["button:Apples", "button:Pears", "button:Figs"])
    replay(deskhand)
    app.expect(["click", "Apples"])


def test_what_the_user_pointed_at_is_what_is_replayed(deskhand, desktop, show):
    app = show(*(rows := (["button:Apples"], [{"is": "button:Pears", "paint": True}])))
    child = deskhand.terminal("--window", "Ledger", "task", script=[act(app, click("Apples"))])
    reply(child, ALLOW, "p")
    desktop.run("xdotool", "mousemove", *until(lambda: painted_spot(app)))
    reply(child, "point at", "")
    reply(child, ALLOW, "")
    assert finish(child) == 0
    app = show(*rows)
    replay(deskhand)
    app.expect(["click", "Pears"])


def test_unattended_a_replay_needs_its_grant_and_its_allowance_and_little_environment(deskhand, show):
    app = show(["button:Send", "button:Other"])
    assert all(record(deskhand, "task", act(app, click("Send")), flags=[*FLAGS, "--allow", "Send"]))
    app = show(["button:Send", "button:Other"])
    from_cron = {name: deskhand.env[name] for name in ("AGENT_HOME", "DISPLAY", "DBUS_SESSION_BUS_ADDRESS")}
    deskhand.env = from_cron | {"PATH": "/usr/bin:/bin", "HOME": str(deskhand.project)}
    replay(deskhand, 3, flags=["--yes"])
    replay(deskhand, 3)
    app.expect()
    replay(deskhand, flags=[*FLAGS, "--allow", "Send"])
    app.expect(["click", "Send"])


def test_a_password_is_masked_in_all_that_is_kept_and_replay_stops_there(deskhand, show):
    app, secret = show(*(rows := (["entry:User"], ["password:Secret"], ["button:Next"]))), 'hunter2"好'
    script = act(app, type_in("User", "ada")), act(app, type_in("Secret", secret), click("Next")), f"I typed {secret}"
    assert all(record(deskhand, f"Sign in as ada with {secret}", *script)) and app.text("Secret") == secret
    deskhand.run("--review", "last")
    assert "<masked>" in json.dumps(deskhand.events("step"))
    assert not [path for path in deskhand.home.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
    app = show(*rows)
    assert "password" in replay(deskhand, 1)
    assert (app.text("User"), app.text("Secret")) == ("ada", "")
    app.expect()
