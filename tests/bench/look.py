"""What `look` costs, timed through --serve-mcp.

    python tests/bench/look.py [walk] [screens] [NAME...]

walk     A warm `look` beside the recursive gi walk, in turns; medians of five. Its last rows are large inputs, which
         have no baseline. A NAME picks rows.
screens  Each kind of `look`, and a click, on a small window and a maximised one, at 1920x1080 and at 3840x2160: cost
         should follow the window and not the screen. The text changes before each call, so that no OCR is reused.
         Medians of three. Memory is a fresh server's peak, without tesseract and the other programs that it runs.

Needs the desktop tests' packages, and the programs in applications.py.
"""

import sys
import time
from functools import partial
from statistics import geometric_mean, median

from common import HERE, conditions, table
from support import applications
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


def walk(words):
    rows, ratios = [], []
    with Desktop() as desktop:
        for name, start in starters(desktop).items():
            if words and not any(word in name for word in words):
                continue
            app = start()
            time.sleep(4)  # Start-up work would be counted against whichever came first.
            client, ours, theirs = desktop.serve("--window", app.title), [], []
            pid = applications.pid_of(app)
            timed_look(client, app)
            for _ in range(5):
                milliseconds, lines = timed_look(client, app)
                ours.append(milliseconds)
                if "rows" not in name:
                    theirs.append(float(desktop.run(SYSTEM_PYTHON, HERE / "gi_walk.py", pid)))
            beside = [f"{median(theirs):.0f}", f"{median(theirs) / median(ours):.1f}×"] if theirs else ["", ""]
            ratios += [median(theirs) / median(ours)] if theirs else []
            rows.append([name, lines, f"{median(ours):.0f}", *beside])
            desktop.clear()
    table(["Application", "Lines", "look, ms", "gi walk, ms", "Faster by"], rows)
    print(f"Geometric mean: {geometric_mean(ratios or [1]):.1f}×. {conditions()}")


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
            assert reply.ok, reply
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


def main():
    words = [word for word in sys.argv[1:] if word not in ("walk", "screens")]
    if sys.argv[1:] != ["screens"]:
        walk(words)
    if "screens" in (sys.argv[1:] or ["screens"]):
        screens()


if __name__ == "__main__":
    main()
