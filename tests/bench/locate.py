"""How often a click reaches the control that was meant, in real applications, through --serve-mcp.

    python tests/bench/locate.py [PART...] [--each N] [--seed N] [--agent FILE]

A part is a tier, an application or a setting; `forms` is the test forms alone. Each application is shown in each
setting, and targets are drawn by the seed from its own account of its controls (targets.py). A press is noted on its
way and held back (presses.py). It is right if it was for the target or inside it, and refused if there was none.

tree      By name or menu path. For a twin, the refs of that name are tried: one must reach it, and all only namesakes.
ocr       The same, by the text on the control, with no session bus for the agent.
contours  Buttons with only an icon, with no bus. The numbered picture must have a box on the button, and at most half
          as large again (drawn.py); its ref is clicked. Whether the number can be read is not judged.

The forms add Chinese, Tk, and twins that are told apart by their row; they are judged by their own record. Every
question is answered with yes. Each miss is listed on standard error.
"""

import argparse
import json
import os
import random
import re
import sys
from collections import Counter, defaultdict

from common import AGENT, HERE, conditions, table
from presses import Presses
from support import applications, desktop as harness
from support.desktop import TOOLKITS, Desktop, click
from targets import Survey, bare

TIERS = {"tree": lambda one: True, "ocr": lambda one: one.text, "contours": lambda one: one.is_icon}
EACH = {"tree": 6, "ocr": 4, "contours": 2}  # Targets in a scene. The slower tiers get fewer.
SCREENS = {
    "plain": "1920x1080",
    "dark": "1920x1080",
    "covered": "1920x1080",
    "2x": "3840x2160",
    "second-monitor": "3840x1080",
}
FORM_NAMES, PEOPLE = ["Item 1001", "Item 1007", "保存", "全部保存"], ["Ada", "Grace", "Linus"]


class Scene:
    """One application in one setting."""

    def __init__(self, desktop, name, setting, options):
        self.desktop, self.agent, self.drawn = desktop, options.agent, desktop.folder / "drawn"
        self.seed, scale = f"{options.seed} {name} {setting}", 2 if setting == "2x" else 1
        desktop.run("xdotool", "mousemove", *(resting := (1930 if setting == "second-monitor" else 5, 300)))
        self.app, self.resting = applications.start(desktop, name, setting == "dark", scale), resting
        if setting == "second-monitor" and self.app.box[0] < 1920:
            self.app.move(1930, 30)
        self.survey = Survey(self.app, scale)
        assert self.survey.controls, f"{name} shows no controls in the setting {setting}"
        self.survey.add_menus(random.Random(self.seed))
        self.cover = setting == "covered" and desktop.form("gtk3", ["button:Save"], ["button:File"], title="Cover")

    def outcomes(self, tier, count):
        """Yield each of a tier's targets with its outcome."""
        targets = self.survey.choose(TIERS[tier], count, random.Random(f"{self.seed} {tier}"))
        if not targets:
            return
        with Presses(self.desktop, self.survey.pid) as self.presses:
            no_bus = {} if tier == "tree" else {"DBUS_SESSION_BUS_ADDRESS": f"unix:path={self.desktop.folder}/none"}
            env = self.presses.env | no_bus | {"DRAWN_AGENT": str(self.agent), "DRAWN_RECORD": str(self.drawn)}
            harness.AGENT = HERE / "drawn.py" if tier == "contours" else self.agent
            self.client = self.desktop.serve("--yes", "--window", self.app.title, answer=self.agree, env=env)
            for target in targets:
                self.desktop.run("xdotool", "mousemove", *self.resting)
                if self.cover:
                    self.cover.move(*(max(0, side - 40) for side in (target.menu or target).centre))
                    self.cover.activate()
                name = target.name if tier == "tree" else target.text
                yield target, self.by_number(target) if tier == "contours" else self.by_name(target, name)

    def agree(self, question):
        """The agent closes a menu before it asks, and opens it again afterwards. That press must pass too."""
        self.presses.begin(self.passing)
        return True

    def press(self, what, menu=None):
        """Have the agent click, and give the press that it ended with, if it came that far."""
        self.passing = 1 if menu else 0
        self.presses.begin(self.passing)
        self.reply = self.client.act(self.app, click(f"{menu.name} > {what}" if menu else what), intent="try it")
        seen = self.presses.seen()
        return seen[-1] if seen and not (menu and len(seen) == 1 and self.reaches(seen[0], menu)) else None

    def reaches(self, press, control):
        if isinstance(press, str):
            return press in control.paths
        return control.holds(*press[:2]) and not (self.cover and press[2] == self.cover.id)

    def by_name(self, target, name):
        twins, tries = self.survey.twins(target), [name]
        if twins and not target.menu:
            lines = re.findall(r'(?m)^(e\d+) [a-z ]+ "(.*?)"', self.client.look(self.app, find=name.split()[0]))
            tries = [ref for ref, called in lines if bare(called) == bare(name)] or tries
            rank = sum(one.box[1::-1] < target.box[1::-1] for one in twins)  # The likeliest first, to save time.
            tries = [tries[index] for index in sorted(range(len(tries)), key=lambda index: abs(index - rank))]
        for what in tries:
            press, meant = self.press(what, target.menu), [target]
            if target.menu:  # Its items may be made anew each time that it opens.
                meant += [one for one in self.survey.items(target.menu) if bare(one.name) == bare(target.name)]
                self.survey.close_menus()
            if press and any(self.reaches(press, one) for one in meant):
                return "right"
            if press and not any(self.reaches(press, one) for one in twins):
                return "wrong"
        return "refused"

    def by_number(self, target):
        self.drawn.write_text("")
        self.reply, (left, top, window_width, _), areas = self.client.look(self.app, image=True), self.app.box, {}
        for ref, box, picture_width in map(json.loads, self.drawn.read_text().splitlines()):
            x, y, width, height = (side * window_width / picture_width for side in box)
            is_small = width <= 1.5 * target.box[2] and height <= 1.5 * target.box[3]
            if is_small and target.holds(left + x + width / 2, top + y + height / 2):
                areas[ref] = width * height
        press = self.press(max(areas, key=areas.get)) if areas and self.reply.images else None
        return "refused" if not press else "right" if self.reaches(press, target) else "wrong"


