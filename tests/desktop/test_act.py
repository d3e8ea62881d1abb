"""What act does to real windows, judged by each application's own record."""

import pytest
from support.desktop import TOOLKITS, TREES, click, key, magenta, type_in
from support.runner import until

MENU = {"File": {"Open": None, "Export": {"As text": None, "As picture": None}}, "View": {"Zoom": None}}
TWINS = ["label:Alice", {"is": "button:Edit", "id": "first"}], ["label:Bob", {"is": "button:Edit", "id": "second"}]


@pytest.mark.parametrize("toolkit", TOOLKITS)
def test_a_batch_fills_in_a_form_and_says_what_changed(desktop, toolkit):
    save = {"is": "button:Save", "then": [["set", "Ready", "Stored"]]}
    app, client = desktop.served(toolkit, ["entry:Name"], ["check:Agree"], [save], ["label:Ready"], answer=True)
    seen = client.look(app)
    steps = type_in("Name", "Ada", enter=True), click(seen.ref("Agree")), click("Save")
    result = client.act(app, *steps)
    assert result.ok and result.refs('"Stored"'), result
    app.expect(["enter", "Name"], ["check", "Agree", True], ["click", "Save"])
    assert app.text("Name") == "Ada"


@pytest.mark.parametrize("toolkit", TOOLKITS)
def test_typing_replaces_a_fields_text_in_any_script_and_leaves_the_clipboard(desktop, toolkit):
    app, client = desktop.served(toolkit, [{"is": "entry:Name", "paint": True}], ["button:Save"])
    desktop.copy(kept := "the user's 剪贴板\n".encode())
    for text in ["--help <a> $HOME 'b' \\n", "你好，世界 É 🙂", ""]:
        at = {"target": "Name"} if toolkit in TREES else magenta(client.look(app).images[0], 0.9)
        result = client.act(app, {"do": "type", "text": text, **at})
        assert result.ok and app.text("Name") == text, result
        assert "verified" in result or toolkit not in TREES, "what a tree has is read back"
    assert desktop.paste() == kept


@pytest.mark.parametrize("toolkit", TOOLKITS)
def test_typing_with_no_element_adds_at_the_focus(desktop, toolkit):
    app, client = desktop.served(toolkit, ["entry:Name"], ["button:Save"])
    steps = type_in("", "-ab"), key("Backspace"), type_in("", "中文"), type_in("", "é"), key("shift+z"), key("Return")
    assert (result := client.act(app, click("Name"), *steps)).ok, result
    app.expect(["enter", "Name"])
    assert app.text("Name") == "-a中文éZ"


@pytest.mark.parametrize("kind", ["image/png", "text/uri-list"])
def test_a_clipboard_that_holds_no_text_is_put_back_too(desktop, kind):
    app, client = desktop.served("gtk3", ["entry:Name"])
    desktop.copy(data := b"\x89PNG\r\n\x1a\n\0\xff" if kind == "image/png" else b"file:///a.txt\r\n", kind)
    client.act(app, type_in("", "你好"))
    assert app.text("Name") == "你好"
    assert kind.encode() in desktop.paste("TARGETS") and desktop.paste(kind) == data


@pytest.mark.parametrize("toolkit", ["gtk3", "qt", "chromium"])
def test_a_slow_application_is_waited_for_and_nothing_is_typed_twice(desktop, toolkit):
    app, client = desktop.served(toolkit, [{"is": "entry:Name", "then": [["busy", 1]]}])
    desktop.copy(b"the user's")
    result = client.act(app, type_in("Name", "你好"))
    assert "verified" in result, result
    assert app.events() == [["text", "Name", "你好"]]


def test_a_slow_window_with_no_tree_is_not_pasted_the_users_clipboard(desktop):
    app, client = desktop.served("tk", ["entry:Name"])
    assert client.act(app, click("Name")).ok
    desktop.copy(b"the user's")
    app.order("later", 1, ["busy", 2.5])
    client.act(app, type_in("", "你好"))
    assert until(lambda: app.text("Name")) == "你好"


def test_text_that_the_field_changes_is_not_verified(desktop):
    app, client = desktop.served("qt", [{"is": "entry:Name", "then": [["set", "Name", "fixed"]]}], ["button:Save"])
    result = client.act(app, type_in("Name", "Ada"), click("Save"))
    assert "verified" not in result and "not_delivered" not in result and "fixed" in result
    app.expect()


