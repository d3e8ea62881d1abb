"""What look shows of real windows, in text and in pictures."""

import os
import re
import shutil
import signal
import time

import pytest
from support.desktop import TOOLKITS, TREES, click, key, magenta, pixels, type_in
from support.runner import until


def in_order(text, *words):
    places = [text.find(word) for word in words]
    return -1 not in places and places == sorted(places)


@pytest.mark.parametrize("toolkit", TREES)
def test_the_map_has_controls_labels_values_and_states_in_reading_order(desktop, toolkit):
    rows = ["label:订单总额 80"], ["entry:Name"], ["check:Agree", "button:Save", {"is": "button:Undo", "off": True}]
    app, client = desktop.served(toolkit, *rows)
    app.order("set", "Name", "Ada")
    seen = client.look(app)
    assert in_order(seen, '"订单总额 80"', 'entry "Name" = "Ada"', '"Agree"', 'button "Save"', 'button "Undo"'), seen
    assert seen.refs("Undo", "disabled") and not seen.refs("Save", "disabled") and not seen.refs("checked")
    assert len(seen.refs('"Save"')) == 1, "a button's own label takes no second line"
    assert not seen.images
    assert client.look(app) == seen, "refs are stable"
    client.act(app, click("Agree"))
    assert client.look(app).refs("Agree", "checked")


def test_a_window_with_no_tree_is_read_by_ocr_and_the_text_comes_before_the_image(desktop):
    app, client = desktop.served("tk", ["label:Total 12"], ["label:保存文件"], ["button:Apply", "button:Cancel"])
    seen = client.look(app)
    assert in_order(seen, '"Total 12"', '"保存文件"', '"Apply"', '"Cancel"'), seen
    assert [part["type"] for part in seen.content] == ["text", "image"]


def test_ocr_does_not_take_the_edges_of_buttons_for_letters(desktop):
    names = ["Edit", "Open", "Save", "Print", "Help", "Next", "Back", "Apply"]
    app, client = desktop.served("tk", *([f"label:Item {n + 20}", f"button:{name}"] for n, name in enumerate(names)))
    seen = client.look(app)
    assert [name for name in names if not seen.refs(f'"{name}"')] == [], seen
    assert "unsure" not in seen


def test_a_control_with_no_text_gets_a_numbered_box_that_can_be_clicked(desktop):
    app, client = desktop.served("tk", ["label:Drawing"], ["canvas"])
    [box] = client.look(app).refs("box")
    assert client.act(app, click(box), intent="choose the colour").ok
    [(_, _, button, x, y)] = until(app.events)
    assert (button, x, y) == pytest.approx((1, 100, 50), abs=1.9)


def test_a_box_is_stale_once_another_icon_stands_in_its_place(desktop):
    app, client = desktop.served("tk", ["label:Drawing"], ["canvas"])
    app.order("set", "canvas", "0 0 200 100")
    before = client.look(app).refs("box")
    app.order("set", "canvas", "0 100 200 0")
    assert before and all("STALE_REF" in client.act(app, click(box), intent="choose the colour") for box in before)
    app.expect()


def test_the_picture_is_of_the_window_alone_and_at_most_1280_wide(desktop):
    app, client = desktop.served("gtk3", ["button:Save"])
    app.resize(1800, 600)
    app.move(20, 40)
    desktop.form("tk", ["canvas"]).move(600, 200)
    [image] = client.look(app, image=True).images
    assert pixels(image).shape[:2] == pytest.approx((427, 1280), abs=1)
    assert magenta(image) is None


@pytest.mark.parametrize("toolkit", TOOLKITS)
def test_a_password_is_typed_but_never_read_or_logged(desktop, toolkit):
    app, client = desktop.served(toolkit, ["password:Password"], ["button:Next"])
    app.order("set", "Password", "old-secret" if toolkit in TREES else "")  # By sight there would be only stars.
    seen = client.look(app, image=True)
    typed = client.act(app, type_in("Password", "new-secret"))
    assert typed.ok and "verified" not in typed, typed
    until(lambda: app.text("Password") == "new-secret")
    assert not re.search("(old|new)-secret", seen + client.look(app) + client.log())


