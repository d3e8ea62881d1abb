"""A warm `look`, timed through --serve-mcp, beside the recursive gi walk, in turns; medians of five.

    python tests/bench/look.py [NAME...]

Needs the desktop tests' packages, and galculator, featherpad, gtk-3-examples, gtk-4-examples, libreoffice-calc and
libreoffice-gtk3. The last rows are large inputs, for which there is no baseline.
"""

import re
import sys
import time
from statistics import geometric_mean, median

from common import HERE, conditions, table
from support.desktop import SYSTEM_PYTHON, Desktop


def applications(desktop):
    """Give each application's name and a function that starts it."""
    (sheet := desktop.folder / "sheet.csv").write_text("\n".join(f"item {row},{row},{row * 7}" for row in range(200)))
    page = [[f"button:Open {row}", f"check:Keep {row}", f"entry:Note {row}"] for row in range(500)]
    calc = ["localc", "--norestore", "--nologo", "--infilter=CSV:44,34,76", sheet]
    return {
        "galculator": lambda: desktop.start("galculator", title="galculator"),
        "mousepad": lambda: desktop.start("mousepad", title="Mousepad"),
        "gtk3-widget-factory": lambda: desktop.start("gtk3-widget-factory", title="widget-factory"),
        "gtk4-widget-factory": lambda: desktop.start("gtk4-widget-factory", title="Widget Factory"),
        "featherpad": lambda: desktop.start("featherpad", title="Untitled"),
        "Chromium, 1,500 controls": lambda: desktop.form("chromium", *page),
        "LibreOffice Calc": lambda: desktop.start(*calc, title="LibreOffice Calc"),
        "GTK 3, 1,000 rows": lambda: desktop.form("gtk3", ["list:1000"]),
        "GTK 3, 10,000 rows": lambda: desktop.form("gtk3", ["list:10000"]),
        "Qt, 10,000 rows": lambda: desktop.form("qt", ["list:10000"]),
    }


def timed_look(client, app):
    started = time.perf_counter()
    reply = client.look(app)
    assert reply.ok and not reply.images, reply
    return (time.perf_counter() - started) * 1000, len(reply.refs())


def main():
    rows, ratios = [], []
    with Desktop() as desktop:
        for name, start in applications(desktop).items():
            if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
                continue
            app = start()
            time.sleep(4)  # Start-up work would be counted against whichever came first.
            for tip in set(desktop.windows()) - {app.id}:
                desktop.run("xdotool", "windowactivate", "--sync", tip, "key", "Escape", "sleep", 1)
            client, ours, theirs = desktop.serve("--window", app.title), [], []
            pid = re.search(r"\d+$", desktop.run("xprop", "-id", app.id, "_NET_WM_PID"))[0]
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


if __name__ == "__main__":
    main()
