"""The review page, as Chromium reads it."""

import base64
import os
import re
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import cv2
import numpy
import pytest
from support.desktop import click, type_in
from support.mcp_peers import Mock, configure
from support.person import ALLOW, act, look, reply
from support.runner import clean_environment, finish, needs, posix_only, until
from support.server import call, calls, error


def markup(field):
    return f"</pre></h2><x-{field} a='&amp;'><img src=x onerror=alert(1)><script>{{0}}</script><!--"


class Page(HTMLParser):
    """The text, tags and attributes of a run's review page, after Chromium has loaded it."""

    def __init__(self, deskhand, run="last"):
        super().__init__()
        needs("chromium")
        done = deskhand.run("--review", run)
        assert done.returncode == 0, done.stderr
        self.path, self.text, self.tags, self.attributes = Path(done.stdout.strip()), "", set(), []
        flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --no-proxy-server --dump-dom"
        own = [f"--user-data-dir={deskhand.project.parent / 'browser'}", "--host-resolver-rules=MAP * ~NOTFOUND"]
        self.screenshot = deskhand.project.parent / "page.png"
        own += [f"--screenshot={self.screenshot}", "--disable-lcd-text"]
        command = ["chromium", *flags.split(), *own, self.path.as_uri()]
        self.feed(subprocess.run(command, env=clean_environment(), capture_output=True, timeout=120).stdout.decode())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.text += data

    def assert_inert(self):
        assert not [tag for tag in self.tags if tag.startswith("x-") or tag in ("script", "link", "iframe")]
        assert not [name for name, _ in self.attributes if name.startswith("on")]
        assert all(value.startswith(("data:", "#")) for name, value in self.attributes if name in ("src", "href"))

    def pictures(self):
        files = [base64.b64decode(value.split(",")[1]) for name, value in self.attributes if name == "src"]
        return [cv2.imdecode(numpy.frombuffer(data, "uint8"), cv2.IMREAD_COLOR).astype(int) for data in files]


def test_the_page_has_the_task_and_each_call_with_its_diff_result_approver_time_and_tokens(deskhand):
    deskhand.file("a.txt", "old line\n")
    script = [
        call("read_file", path="a.txt"),
        call("edit_file", path="a.txt", old="old", new="new"),
        call("shell", command="echo $((6*7))x"),
        call("shell", command="rm a.txt"),
        "All done.",
    ]
    child = deskhand.terminal("Mend 那个 file", script=script)
    for answer in ("", "", "keep it"):
        reply(child, ALLOW, answer)
    assert finish(child) == 0
    text = Page(deskhand).text
    assert all(part in text for part in ("Mend 那个 file", "-old line", "+new line", "42x", "keep it", "All done."))
    numbered = re.findall(r"(?i)call (\d).*?(read_file|edit_file|shell)", text)
    assert numbered == [("1", "read_file"), ("2", "edit_file"), ("3", "shell"), ("4", "shell")]
    assert len(re.findall(r"by\W+(the )?user", text)) == 2 and "DENIED" in text
    assert len(re.findall(r"\d s\b|seconds", text)) >= 4 and re.search(r"tokens.{,20}100|100 tokens", text)


@posix_only
def test_markup_from_the_user_the_model_and_the_tools_stays_text(deskhand):
    deskhand.file("a.txt", markup("file"))
    script = [
        call("read_file", path="a.txt"),
        call("write_file", path="<x-path>.txt", content=markup("content")),
        call("shell", command=f'echo "{markup("command")}"'),
        call("mock__echo", **{"<x-key>": markup("mcp")}),
        calls(("<x-tool>", {})),
        markup("answer"),
    ]
    assert deskhand.run(*configure(deskhand, mock=Mock(deskhand).entry), markup("task"), script=script).returncode == 0
    deskhand.run("--resume", "last", "go on", script=[error(400, "<x-error>")])
    page = Page(deskhand, deskhand.log.rename(deskhand.log.with_name("<x-name>.jsonl")))
    page.assert_inert()
    assert all(markup(field) in page.text for field in ("task", "file", "content", "command", "mcp", "answer"))
    assert all(f"<x-{field}>" in page.text for field in ("path", "key", "tool", "error"))


