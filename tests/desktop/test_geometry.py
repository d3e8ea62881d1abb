"""Clicks land where they were meant to, wherever the window is and however it is scaled."""

import random

import pytest
from support.desktop import TOOLKITS, Desktop, click, magenta
from support.runner import needs, until

ROWS = ["button:One", "button:Two"], ["canvas"]


def click_canvas(client, app, at):
    """Click a point, and return where the canvas felt it."""
    before = len(app.events("mouse"))
    assert (result := client.act(app, {"do": "click", **at}, intent="draw")).ok, result
    return until(lambda: app.events("mouse")[before:], 5)[0][3:]


def assert_both_kinds_of_click_land(client, app):
    assert click_canvas(client, app, magenta(client.look(app, image=True).images[0])) == pytest.approx([100, 50], abs=3)
    # No accessibility action stands for a double click, so this goes by the element's box.
    assert (result := client.act(app, {"do": "double_click", "target": "Two"})).ok, result
    assert {name for _, name in until(lambda: app.events("click"), 5)} == {"Two"}


@pytest.mark.parametrize("toolkit", TOOLKITS)
def test_clicks_land_on_a_moved_a_covered_and_a_minimised_window(desktop, toolkit):
    cover = desktop.form("gtk3", ["canvas"])
    cover.resize(900, 700)
    cover.move(20, 60)
    app, client = desktop.served(toolkit, *ROWS)
    seen = client.look(app, image=True)
    at, two = magenta(seen.images[0]), {"do": "double_click", "ref": seen.ref('"Two"')}
    app.move(1100, 500)
    for disturb in (lambda: app.move(140, 160)), cover.activate, app.minimise:
        disturb()
        client.look(app, image=True)
        disturb()
        assert click_canvas(client, app, at) == pytest.approx([100, 50], abs=3)
        disturb()
        before = len(app.events("click"))
        assert (result := client.act(app, two)).ok, result
        assert app.events("click")[before:][:1] == [["click", "Two"]]
    assert cover.events() == []


def test_a_point_follows_its_window_when_that_moves(desktop):
    app, client = desktop.served("tk", *ROWS)
    at = magenta(client.look(app, image=True).images[0])
    app.move(77, 333)
    assert click_canvas(client, app, at) == pytest.approx([100, 50], abs=3)


@pytest.mark.parametrize("toolkit", ["gtk3", "gtk4", "qt", "chromium"])
def test_clicks_land_at_double_scale(desktop, toolkit):
    app = desktop.form(toolkit, *ROWS, scale=2)
    app.move(300, 60)
    assert app.box[2] >= 840
    assert_both_kinds_of_click_land(desktop.serve("--yes", "--window", app.title), app)


def test_clicks_land_on_a_second_monitor():
    needs("xrandr")
    with Desktop("2560x900") as desktop:
        desktop.run("xrandr", "--setmonitor", "left", "1280/340x900/240+0+0", "screen")
        desktop.run("xrandr", "--setmonitor", "right", "1280/340x720/190+1280+100", "none")
        assert "Monitors: 2" in desktop.run("xrandr", "--listmonitors")
        for toolkit in "gtk3", "qt", "tk":
            app, client = desktop.served(toolkit, *ROWS)
            app.move(1700, 300)
            assert app.box[0] > 1280
            assert_both_kinds_of_click_land(client, app)


def test_clicks_land_on_a_window_that_is_partly_off_the_screen(desktop):
    app, client = desktop.served("gtk3", *ROWS)
    for place in (1650, 300), (-10, 300):
        app.move(*place)
        assert_both_kinds_of_click_land(client, app)


def test_a_window_that_is_wholly_off_the_screen_is_still_worked_by_its_tree(desktop):
    app, client = desktop.served("gtk3", *ROWS)
    frame = desktop.run("xwininfo", "-children", "-id", app.id).split("Parent window id:")[1].split()[0]
    # The window manager would keep the window in view, so its frame is moved behind its back.
    desktop.run("xdotool", "set_window", "--overrideredirect", 1, frame, "windowmove", frame, 2500, 1300)
    until(lambda: app.box[0] >= 2500)
    assert (result := client.act(app, click("Two"))).ok, result
    app.expect(["click", "Two"])


def test_a_window_that_stays_on_top_is_neither_clicked_nor_photographed(desktop):
    app, client = desktop.served("tk", ["button:Apply"], ["label:"], ["label:"])
    apply = client.look(app).ref("Apply")
    cover = desktop.form("gtk3", ["canvas"])
    cover.move(app.box[0] - 30, app.box[1] - 40)
    cover.keep_above()
    assert magenta(client.look(app, image=True).images[0]) is None
    assert "not_delivered" in client.act(app, click(apply))
    cover.expect()
    app.expect()


@pytest.mark.parametrize("seed", range(3))
def test_any_point_of_the_picture_is_that_point_of_the_window(desktop, seed):
    """Windows of random size and place, some wide enough to be scaled down, filled by a canvas."""
    chance = random.Random(seed)
    app, client = desktop.served("tk", [{"is": "canvas", "fill": True}])
    for width in chance.randint(420, 1280), chance.randint(1281, 1880):
        height = chance.randint(100, 500)
        app.resize(width, height)
        app.move(chance.randint(5, 1910 - width), chance.randint(30, 1000 - height))
        client.look(app, image=True)
        points = [(chance.uniform(0, 1000), chance.uniform(0, 1000)), chance.choice([(0, 0), (1000, 1000), (0, 1000)])]
        for x, y in points:
            felt = click_canvas(client, app, {"x": x, "y": y})
            assert felt == pytest.approx([x * width / 1000, y * height / 1000], abs=1.5)
