"""What `look` costs, timed through --serve-mcp.

    python tests/bench/look.py [walk] [screens] [sight] [NAME...] [--beside FILE]

walk     A warm `look` beside the recursive gi walk, in turns; medians of five. Its last rows are large inputs, which
         have no baseline. A NAME picks rows.
screens  Each kind of `look`, and a click, on a small window and a maximised one, at 1920x1080 and at 3840x2160: cost
         should follow the window and not the screen. The text changes before each call, so that no OCR is reused.
         Medians of three. Memory is a fresh server's peak, without the other programs that it runs.
sight    A click by sight in a 640x480 window, in turns with another copy of agent.py if one is given: after a look, and
         with no look before it. Then, in this process, finding a word by its template beside reading the window anew,
         both as it is when the words are known from before and when they are not. Medians of nine.

Needs the desktop tests' packages, and the programs in applications.py.
"""

import argparse
import os
import sys
import time
from functools import partial
from statistics import geometric_mean, median

from common import AGENT, HERE, ROOT, conditions, table
from support import applications, desktop as harness
from support.desktop import SYSTEM_PYTHON, Desktop, click
from width import peak_megabytes


def starters(desktop):
    """Give each application's name and a function that starts it."""
    page = [[f"button:Open {row}", f"check:Keep {row}", f"entry:Note {row}"] for row in range(500)]
    real = {name: partial(applications.start, desktop, name) for name in applications.TITLES if name != "chromium"}
    return real | {
        "Chromium, 1,500 controls": lambda: desktop.form("chromium", *page),
        "GTK 3, 1,000 rows": lambda: desktop.form("gtk3", ["list:1000"]),
        "GTK 3, 10,000 rows": lambda: desktop.form("gtk3", ["list:10000"]),
        "Qt, 10,000 rows": lambda: desktop.form("qt", ["list:10000"]),
    }


def timed_look(client, app):
    started = time.perf_counter()
    reply = client.look(app)
    assert reply.ok and not reply.images, reply
    return (time.perf_counter() - started) * 1000, len(reply.refs())


def walk(words, beside):
    rows, ratios, other_ratios = [], [], []
    with Desktop() as desktop:
        for name, start in starters(desktop).items():
            if words and not any(word in name for word in words):
                continue
            app = start()
            time.sleep(4)  # Start-up work would be counted against whichever came first.
            clients, theirs = {}, []
            for harness.AGENT in filter(None, [beside, AGENT]):
                clients[client := desktop.serve("--window", app.title)] = []
                timed_look(client, app)
            pid = applications.pid_of(app)
            for _ in range(5):
                for client, times in clients.items():
                    cost, lines = timed_look(client, app)
                    times.append(cost)
                if "rows" not in name:
                    theirs.append(float(desktop.run(SYSTEM_PYTHON, HERE / "gi_walk.py", pid)))
            *other, ours = map(median, clients.values())
            baseline = [f"{median(theirs):.0f}", f"{median(theirs) / ours:.1f}×"] if theirs else ["", ""]
            ratios += [median(theirs) / ours] if theirs else []
            other_ratios += [median(theirs) / cost for cost in other if theirs]
            rows.append([name, lines, f"{ours:.0f}", *baseline, *(f"{cost:.0f}" for cost in other)])
            desktop.clear()
    table(
        ["Application", "Lines", "look, ms", "gi walk, ms", "Faster by", *["The other copy, ms"] * bool(beside)], rows
    )
    others = f" The other copy's: {geometric_mean(other_ratios):.1f}×." if other_ratios else ""
    print(f"Geometric mean: {geometric_mean(ratios or [1]):.1f}×.{others} {conditions()}")


def costs(desktop, app):
    """Yield each job with its milliseconds and megabytes."""
    no_bus = {"DBUS_SESSION_BUS_ADDRESS": f"unix:path={desktop.folder}/none"}
    jobs = {
        "look, tree": ({}, lambda client: client.look(app)),
        "look, tree and image": ({}, lambda client: client.look(app, image=True)),
        "look, by sight": (no_bus, lambda client: client.look(app)),
        "click, tree": ({}, lambda client: client.act(app, click("Search"))),
        "click, by sight": (no_bus, lambda client: client.act(app, click("Search"))),
    }
    for job, (env, call) in jobs.items():
        client, times = desktop.serve("--yes", "--window", app.title, answer=True, env=env), []
        for turn in range(4):  # The first is a warm-up.
            desktop.run("xdotool", "key", "ctrl+a", "type", f"Turn {turn} of {job}")
            time.sleep(0.3)
            started, reply = time.perf_counter(), call(client)
            times.append((time.perf_counter() - started) * 1000)
            assert reply.ok, f"{job}, in a window of {app.box[2:]}: {reply}"
            desktop.run("xdotool", "key", "Escape")  # The click opens a menu.
        yield job, f"{median(times[1:]):.0f} ms, {peak_megabytes(client.process.pid):.0f} MB"