@pytest.mark.parametrize("toolkit", TREES)
def test_of_ten_thousand_rows_only_those_that_show_are_read(desktop, toolkit):
    app, client = desktop.served(toolkit, ["button:Refresh"], ["list:10000"])
    seen = until(lambda: (map := client.look(app)).refs("Row 9") and map, 60)  # A browser builds its tree slowly.
    rows = [int(number) for number in re.findall(r'(?m)^e\d+ [a-z ]+ "Row (\d+)"', seen)]
    assert 8 <= len(rows) <= 20 and rows == list(range(len(rows))), seen
    assert "incomplete" not in seen
    client.act(app, click("Row 5"))
    app.expect(["select", "Row 5"])


@pytest.mark.parametrize("toolkit", TREES)
def test_rows_that_were_scrolled_out_of_view_leave_the_map(desktop, toolkit):
    app, client = desktop.served(toolkit, ["button:Refresh"], ["list:2500"])
    assert client.act(app, {"do": "scroll", "target": "Row 3", "notches": 10}).ok
    seen = client.look(app, image=True)
    rows = [int(number) for number in re.findall(r'(?m)^e\d+ [a-z ]+ "Row (\d+)"', seen)]
    assert 8 <= len(rows) <= 20 and rows[0] > 3 and rows == sorted(rows), seen
    client.act(app, click(f"Row {rows[4]}"))
    app.expect(["select", f"Row {rows[4]}"])


def test_a_large_map_is_shallow_and_opens_by_root_or_find(desktop):
    app, client = desktop.served("gtk3", *([f"button:{row}-{column}" for column in range(20)] for row in range(20)))
    seen = client.look(app)
    assert len(seen.refs()) <= 300 and "incomplete" in seen
    opened = [re.findall(r'button "(.*?)"', client.look(app, root=ref)) for ref in seen.refs("(20 ")[-2:]]
    assert opened == [[f"{row}-{column}" for column in range(20)] for row in (18, 19)], seen
    found = client.look(app, find="19-19")
    assert len(found.refs()) == 1
    client.act(app, click(found.ref()))
    app.expect(["click", "19-19"])
    assert "NOT_FOUND" in client.look(app, find="no such words")
    assert not client.look(app, root="e99999").refs()


@pytest.mark.parametrize("toolkit", ["gtk3", "qt"])
def test_a_frozen_application_is_given_up_on_and_holds_up_no_other(desktop, toolkit):
    other = desktop.form("gtk3", ["button:Save"])
    app, client = desktop.served(toolkit, ["button:Save"], flags=["--window", other.title])
    client.look(app, image=True)
    app.process.send_signal(signal.SIGSTOP)
    started = time.monotonic()
    assert "UNRESPONSIVE" in client.look(app)
    assert time.monotonic() - started < 5
    assert client.look(other).refs('button "Save"')
    refused = client.act(app, click("Save"))
    assert "UNRESPONSIVE" in refused and "not_delivered" in refused
    app.process.send_signal(signal.SIGCONT)
    assert client.look(app).refs('button "Save"')
    app.expect()


def test_a_name_found_by_sight_is_not_taken_for_one_that_differs_in_a_digit(desktop):
    app, client = desktop.served("tk", ["button:Invoice 1001"])
    client.act(app, click("Invoice 1001"))
    app.order("set", "Invoice 1001", "Invoice 1007")
    assert "NOT_FOUND" in client.act(app, click("Invoice 1001"))
    app.expect(["click", "Invoice 1001"])


@pytest.mark.parametrize(
    ("program", "toolkit", "step"),
    [("xdotool", "gtk3", key("a")), ("xclip", "gtk3", type_in("", "你好"))],
)
def test_a_missing_program_is_named_with_its_install_command(desktop, tmp_path, program, toolkit, step):
    for other in {"xdotool", "xclip"} - {program}:
        os.symlink(shutil.which(other), tmp_path / other)
    app, client = desktop.served(toolkit, ["entry:Name"], env={"PATH": str(tmp_path)})
    result = client.act(app, step)
    assert not result.ok and f"apt install {program}" in result
    assert not app.events()