def test_a_gui_step_shows_its_window_with_the_target_marked_and_a_windows_markup_stays_text(deskhand, desktop):
    deskhand.env |= desktop.variables
    rows = [f"label:{markup('label')}"], ["entry:Name"], [{"is": "button:<x-button>", "paint": True}]
    app = desktop.form("gtk3", *rows, title="<x-title>")
    steps = type_in("Name", markup("typed")), click("<x-button>")
    deskhand.do(look(app), act(app, *steps, intent="<x-intent>"), flags=["--yes", "--window", app.title])
    (page := Page(deskhand)).assert_inert()
    assert all(f"<x-{field}" in page.text for field in ("label", "title", "button", "typed", "intent"))
    _, clicked = page.pictures()
    blue, green, red = clicked.transpose(2, 0, 1)
    button = numpy.argwhere((red > 200) & (blue > 200) & (green < 60))
    mark = numpy.argwhere((red - green > 50) & (red - blue > 50))
    assert clicked.shape[1::-1] == app.box[2:]
    margins = numpy.concatenate([button.min(0) - mark.min(0), mark.max(0) - button.max(0)])
    assert margins.min() > -3 and margins.max() < 24  # The box goes round it, and its ref may stand beside the box.


@pytest.mark.parametrize("is_diff", [True, False])
def test_a_diff_is_coloured_and_a_list_that_looks_like_one_is_not(deskhand, is_diff):
    deskhand.file("list.md", "- milk\n+ eggs\n")
    deskhand.do(call("write_file", path="list.md", content="tea") if is_diff else call("read_file", path="list.md"))
    _, green, red = cv2.imread(str(Page(deskhand).screenshot)).astype(int).transpose(2, 0, 1)
    assert (red - green > 100).any() == (green - red > 60).any() == is_diff


def test_at_a_terminal_it_asks_which_call_went_wrong_and_keeps_the_note(deskhand):
    deskhand.do(call("read_file", path="."), call("search", pattern="x"))
    child = deskhand.terminal("--review", "last")
    reply(child, "went wrong", "2")
    reply(child, "Why", markup("note"))
    assert finish(child) == 0
    assert [(note["call"], note["text"]) for note in deskhand.events("note")] == [(2, markup("note"))]
    (page := Page(deskhand)).assert_inert()
    assert markup("note") in page.text


def test_the_page_is_opened_where_there_is_a_desktop(deskhand, desktop):
    deskhand.do(call("read_file", path="."))
    (browser := deskhand.file("browser", '#!/bin/sh\necho "$1" > draft && mv draft opened\n')).chmod(0o700)
    deskhand.env |= desktop.variables | {"BROWSER": str(browser)}
    child = deskhand.terminal("--review", "last")
    until((opened := deskhand.project / "opened").exists)
    reply(child, "went wrong", "")
    assert finish(child) == 0 and not deskhand.events("note")
    assert opened.read_text().strip() == next(deskhand.home.rglob("*.html")).as_uri()


@pytest.fixture
def pictured(deskhand):
    """A run that has kept one picture."""
    deskhand.file("a.png", cv2.imencode(".png", numpy.zeros((8, 8, 3), "uint8"))[1].tobytes())
    deskhand.do(call("read_file", path="a.png"), call("write_file", path="a.png", content="gone"))
    [picture] = deskhand.home.glob("pictures/*")
    return picture


@posix_only
def test_pictures_and_pages_are_private(deskhand, pictured):
    page = Path(deskhand.run("--review", "last").stdout.strip())
    assert [path.parent.stat().st_mode & 0o077 for path in (pictured, page)] == [0, 0]


def test_the_oldest_pictures_go_past_200_mb_while_logs_and_undo_copies_stay(deskhand, pictured):
    lasting = [log := deskhand.log, *deskhand.home.glob("undo/*")]
    for path in [pictured, *lasting]:
        os.utime(path, (1, 1))
    for age in (1, 2, 3):
        with (path := pictured.with_name(f"aged{age}")).open("wb") as file:
            file.truncate(90 * 2**20)
        os.utime(path, (1000 - age, 1000 - age))
    deskhand.do()
    assert sorted(path.name for path in pictured.parent.iterdir()) == ["aged1", "aged2"]
    assert len(lasting) == 2 and all(path.exists() for path in lasting)
    assert deskhand.run("--review", log).returncode == 0