def real_outcomes(tiers, names, settings, options):
    """Yield each target's tier, its outcome, and the groups that it counts in."""
    for setting in settings:
        with Desktop(SCREENS[setting]) as desktop:
            if setting == "second-monitor":
                desktop.run("xrandr", "--setmonitor", "left", "1920/508x1080/286+0+0", "none")
                desktop.run("xrandr", "--setmonitor", "right", "1920/508x1080/286+1920+0", "none")
            for name in names:
                scene = Scene(desktop, name, setting, options)
                for tier in tiers:
                    for target, outcome in scene.outcomes(tier, options.each or EACH[tier]):
                        if outcome != "right":
                            explain(f"{outcome}: {tier}, {name}, {setting}", target, scene)
                        traits = {"similar names": scene.survey.is_similar(target), "menu items": target.menu}
                        traits |= {"twins": scene.survey.twins(target)}
                        yield tier, outcome, ["all", name, setting, *filter(traits.get, traits)]
                desktop.clear()


def explain(heading, target, scene):
    name = f"{target.menu.name} > {target.name}" if target.menu else target.name
    said = scene.reply.partition("\n")[0][:120]
    print(f"{heading}: {name!r} at {target.box}; {said}; pressed {scene.presses.seen()}", file=sys.stderr, flush=True)


def form_outcomes(agent):
    harness.AGENT = agent
    rows = [[f"button:{name}" for name in FORM_NAMES]]
    rows += [[f"label:{person}", {"is": "button:Edit", "id": person}] for person in PEOPLE]
    with Desktop() as desktop:
        for toolkit in TOOLKITS:
            app, client = desktop.served(toolkit, *rows, answer=True)
            for name in FORM_NAMES + PEOPLE:
                before = len(app.events("click"))
                for what in client.look(app).refs('"Edit" in row', name)[:1] if name in PEOPLE else [name]:
                    client.act(app, click(what))
                app.order("busy", 0)
                clicked = [event[1] for event in app.events("click")[before:]]
                if (outcome := "right" if clicked == [name] else "wrong" if clicked else "refused") != "right":
                    print(f"{outcome}: {name!r} in the {toolkit} form", file=sys.stderr)
                yield "ocr" if toolkit == "tk" else "tree", outcome, ["forms"]
            desktop.clear()


def report(outcomes):
    counts = defaultdict(Counter)
    for tier, outcome, groups in outcomes:
        for group in groups:
            counts[tier, group][outcome] += 1
    totals = [(tier, count) for tier in TIERS if (count := counts[tier, "all"])]
    rows = [
        [tier, n.total(), n["right"], n["refused"], n["wrong"], f"{n['right'] / n.total():.1%}"] for tier, n in totals
    ]
    table(["Tier", "Targets", "Right", "Refused", "Wrong", "Share right"], rows)
    rows = []
    for group in [*applications.TITLES, *SCREENS, "similar names", "twins", "menu items", "forms"]:
        if any(row := [counts[tier, group] for tier in TIERS]):
            rows.append([group, *(f"{n['right']} / {n['refused']} / {n['wrong']}" if n else "" for n in row)])
    table(["Right / refused / wrong", *TIERS], rows)
    print(f"The first table leaves out the forms. {conditions()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    known = [*TIERS, *applications.TITLES, *SCREENS, "forms"]
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(known))
    parser.add_argument("--each", type=int, help=f"targets for each tier in a scene, in place of {EACH}")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--agent", type=os.path.abspath, default=AGENT, help="another copy of agent.py")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(known):
        parser.error(f"no such part: {', '.join(unknown)}")
    chosen = [[one for one in kind if one in options.parts] or kind for kind in (TIERS, applications.TITLES, SCREENS)]
    outcomes = [] if options.parts == ["forms"] else list(real_outcomes(*chosen, options))
    report(outcomes + list(form_outcomes(options.agent) if "forms" in (options.parts or known) else []))


if __name__ == "__main__":
    main()