@pytest.mark.parametrize("toolkit", ["gtk3", "gtk4", "qt", "tk"])
def test_a_menu_path_is_followed(desktop, toolkit):
    app, client = desktop.served(toolkit, *[["label:"]] * 5, menu=MENU)
    assert (result := client.act(app, click("File > Export > As picture"), click("View > Zoom"))).ok, result
    app.expect(["menu", "As picture"], ["menu", "Zoom"])


def test_a_wrong_menu_path_leaves_the_menus_usable(desktop):
    app, client = desktop.served("qt", ["list:3"], menu=MENU)
    assert "NOT_FOUND" in client.act(app, click("File > Nonsense"))
    assert (result := client.act(app, click("File > Open"))).ok, result
    app.expect(["menu", "Open"])


def test_every_pointer_step_arrives(desktop):
    app, client = desktop.served("gtk3", ["canvas"])

    def sent(do, **more):
        before, at = len(app.events()), magenta(client.look(app, image=True).images[0])
        assert (result := client.act(app, {"do": do, **at, **more}, intent="draw")).ok, result
        return app.events()[before:]

    assert [event[1:3] for event in sent("right_click")] == [["down", 3], ["up", 3]]
    assert [event[1] for event in sent("double_click")] == ["down", "up", "down", "double", "up"]
    assert [event[2] for event in sent("scroll", notches=4)] == ["down"] * 4
    assert [event[2] for event in sent("scroll", notches=-2)] == ["up"] * 2
    down, up = sent("drag", to="100,500")
    assert (down[1], up[1]) == ("down", "up")
    assert (down[3], up[3]) == pytest.approx((100, app.box[2] / 10 - 12), abs=2)


def test_keys_are_understood_however_they_are_spelt(desktop):
    app, client = desktop.served("gtk3", ["canvas"])
    spellings = {
        "Esc": "Escape",
        "Page_Down": "Page_Down",
        "F5": "F5",
        "Control+S": "s",
        "ctrl++": "plus",
        "/": "slash",
    }
    assert (result := client.act(app, *map(key, spellings))).ok, result
    assert [name for _, name in app.events("key") if not name.endswith("_L")] == list(spellings.values())
    unknown = client.act(app, key("ctrl+banana"))
    assert not unknown.ok and "not_delivered" in unknown


@pytest.mark.parametrize("toolkit", TREES)
def test_twins_work_by_ref_not_by_name_and_the_pointer_stays(desktop, toolkit):
    app, client = desktop.served(toolkit, *TWINS)
    pointer, seen = desktop.pointer(), client.look(app)
    result = client.act(app, click("Edit"))
    assert "AMBIGUOUS_TARGET" in result and "not_delivered" in result
    client.act(app, click(seen.ref("button", "Bob")), click(seen.ref("button", "Alice")))
    app.expect(["click", "second"], ["click", "first"])
    assert desktop.pointer() == pointer


@pytest.mark.parametrize("toolkit", TOOLKITS)
def test_a_ref_is_stale_once_its_name_or_its_row_has_changed(desktop, toolkit):
    app, client = desktop.served(toolkit, *TWINS, ["button:Start"])
    seen = client.look(app)
    app.order("set", "Bob", "Eve")
    app.order("set", "Start", "Stop")
    for ref in seen.ref('"Edit"', "Bob"), seen.ref('"Start"'):
        result = client.act(app, click(ref))
        assert "STALE_REF" in result and "not_delivered" in result, result
    client.act(app, click(seen.ref('"Edit"', "Alice")))
    app.expect(["click", "first"])


def test_a_ref_is_stale_when_its_twin_is_the_only_one_left_with_another_record(desktop):
    app, client = desktop.served("qt", *TWINS)
    alice = client.look(app).ref("button", "Alice")
    app.order("set", "Alice", "Bob")
    app.order("set", "second", "Add")
    assert "STALE_REF" in client.act(app, click(alice))
    app.expect()


def test_rows_are_told_apart_by_the_text_in_their_fields(desktop):
    rows = [[{"is": "entry:", "id": f"field{n}"}, {"is": "button:Edit", "id": f"button{n}"}] for n in (1, 2)]
    app, client = desktop.served("gtk3", *rows)
    app.order("set", "field1", "Alice")
    app.order("set", "field2", "Bob")
    second = client.look(app).refs('button "Edit"')[1]
    app.order("set", "field2", "Eve")
    assert "STALE_REF" in client.act(app, click(second))
    app.expect()


