"""`type` makes one field hold a text, whatever kind of field that is, and touches nothing else."""

import pytest
from support.desktop import TOOLKITS, click, key, type_in
from support.everyday import Scene, document, sheet
from support.runner import until

SIZES = {"is": "choice:Size", "options": [f"Size {number}" for number in range(20, 50)]}


@pytest.mark.parametrize("toolkit", [*TOOLKITS, "new-gtk4"])
def test_drop_downs_and_numbers_are_set_and_a_missing_option_leaves_no_list_open(desktop, toolkit):
    app, client = desktop.served(toolkit, ["choice:Colour"], [SIZES], ["number:Count"], ["entry:Name"])
    assert client.look(app).refs('"Colour" = "Red"')
    missing = client.act(app, type_in("Colour", "Pink"))
    assert "NOT_FOUND" in missing and "Dark green" in missing, missing
    wanted = {"Name": "Ada", "Colour": "Green", "Size": "Size 37", "Count": "42"}
    result = client.act(app, *(type_in(*pair) for pair in wanted.items()))
    assert result.count("verified") == len(wanted), result
    assert {name: app.text(name) for name in wanted} == wanted


def test_a_drop_down_that_misses_the_first_click_is_clicked_again(desktop):
    app, client = desktop.served("gtk4", [{"is": "choice:Colour", "deaf": True}])
    result = client.act(app, type_in("Colour", "Green"))
    assert "verified" in result and app.text("Colour") == "Green", result


def test_a_number_that_the_field_does_not_take_stops_the_batch(desktop):
    app, client = desktop.served("gtk3", ["number:Count"], ["button:Save"])
    for text in ("many", "1,000", "1 000", "1e3"):
        assert "not_delivered" in client.act(app, type_in("Count", text))
    assert "now holds '100'" in client.act(app, type_in("Count", "250"), click("Save"))
    app.expect()


def test_a_date_is_given_in_one_form_whatever_the_order_of_its_parts(desktop):
    app, client = desktop.served("chromium", ["date:Born"])
    assert "verified" in client.act(app, type_in("Born", "1990-12-03"))
    assert app.text("Born") == "1990-12-03"


@pytest.mark.parametrize("toolkit", ["gtk3", "tk"])
def test_a_label_leads_to_its_own_field_and_never_to_a_button(desktop, toolkit):
    rows = ["entry:Find"], ["entry:Replace"], ["label:Or", "button:Start a new search"]
    app, client = desktop.served(toolkit, *rows)
    assert client.act(app, click("Find"), type_in("Replace", "new")).ok
    for name in "Or", "Start a new search":
        assert "not_delivered" in client.act(app, type_in(name, "stray"))
    assert (app.text("Find"), app.text("Replace")) == ("", "new")
    app.expect()


def test_no_keys_are_sent_when_a_field_found_by_sight_does_not_take_the_focus(desktop):
    app, client = desktop.served("tk", ["entry:Name"], [{"is": "entry:Code", "off": True}])
    assert client.act(app, type_in("Name", "Ada")).ok
    result = client.act(app, type_in("Code", "1234"))
    assert not result.ok and app.text("Name") == "Ada", result


def test_a_wrong_digit_is_noticed_by_sight(desktop):
    changes = {"is": "entry:Account", "then": [["later", 50, ["set", "Account", "Number 1234568"]]]}
    app, client = desktop.served("tk", [changes], ["button:Save"])
    assert "now reads" in client.act(app, type_in("Account", "Number 1234567"), click("Save"))
    app.expect()


def test_caps_lock_changes_nothing_and_stays_on(desktop):
    app, client = desktop.served("gtk3", ["entry:Name"])
    desktop.run("xdotool", "key", "Caps_Lock")
    try:
        assert client.act(app, type_in("", "Hello, World"), key("x"), type_in("", "É")).ok
        assert app.text("Name") == "Hello, WorldxÉ"
        desktop.run("xdotool", "key", 38)  # The code of the key A.
        until(lambda: app.text("Name").endswith("A"))
    finally:
        desktop.run("xdotool", "key", "Caps_Lock")


def test_a_cell_is_filled_alone_and_is_neither_completed_nor_taken_for_a_ref(desktop):
    with Scene(desktop, {"costs.ods": sheet("Rental,900", "Food,300")}) as scene:
        app = scene.start("calc", "costs.ods")
        client = desktop.serve("--yes", "--window", app.title)
        food = until(lambda: client.look(app).refs('= "Food"'), 60)[0]
        steps = key("ctrl+a"), type_in(food, "Rent"), type_in("B1", ""), type_in("E12", "茶"), key("ctrl+s")
        result = client.act(app, *steps)
        assert result.count("verified") == 3, result
        until(lambda: scene.rows("costs.ods") == ["Rental", "Rent,300", ",,,,茶"])


