"""Replay a 10-step routine across two applications: python tests/bench/replay.py [--runs N]

A scripted model records the routine once, on a GTK 3 form and a Qt form. Before each replay both windows move to seeded
random places, and before every tenth both applications are restarted. A replay is right if it ends with status 0 and
the applications' own records hold exactly the routine. A step's time runs from the log's previous step or approval.
"""

import argparse
import random
import tempfile
import time
from collections import defaultdict
from itertools import pairwise
from pathlib import Path
from statistics import mean, median, quantiles

from common import conditions, table
from support.desktop import Desktop, click, type_in
from support.person import act, look
from support.runner import Runner
from support.server import ScriptedServer

FLAGS = "--yes", "--window", "Orders", "--window", "Shipping"
TASK = "Book 12 of Walnut desk for Ada Lovelace as urgent, and ship it insured to 5 Mill Lane, York."
FORMS = {
    "Orders": ("gtk3", ["Customer", "Item", "Count"], "Urgent", "Book"),
    "Shipping": ("qt", ["Name", "Street", "Town"], "Insured", "Print label"),
}
TEXTS = {"Orders": ["Ada Lovelace", "Walnut desk", "12"], "Shipping": ["Ada Lovelace", "5 Mill Lane", "York"]}
VALUES = [*TEXTS["Orders"], *TEXTS["Shipping"], "Urgent", "Insured"]
SETTINGS = [word for value in VALUES for word in ("--set", value, value)]  # The forms differ from the recording's.


def show(desktop, title):
    toolkit, fields, option, button = FORMS[title]
    finishing = {"is": f"button:{button}", "then": [["set", "status", "Finished"]]}
    rows = [[f"entry:{name}"] for name in fields] + [[f"check:{option}"], [finishing, "label:status"]]
    return desktop.form(toolkit, *rows, title=title)


def routine(app):
    _, fields, option, button = FORMS[app.title]
    return [look(app), act(app, *map(type_in, fields, TEXTS[app.title]), click(option), click(button))]


def reset(app):
    for name in FORMS[app.title][1]:
        app.order("set", name, "")
    app.order("set", "status", "Waiting")
    return len(app.events())


def is_right(app, since):
    _, fields, option, button = FORMS[app.title]
    app.order("busy", 0)
    typed = [["text", name, text] for name, text in zip(fields, TEXTS[app.title])]
    ticked = len(app.events("click")) % 2 == 1  # Each replay turns the check box over.
    return app.events()[since:] == [*typed, ["check", option, ticked], ["click", button]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50)
    runs, chance = parser.parse_args().runs, random.Random(1)
    right, walls, steps = 0, [], defaultdict(list)
    with Desktop() as desktop, ScriptedServer() as server, tempfile.TemporaryDirectory() as folder:
        runner = Runner(Path(folder), server)
        runner.env |= desktop.variables
        apps = [show(desktop, title) for title in FORMS]
        done = runner.run(*FLAGS, TASK, script=[reply for app in apps for reply in routine(app)])
        assert len(runner.events("step")) == 10, done.stderr
        for number in range(runs):
            if number % 10 == 0:
                desktop.clear()
                apps = [show(desktop, title) for title in FORMS]
            for app in apps:
                app.move(chance.randrange(1400), chance.randrange(700))
            marks, started = list(map(reset, apps)), time.perf_counter()
            done = runner.run(*FLAGS, *SETTINGS, "--replay", "last")
            walls.append(1000 * (time.perf_counter() - started))
            if done.returncode == 0 and all(map(is_right, apps, marks)):
                right += 1
            else:
                print(f"Replay {number + 1} went wrong:\n{done.stderr}")
            for earlier, event in pairwise(runner.events()):
                if event["event"] == "step":
                    for kind in ("Any step", f"A `{event['step']['do']}` step"):
                        steps[kind].append(1000 * (event["time"] - earlier["time"]))
    rows = steps | {"Whole process, 10 steps": walls}
    figures = [median, mean, lambda times: quantiles(times, n=20)[-1]]
    cells = [[name, *(f"{figure(times):.0f}" for figure in figures)] for name, times in rows.items()]
    table(["Milliseconds", "Median", "Mean", "95th percentile"], cells)
    print(f"{right} of {runs} replays were right. {conditions()}")


if __name__ == "__main__":
    main()
