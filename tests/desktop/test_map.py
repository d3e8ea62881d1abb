"""The map is whole and short: what lies off screen or in a pop-up can be reached, and nothing is said twice."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import applications
from support.desktop import TREES, click, key, magenta, pixels, type_in
from support.everyday import Scene
from support.runner import needs

import agent


@pytest.mark.parametrize("toolkit", [*TREES, "new-gtk4"])
def test_what_is_below_the_fold_is_counted_found_and_scrolled_to_past_fields_that_the_wheel_would_change(
    desktop, toolkit
):
    app, client = desktop.served(toolkit, *([f"number:Count {n}"] for n in range(26)), ["button:Finish"])
    seen = client.look(app)
    assert "Finish" not in seen and re.search(r"\d+ or more are off screen", seen), seen
    found = client.look(app, find="Finish").ref("button", "off screen")
    result = client.act(app, click(found))
    assert result.ok and result.refs("Count 25"), result
    assert app.events() == [["click", "Finish"]]


@pytest.mark.parametrize("toolkit", ["gtk3", "qt", "new-gtk4"])
def test_a_row_far_down_a_list_is_scrolled_to(desktop, toolkit):
    app, client = desktop.served(toolkit, ["button:Refresh"], ["list:40"])
    found = client.look(app, find="Row 30")
    assert found.refs("off screen") or "Not all that is off screen could be searched" in found, found
    assert (result := client.act(app, click("Row 30"))).ok, result
    app.expect(["select", "Row 30"])


@pytest.mark.parametrize("toolkit", ["tk", "new-gtk4"])
def test_a_menu_that_hangs_below_its_window_is_read(desktop, toolkit):
    items = dict.fromkeys(["New", "Open", "Import", "Merge", "Sort", "Print...", "Export..."])
    app, client = desktop.served(toolkit, ["entry:Name"], menu={"File": items})
    assert (result := client.act(app, click("File > Export"), click("File > Print"))).ok, result
    app.expect(["menu", "Export..."], ["menu", "Print..."])


@pytest.mark.parametrize("toolkit", ["gtk3", "qt"])
def test_a_menu_closes_after_its_item_and_takes_no_click_that_is_meant_for_what_it_covers(desktop, toolkit):
    app, client = desktop.served(toolkit, ["button:Delete"], ["button:Save"], menu={"File": dict.fromkeys("ABCD")})
    assert (result := client.act(app, click("File > A"))).ok and not result.refs("menu item", '"B"'), result
    assert client.act(app, click("File"), click("Save")).ok
    app.expect(["menu", "A"], ["click", "Save"])


@pytest.mark.parametrize("toolkit", ["gtk3", "tk"])
def test_two_points_on_one_line_are_both_clicked(desktop, toolkit):
    app, client = desktop.served(toolkit, [{"is": "check:One", "paint": True}, "check:Two"])
    first = magenta(client.look(app, image=True).images[0])
    second = first | {"x": first["x"] + (170 if toolkit == "gtk3" else 260)}
    assert (result := client.act(app, {"do": "click", **first}, {"do": "click", **second})).ok, result
    app.expect(["check", "One", True], ["check", "Two", True])


def test_a_file_managers_places_are_listed_once_and_its_icons_too(desktop):
    with Scene(desktop, {"work/report.txt": ""}) as scene:
        app = scene.start("thunar", "work")
        seen = desktop.serve("--window", app.title).look(app)
    assert len(seen.refs('"File System"')) == len(seen.refs('"report.txt"')) == 1, seen


def test_a_keypads_keys_take_one_short_line_each(desktop):
    needs("galculator")
    app = applications.start(desktop, "galculator")
    seen = desktop.serve("--window", app.title).look(app)
    assert len(seen.refs('"7')) == 1 and max(map(len, seen.splitlines())) < 100, seen


def test_icons_are_not_read_as_ideographs_and_mnemonics_spoil_no_word(desktop):
    needs("featherpad")
    app = applications.start(desktop, "featherpad")
    no_bus = {"DBUS_SESSION_BUS_ADDRESS": f"unix:path={desktop.folder}/none"}
    client = desktop.serve("--yes", "--window", app.title, env=no_bus)
    seen = client.look(app) + client.act(app, key("alt+o"))
    assert not re.search("[\u2e80-\u9fff]", seen) and '"File"' in seen and "Eile" not in seen, seen


def test_signs_that_look_like_a_mnemonics_line_are_read(desktop):
    app, client = desktop.served("tk", ["label:total = 12"], ["label:my_notes.txt"])
    seen = client.look(app)
    assert seen.refs("total = 12") and seen.refs("my_notes.txt"), seen


def test_no_ref_is_written_over_a_check_box(desktop):
    app, client = desktop.served("gtk3", *([f"check:Option {n}"] for n in range(4)))
    picture = pixels(client.look(app, image=True).images[0]).astype(int)
    is_red = (picture[..., 2] - picture[..., 1] > 80)[:, 16:30]  # The columns in which the boxes are.
    assert not [row for row in is_red if row.any() and not row.all()], "only the frames' own lines cross them"


def test_a_dialog_that_a_click_opens_takes_keys_without_freezing(desktop):
    with Scene(desktop) as scene:
        app = scene.start("mousepad")
        client = desktop.serve("--yes", "--window", app.title)
        result = client.act(app, click("File > Save As"), key("escape"), type_in("", "still here"))
    assert result.refs("still here"), result


def test_a_ref_by_sight_never_passes_to_a_twin_that_takes_on_its_row():
    def refs(*neighbours):
        names = [name for neighbour in neighbours for name in ("Email", neighbour)]
        boxes = [agent.Box(x, y, 50, 16) for y in (10, 60) for x in (10, 90)]
        texts = [agent.Element("text", name, box) for name, box in zip(names, boxes)]
        found = observer.give_refs(agent.Element("window", "", agent.Box(0, 0, 200, 100), children=texts))
        return [element.ref for element in found if element.name == "Email"]

    observer = agent.Observer(None, None, None)
    first, second = refs("□ SMS", "SMS")
    assert refs("SMS", "□ SMS") == [first, second]
    assert first not in refs("Post", "SMS") and refs("Post", "Fax") != refs("Fax", "Post")[::-1]


def test_an_open_drop_down_is_listed_once_and_a_closed_one_not_at_all(desktop):
    for toolkit in ("gtk3", "qt"):
        app, client = desktop.served(toolkit, ["choice:Colour"], [{"is": "choice:Size", "options": ["Small", "Large"]}])
        opened = client.act(app, click("Size"))
        assert len(opened.refs('"Large"')) == 1 and not opened.refs("Dark green"), opened
        assert client.act(app, click("Large")).ok


def test_a_window_that_another_program_opens_meanwhile_is_told_of(desktop):
    app, client = desktop.served("gtk3", ["button:Browse"])
    client.look(app)
    with ThreadPoolExecutor() as pool:
        batch = pool.submit(client.act, app, click("Browse"), {"do": "wait", "text": "Chosen"})
        app.expect(["click", "Browse"])
        desktop.form("gtk3", ["label:Files"])
        app.order("set", "Browse", "Chosen")
    assert re.search(r"Opened: w\d+ .*not granted", batch.result()), batch.result()