def test_writers_map_is_short_and_whole_and_its_search_is_filled_opened_and_closed_unasked(desktop):
    with Scene(desktop, {"letter.odt": document("# Offer", "Dear Smith,")}) as scene:
        app = scene.start("writer", "letter.odt")
        client = desktop.serve("--yes", "--window", app.title, answer=False)
        seen = until(lambda: (map := client.look(app)).refs('heading "Offer"') and map, 60)
        assert len(seen.encode()) < 2700 and seen.refs("Dear Smith,") and "Only the pages that show" in seen
        filled = client.act(app, click("Find and Replace"), type_in("Find:", "Smith"), type_in("Replace:", "Jones"))
        assert filled.refs("entry", "Replace", '= "Jones"'), filled
        closed = client.act("", click("Close"))
        assert closed.ok and len(closed) < 1000 and "Footnote" not in closed, closed
        assert client.look(app).refs("Dear Smith,") and not client.questions


def test_a_time_is_given_by_the_24_hour_clock_whatever_the_field_shows(desktop):
    app, client = desktop.served("chromium", ["time:Start"], ["time:End"])
    assert (result := client.act(app, type_in("Start", "00:05"), type_in("End", "14:00"))).ok, result
    assert (app.text("Start"), app.text("End")) == ("00:05", "14:00")


def test_firefox_follows_a_link_at_the_first_click_and_takes_a_time_by_its_label(desktop):
    form = "<form method=post><label>Arrival <input type=time name=at></label><button>Go</button></form>"
    with Scene(desktop, {"a.html": "<title>Site</title><a href=b.html>Next</a>", "b.html": form}) as scene:
        app = scene.start("firefox", "a.html")
        client = desktop.serve("--yes", "--window", app.title)
        until(lambda: client.look(app).refs('link "Next"'))
        assert (result := client.act(app, click("Next"), type_in("Arrival", "14:30"), click("Go"))).ok, result
        assert until(lambda: scene.posted) == [{"at": "14:30"}]


def test_an_option_that_is_scrolled_out_of_a_gtk3_list_is_picked(desktop):
    options = [f"Kind {letter}" for letter in "ABCDEFGHIJKL"]
    app, client = desktop.served("gtk3", [{"is": "choice:Kind", "options": options}])
    app.move(100, int(desktop.run("xdotool", "getdisplaygeometry").split()[1]) - 170)
    assert "verified" in (result := client.act(app, type_in("Kind", "Kind K"))), result
    assert app.text("Kind") == "Kind K"


def test_a_type_step_with_no_text_empties_no_field_and_to_names_the_target(desktop):
    app, client = desktop.served("gtk3", ["entry:City"], ["entry:Name"])
    assert client.act("", {"do": "type", "to": "Name", "text": "Ada"}).ok
    assert "needs text" in client.act(app, {"do": "type", "target": "Name", "enter": True})
    assert '"Name"' in client.act(app, type_in("the Name field", "Eve"))
    assert app.text("Name") == "Ada" and not app.text("City")
    assert client.act(app, type_in("Name", "")).ok and app.text("Name") == ""


def test_options_that_differ_only_within_brackets_are_told_apart(desktop):
    app, client = desktop.served(
        "gtk3", [{"is": "choice:Plan", "options": ["Plan (A)", "Plan (B)"]}], ["button:Bill (1)"]
    )
    assert client.act(app, type_in("Plan", "Plan (B)")).ok and app.text("Plan") == "Plan (B)"
    assert "NOT_FOUND" in client.act(app, click("Bill (2)"))


def test_by_sight_a_password_that_is_typed_after_a_click_on_its_label_is_masked(desktop):
    app, client = desktop.served("tk", ["password:Password"])
    assert client.act(app, click("Password"), type_in("", "hunter2-secret")).ok
    logs = list(desktop.folder.rglob("runs/*.jsonl"))
    assert app.text("Password") == "hunter2-secret" and logs
    assert not any("hunter2" in log.read_text() for log in logs)


def test_by_sight_enter_follows_typing_in_a_field_with_no_label(desktop):
    app, client = desktop.served("tk", [{"is": "entry:", "id": "query"}])
    assert (
        result := client.act(app, {"do": "type", "ref": client.look(app).ref("entry"), "text": "ada", "enter": True})
    ).ok, result
    until(lambda: ["enter", "query"] in app.events())


def test_a_wait_takes_its_target_for_its_text_and_what_came_meanwhile_is_a_change(desktop):
    app, client = desktop.served("gtk3", ["label:Busy"])
    client.look(app)
    app.order("later", 1500, ["set", "Busy", "Finished"])
    result = client.act(app, {"do": "wait", "target": "Finished"})
    assert result.refs("Finished") and "Nothing changed" not in result, result


@pytest.mark.parametrize(
    ("widget", "advice"),
    [("check:News", "To use a check box, click it."), ("label:News", "A label can only be read.")],
)
def test_typing_into_what_is_no_field_says_how_to_use_it_and_does_nothing(desktop, widget, advice):
    app, client = desktop.served("gtk3", [widget])
    assert advice in client.act(app, type_in("News", "yes"))
    app.expect()
