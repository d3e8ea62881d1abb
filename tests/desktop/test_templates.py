"""A target that was found by sight is found again by its picture, if exactly one place fits."""

import re

import cv2
import numpy
import pytest
from support.desktop import click
from support.person import act, look
from support.runner import until

import agent

SLASH, BACKSLASH = "20 80 180 20", "20 20 180 80"


def written(*words):
    picture = numpy.full((40 * len(words) + 20, 300, 3), 255, "uint8")
    for row, word in enumerate(words):
        cv2.putText(picture, word, (30, 40 * row + 40), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (0, 0, 0))
    return picture


@pytest.mark.parametrize(
    ("words", "rows"),
    [(["Open", "Item 1001"], [1]), (["Item 1007"], []), (["Item 1001 A"], []), (["Item 1001", "Item 1001"], [0, 1])],
)
def test_a_picture_fits_only_where_just_the_same_is_drawn(words, rows):
    (width, _), _ = cv2.getTextSize("Item 1001", cv2.FONT_HERSHEY_SIMPLEX, 0.6, 1)
    template = agent.template_of(written("Item 1001"), agent.Box(28, 22, width + 4, 24))
    assert sorted(place.y // 40 for place in agent.places_of(template, written(*words))) == rows


def test_a_word_that_now_shows_twice_is_not_clicked_by_its_picture(desktop):
    app, client = desktop.served("tk", ["label:Alice", "button:Edit"], ["label:Bob", "button:View"])
    client.look(app)
    app.order("set", "View", "Edit")
    assert "AMBIGUOUS_TARGET" in client.act(app, click("Edit"))
    app.expect()


def test_replay_finds_an_unnamed_icon_where_it_has_moved_and_refuses_two_or_none(deskhand, desktop):
    deskhand.env |= desktop.variables
    app = desktop.form("tk", ["label:Tools"], [{"is": "canvas", "id": name} for name in ("left", "right")])

    def draw(left, right):
        app.order("set", "left", left)
        app.order("set", "right", right)

    def click_first_box(request):
        return act(app, click(re.search(r"(?m)^(e\d+) box", deskhand.server.results[0])[1]), intent="pick the pen")

    draw(SLASH, BACKSLASH)
    deskhand.do(look(app), click_first_box, flags=["--yes", "--window", app.title])
    replay = "--yes", "--window", app.title, "--replay", deskhand.log
    first = desktop.pointer()
    for icons, code in [((SLASH, SLASH), "AMBIGUOUS_TARGET"), ((BACKSLASH, BACKSLASH), "NOT_FOUND")]:
        draw(*icons)
        assert code in deskhand.run(*replay).stderr
    draw(BACKSLASH, SLASH)
    done = deskhand.run(*replay)
    assert done.returncode == 0, done.stderr
    until(lambda: len(app.events("mouse")) == 2)
    assert desktop.pointer()[0] - first[0] == pytest.approx(228, abs=3), "one canvas further to the right"


def test_small_text_is_read_in_each_corner_of_a_4k_window():
    picture = numpy.full((2160, 3840, 3), 255, "uint8")
    places = {"Search": (60, 30), "Window": (3700, 30), "Status": (60, 2130), "Ready": (3700, 2130)}
    for word, place in places.items():
        cv2.putText(picture, word, place, cv2.FONT_HERSHEY_SIMPLEX, 0.45, (0, 0, 0))
    found = {element.name: element.box for element in agent.elements_in(picture, agent.Ocr(None))}
    assert all(found[word].holds((x + 10, y - 4)) for word, (x, y) in places.items()), found