def screens():
    columns, rows = [], {}
    for size in "1920x1080", "3840x2160":
        with Desktop(size) as desktop:
            app = applications.start(desktop, "mousepad")
            for is_maximised in False, True:
                if is_maximised:
                    app.move(0, 0)
                    app.resize(*(int(side) - margin for side, margin in zip(size.split("x"), (2, 25))))
                columns.append("{2}x{3} on ".format(*app.box) + size)
                for job, cost in costs(desktop, app):
                    rows.setdefault(job, []).append(cost)
    table(["Mousepad", *columns], [[job, *row] for job, row in rows.items()])
    print(conditions())


def milliseconds(function, *arguments):
    started = time.perf_counter()
    assert function(*arguments)
    return (time.perf_counter() - started) * 1000


def click_costs(desktop, app, agents, looks_first):
    """Give the median time of a click by sight, for each copy of the agent. The text changes before each."""
    no_bus, clients = {"DBUS_SESSION_BUS_ADDRESS": f"unix:path={desktop.folder}/none"}, {}
    for harness.AGENT in agents:
        clients[desktop.serve("--yes", "--window", app.title, env=no_bus)] = []
    for turn in range(10):  # The first is a warm-up.
        for number, (client, times) in enumerate(clients.items()):
            desktop.run("xdotool", "key", "ctrl+a", "type", f"Turn {turn} of agent {number}")
            time.sleep(0.3)
            assert not looks_first or client.look(app).ok
            times.append(milliseconds(lambda client=client: client.act(app, click("Search")).ok))
            desktop.run("xdotool", "key", "Escape")  # The click opens a menu.
    return [median(times[1:]) for times in clients.values()]


def template_costs(desktop, app):
    """Give the median times of finding a word by its template, and by reading with and without the words known."""
    import mss
    import numpy

    sys.path.insert(0, str(ROOT))
    import agent

    with mss.MSS(display=desktop.variables["DISPLAY"]) as camera:
        pixels = numpy.asarray(camera.grab(dict(zip(["left", "top", "width", "height"], app.box))))[..., :3].copy()
    ocr = agent.Ocr(None)
    [word] = [element for element in agent.elements_in(pixels, ocr) if element.name == "Search"]

    def read(*forgotten):
        for cache in forgotten:
            cache.clear()
        return agent.elements_in(pixels, ocr)

    ways = [
        lambda: len(agent.places_of(agent.template_of(pixels, word.box), pixels)) == 1,
        lambda: read(ocr.lines),
        lambda: read(ocr.lines, ocr.words),
    ]
    return map(median, zip(*([milliseconds(way) for way in ways] for _ in range(9))))


def sight(beside):
    rows = []
    with Desktop() as desktop:
        app = applications.start(desktop, "mousepad")
        app.resize(640, 480)
        for job, looks_first in ("click, after a look", True), ("click, with no look", False):
            ours, *theirs = click_costs(desktop, app, [AGENT, *filter(None, [beside])], looks_first)
            rows.append(
                [job, f"{ours:.0f}", *(theirs and [f"{theirs[0]:.0f}", f"{ours / theirs[0]:.2f}×"] or ["", ""])]
            )
        matching, *reading = template_costs(desktop, app)
    table(["Mousepad, 640x480, by sight", "ms", "The other copy, ms", "Ratio"], rows)
    kinds = zip(["the words known", "no word known"], reading)
    rows = [[kind, f"{cost:.0f}", f"{matching:.1f}", f"{cost / matching:.0f}×"] for kind, cost in kinds]
    table(["Finding a word again, with", "Reading anew, ms", "Template, ms", "Faster by"], rows)
    print(conditions())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="PART or NAME")
    parser.add_argument("--beside", type=os.path.abspath, metavar="FILE", help="another copy of agent.py")
    options = parser.parse_args()
    names = [word for word in options.words if word not in ("walk", "screens", "sight")]
    parts = {"walk": partial(walk, names, options.beside), "screens": screens, "sight": partial(sight, options.beside)}
    for part, run in parts.items():
        if not options.words or part in options.words or (names and part == "walk"):
            run()


if __name__ == "__main__":
    main()
