"""Which controls an application shows, where they really are, and which of them become targets. No use of agent.py."""

import json
import re
import time
from dataclasses import dataclass

from common import HERE
from support.applications import pid_of
from support.desktop import SYSTEM_PYTHON
from support.runner import until

BUTTONS = ("push button", "toggle button", "link")
CAPTIONED = ("menu", "menu item", "check menu item", "radio menu item", "check box", "radio button", "page tab")
CAPTIONED += ("table cell", "table column header")
NARROWEST_LETTER = 5  # In logical pixels. A name that would not fit its control is not written on it.


@dataclass(eq=False)
class Control:
    name: str
    text: str  # What is written on it, if that has a letter or a digit.
    is_icon: bool
    box: tuple[int, int, int, int]  # In the screen's pixels.
    paths: set[str]  # Its own D-Bus path, and those of its parts.
    enabled: bool
    indexes: tuple[int, ...]
    in_bar: bool
    menu: "Control | None" = None

    def holds(self, x, y):
        left, top, width, height = self.box
        return left <= x < left + width and top <= y < top + height

    @property
    def centre(self):
        return self.box[0] + self.box[2] // 2, self.box[1] + self.box[3] // 2


def bare(name):
    return name.rstrip(".…:").replace("_", "").casefold()


def parts(node):
    return [node, *(part for child in node["children"] for part in parts(child))]


class Survey:
    """An application's controls, with each toolkit's known errors of position put right."""

    def __init__(self, app, scale):
        self.app, self.scale, self.pid = app, scale, pid_of(app)
        left, top, width, height = app.box
        left, top, width, height = left - 1, top - 1, width + 2, height + 2  # Logical pixels are rounded.
        self.controls = [
            one
            for one in until(self.read_if_steady, 120)
            if left <= one.box[0] <= left + width - one.box[2] and top <= one.box[1] <= top + height - one.box[3]
        ]

    def read_if_steady(self):
        """An application that is still starting has no controls yet, or more each time."""
        first = self.read()
        time.sleep(0.5)
        return first if [one.box for one in first] == [one.box for one in self.read()] else []

    def read(self, *indexes):
        nodes = json.loads(self.app.desktop.run(SYSTEM_PYTHON, HERE / "gi_controls.py", self.pid, *indexes) or "[]")
        origin = 0, 0
        if nodes and nodes[0]["toolkit"] == "GTK":  # GTK 4 counts from inside the window's border.
            left, top, width, _ = self.app.box
            border = (width - nodes[0]["box"][2] * self.scale) // 2
            origin = left + border, top + border
        return [one for node in nodes for one in self.within(node, None, indexes, self.scale, origin)]

    def within(self, node, parent, indexes, scale, origin):
        (x, y, width, height), role, indexes = node["box"], node["role"], (*indexes, node["index"])
        if role == "menu bar" and not height:  # LibreOffice has a second one, which is never drawn.
            return
        if role == "root pane":  # LibreOffice leaves the menu bar's height out, except in GTK's own widgets.
            origin = 0, (parent["box"][1] - y) * scale
        if role == "document web":  # Chromium's pages are in the screen's pixels.
            scale = 1
        left, top = (0, 0) if node["toolkit"] == "gtk" else origin
        labels = [part["name"] for part in parts(node) if part["role"] == "label"]
        name = labels[0] if labels and node["toolkit"] == "GTK" else node["name"]
        # GTK 4 names a nameless control after its class, and Chromium keeps renaming its tab.
        if role in (*BUTTONS, *CAPTIONED, "combo box") and name and not re.search("^Gtk|^Settings( -|$)", name):
            size, text = width * scale / self.scale, node["text"] or name
            fits = size >= NARROWEST_LETTER * len(text)
            is_written = fits and (role in CAPTIONED or (role in BUTTONS and width > 1.35 * height))
            yield Control(
                name=name,
                text=text if is_written and re.search(r"\w", text) else "",
                is_icon=role in BUTTONS and not is_written and size < 50,
                box=(left + x * scale, top + y * scale, width * scale, height * scale),
                paths={part["path"] for part in parts(node)},
                enabled=node["enabled"],
                indexes=indexes,
                in_bar=bool(parent) and parent["role"] == "menu bar",
            )
        for child in node["children"]:
            yield from self.within(child, node, indexes, scale, origin)

    def items(self, menu):
        """List the items of a menu that is open."""
        items = self.read(*menu.indexes)
        for item in items:
            item.menu = menu
        return items

    def add_menus(self, chance):
        """Add the items of the first menu and of one other, as they are once it is open."""
        bar = [one for one in self.controls if one.in_bar]
        for menu in bar and [bar[0], chance.choice(bar[1:])]:
            self.app.desktop.run("xdotool", "mousemove", *menu.centre, "click", 1)
            time.sleep(0.5)
            self.controls += self.items(menu)
            self.close_menus()

    def close_menus(self):
        self.app.desktop.run("xdotool", "key", "--delay", 50, "Escape", "Escape", "Escape")

    def twins(self, target):
        """List the other controls of the same name, in the same menu if it is in one."""
        others = (one for one in self.controls if one is not target and one.menu is target.menu)
        return [one for one in others if bare(one.name) == bare(target.name)]

    def is_similar(self, target):
        """Tell whether one name begins the other, as with Save and Save As, for some control beside it."""
        names = {bare(one.name) for one in self.controls if one.menu is target.menu} - {name := bare(target.name)}
        return any(name.startswith(other) or other.startswith(name) for other in names)

    def choose(self, fits, count, chance):
        """Draw targets from the enabled controls that fit: one with a similar name, one twin, then others."""
        pool = [one for one in self.controls if one.enabled and fits(one)]
        chance.shuffle(pool)
        hard = [*filter(self.is_similar, pool)][:1] + [*filter(self.twins, pool)][:1]
        return list(dict.fromkeys(hard + sorted(pool, key=lambda one: bool(self.twins(one)))))[:count]