@pytest.mark.parametrize("toolkit", ["qt", "tk"])
def test_a_point_needs_a_look_and_is_stale_after_a_scroll_or_a_resize(desktop, toolkit):
    app, client = desktop.served(toolkit, ["list:100"])
    point = {"do": "click", "x": 100, "y": 400}
    assert "STALE_REF" in client.act(app, point, intent="pick a row")
    client.look(app, image=True)
    assert "STALE_REF" in client.act(app, point | {"x": 1200}, intent="pick a row")
    assert client.act(app, point | {"do": "scroll", "notches": 2}).ok
    assert "STALE_REF" in client.act(app, point, intent="pick a row")
    client.look(app, image=True)
    app.resize(600, 400)
    assert "STALE_REF" in client.act(app, point, intent="pick a row")
    app.expect()


def test_the_first_failure_stops_the_batch(desktop):
    app, client = desktop.served("gtk3", ["button:One", "button:Two"])
    result = client.act(app, click("One"), click("Missing"), click("Two"))
    first, second, *_ = result.splitlines()
    assert not result.ok and ": delivered" in first and "not_delivered" in second and "NOT_FOUND" in second
    app.expect(["click", "One"])


@pytest.mark.parametrize("toolkit", TREES)
def test_a_control_is_awaited_until_it_is_enabled(desktop, toolkit):
    start = {"is": "button:Start", "then": [["later", 1200, ["enable", "Next"]]]}
    app, client = desktop.served(toolkit, [start, {"is": "button:Next", "off": True}])
    assert (result := client.act(app, click("Start"), click("Next"))).ok, result
    app.expect(["click", "Start"], ["click", "Next"])


def test_a_control_that_stays_disabled_is_not_delivered(desktop):
    app, client = desktop.served("gtk3", ["button:Start", {"is": "button:Next", "off": True}])
    result = client.act(app, click("Next"))
    assert "not_delivered" in result and "disabled" in result


@pytest.mark.parametrize("toolkit", ["gtk3", "tk"])
def test_wait_holds_the_batch_until_text_shows_or_goes(desktop, toolkit):
    orders = [["later", 900, ["set", "Idle", "Working"]], ["later", 3000, ["set", "Idle", "Finished"]]]
    app, client = desktop.served(toolkit, [{"is": "button:Start", "then": orders}], ["label:Idle"])
    waits = {"do": "wait", "text": "Working"}, {"do": "wait", "text": "!Working", "target": "Anything"}
    result = client.act(app, click("Start"), *waits)
    assert result.ok and result.refs("Finished"), result


def test_a_wait_needs_no_look_before_it(desktop):
    app, client = desktop.served("gtk3", ["label:Ready"])
    result = client.act(app, {"do": "wait", "text": "Ready"})
    assert result.ok and "verified" in result, result


@pytest.mark.parametrize("toolkit", TOOLKITS)
def test_a_batch_goes_into_a_dialog_and_back(desktop, toolkit):
    opens = {"is": "button:Rename", "then": [["dialog", "Keep the old name too?", "Keep", "Cancel"]]}
    app, client = desktop.served(toolkit, [opens, "button:Next"])
    assert (result := client.act(app, click("Rename"), click("Keep"), click("Next"))).ok, result
    app.expect(["click", "Rename"], ["click", "Keep"], ["click", "Next"])


@pytest.mark.parametrize("toolkit", TOOLKITS)
def test_a_window_that_closes_in_mid_batch_stops_it(desktop, toolkit):
    behind = desktop.form("gtk3", ["entry:Name"])
    finish = {"is": "button:Finish", "then": [["quit"]]}
    app, client = desktop.served(toolkit, [finish], flags=["--window", behind.title])
    result = client.act(app, click("Finish"), type_in("", "stray"))
    first, second, *_ = result.splitlines()
    assert "not_delivered" not in first and "not_delivered" in second and "NOT_FOUND" in second, result
    assert app.events() == [["click", "Finish"]] and behind.events() == []


@pytest.mark.parametrize("toolkit", ["gtk3", "qt"])
def test_a_click_that_hangs_the_application_is_not_repeated(desktop, toolkit):
    app, client = desktop.served(toolkit, [{"is": "button:Compute", "then": [["busy", 4.5]]}])
    result = client.act(app, click("Compute"))
    assert "not_delivered" not in result and "verified" not in result
    app.order("busy", 0)
    assert client.look(app).refs("Compute")
    app.expect(["click", "Compute"])
