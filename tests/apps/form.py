"""What the test applications share: a form described in JSON, a record of what happened, and a line for orders.

    /usr/bin/python3 tests/apps/qt_form.py RECORD_FILE '{"title": "T", "rows": [["button:Save"]], "menu": {}}'

A widget is "kind:text", or {"is": "kind:text"} with any of: "id" (the text unless told), "then" (orders to follow when
it is used), "off" (disabled) and "paint" (magenta, to be found in a screenshot). The kinds are label, button, entry,
password, number, choice (a drop-down of its "options"), check, list (the text is the number of rows) and canvas, and in
Chromium date and time. A field's text is its label. A form of more than 25 rows scrolls, except in Tk.
In GTK 4, a drop-down with "deaf" ignores the first click.
In Tk, a widget with "fill" takes up the whole window, and a canvas that is set draws a line.

The record has one JSON list on each line:
    ["click", id]   ["text", id, value]   ["enter", id]   ["check", id, on]   ["menu", item]   ["select", row]
    ["mouse", "down" | "up" | "double" | "wheel", button or direction, x, y]   ["key", name]   ["obeyed"]

Orders come from "then", or as JSON lines on standard input:
    ["set", id, text]   ["enable", id]   ["dialog", text, button, ...]   ["later", milliseconds, order]
    ["busy", seconds]   ["quit"]
"""

import json
import os
import sys
import time
from types import SimpleNamespace

LABELLED = "entry", "password", "number", "choice"


class Form:
    """A toolkit adds set, enable, dialog and after."""

    def __init__(self):
        self.path, self.spec = sys.argv[1], json.loads(sys.argv[2])
        self.title, self.menu, self.widgets = self.spec["title"], self.spec.get("menu", {}), {}
        self.rows = [[described(widget) for widget in row] for row in self.spec["rows"]]
        self.scrolls = len(self.rows) > 25

    def record(self, *event):
        with open(self.path, "a") as file:
            print(json.dumps(event), file=file)

    def used(self, widget, event, *details):
        self.record(event, widget.id, *details)
        for order in widget.then:
            self.obey(order)

    def obey(self, order):
        getattr(self, order[0])(*order[1:])

    def take_order(self, *_):
        self.obey(json.loads(sys.stdin.readline() or '["quit"]'))
        self.record("obeyed")
        return True

    def later(self, milliseconds, order):
        self.after(milliseconds, lambda: self.obey(order))

    def busy(self, seconds):
        time.sleep(seconds)

    def quit(self):
        os._exit(0)


def described(widget):
    given = {"is": widget} if isinstance(widget, str) else dict(widget)
    kind, _, text = given.pop("is").partition(":")
    usual = {"kind": kind, "text": text, "id": text or kind, "then": [], "off": False, "paint": kind == "canvas"}
    usual |= {"fill": False, "deaf": False, "options": ["Red", "Green", "Dark green", "Blue"]}
    return SimpleNamespace(**usual | given)
