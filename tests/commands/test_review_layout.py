"""The review page is one that people would show to a colleague, by day and by night."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image
from support.browser import laid_out
from support.mcp_peers import Mock, configure
from support.runner import Runner, posix_only
from support.server import ScriptedServer, call, calls, edit, error, read, shell, write

pytestmark = posix_only


@pytest.fixture(scope="module")
def review(tmp_path_factory):
    """One varied run, its page's source, and that page by day and by night."""
    with ScriptedServer() as server:
        deskhand = Runner(folder := tmp_path_factory.mktemp("review"), server)
        deskhand.file("a.py", "from words import *\nfirst\nsecond\nthird\n")
        Image.new("RGB", (1200, 40), "blue").save(deskhand.project / "dot.png")
        script = [edit("a.py", "second", "draft"), edit("a.py", "draft", "final"), write("b.txt", "x" * 500 + "\n")]
        script += [shell("seq -f 'row %g' 60"), shell("echo short$((1+1))"), read("dot.png"), "", calls(("fly", {}))]
        script += [call("mock__echo", options={"deep": [1, None]}), shell("touch by_command")]
        flags = configure(deskhand, mock=Mock(deskhand, replies={"tools/call": {"result": {"content": []}}}).entry)
        assert deskhand.run(*flags, "Tidy a.py up", script=[*script, "All tidy."]).returncode == 0
        deskhand.file("a.py", "changed by the user afterwards\n")
        path = Path(deskhand.run("--review", "last").stdout.strip())
    return SimpleNamespace(
        source=path.read_text("utf-8"), day=laid_out(path, folder), night=laid_out(path, folder, True)
    )


def contrast(*colours):
    def luminance(colour):
        linear = [part / 3294 if part < 11 else ((part / 255 + 0.055) / 1.055) ** 2.4 for part in colour]
        return sum(weight * part for weight, part in zip((0.2126, 0.7152, 0.0722), linear))

    dark, light = sorted(map(luminance, colours))
    return (light + 0.05) / (dark + 0.05)


def call_cards(page):
    return [card for card in page.cards if card["text"].startswith("Call")]


def test_the_top_has_the_task_the_outcome_the_time_and_the_tokens(review):
    top = review.day.visible.partition("Changes")[0]
    assert top.startswith("Tidy a.py up") and "Done" in top
    assert re.search(r"\d s\b", top) and "1,100 tokens in, 110 out" in top


def test_then_comes_the_whole_diff_as_the_run_left_it(review):
    top = review.day.visible.partition(review.day.cards[0]["text"])[0]
    assert "first\n-second\n+final\n third" in top and "b.txt" in top and "by_command" in top
    assert "draft" not in top and "afterwards" not in top


def test_each_call_has_one_card_with_its_approval_result_and_picture(review):
    cards = call_cards(review.day)
    assert [card["pictures"] for card in cards] == [0, 0, 0, 0, 0, 1, 0, 0, 0]
    assert "approved by --yes" in cards[4]["text"] and "short2" in cards[4]["text"]
    assert "+draft" in cards[0]["text"] and "no tool" in cards[6]["text"]


def test_long_output_is_folded(review):
    assert "row 30" not in review.day.visible and "row 30" in review.day.unfolded


def test_nothing_is_empty(review):
    assert review.day.empty == [] and all("\n" in card["text"].strip() for card in review.day.cards)


def test_there_are_no_raw_dicts(review):
    assert re.findall(r"""\{['"].*""", review.day.unfolded) == []


def test_it_is_legible_in_light_and_in_dark_mode_and_never_scrolls_sideways(review):
    assert min(review.day.ground) > 200 and max(review.night.ground) < 60
    for page in (review.day, review.night):
        assert min(contrast(ink, page.ground) for ink in page.inks) >= 4.5 and not page.is_too_wide


def test_it_is_one_file_with_no_script(review):
    assert not re.search(r"""<script|<link|url\(|src=(?!["']?data:)""", review.source)


def test_a_run_that_failed_says_so_at_the_top_in_plain_words(deskhand, tmp_path):
    deskhand.run("the task", script=[error(400, "the model has gone home")])
    page = laid_out(Path(deskhand.run("--review", "last").stdout.strip()), tmp_path)
    assert re.search("Failed.*the model has gone home", page.visible) and "{'" not in page.visible
