"""How often a click lands on the control that was meant, judged by each application's own record.

    python tests/bench/locate.py [TOOLKIT...]

Each form holds similar names and twins. It is shown plain, dark, at 2x scale, half covered and on a second monitor.
Names are clicked by name, and twins by the ref whose row is the one wanted. Every question is answered with yes.
"""

import sys
from collections import Counter, defaultdict

from common import conditions, table
from support.desktop import TOOLKITS, Desktop, click

NAMES = [["Save", "Save As", "Save All"], ["Open", "Open Recent", "Reopen"], ["Item 1001", "Item 1007", "保存"]]
PEOPLE = ["Ada", "Grace", "Linus"]
SETTINGS = ["plain", "dark", "2x", "covered", "second monitor"]


def show(desktop, toolkit, setting):
    rows = [[f"button:{name}" for name in row] for row in NAMES]
    rows += [[f"label:{person}", {"is": "button:Edit", "id": person}] for person in PEOPLE]
    command, record = desktop.form_command(toolkit, *rows, title="Targets")
    env = {"dark": {"GTK_THEME": "Adwaita:dark"}, "2x": {"GDK_SCALE": "2", "QT_SCALE_FACTOR": "2"}}.get(setting, {})
    if (toolkit, setting) == ("tk", "dark"):
        (resources := desktop.folder / "dark").write_text("*background: #303030\n*foreground: #eeeeee\n")
        env = {"XENVIRONMENT": str(resources)}
    app = desktop.start(*command, title="Targets", record=record, env=env)
    app.order("busy", 0)
    app.move(2100 if setting == "second monitor" else 100, 60)
    if setting == "covered":
        desktop.form("gtk3", ["button:Save"], ["button:Open"], title="Cover").move(140, 80)
    return app


def attempts(client, app):
    """Yield each target with what the application then recorded."""
    for name in [*sum(NAMES, []), *PEOPLE]:
        before = len(app.events("click"))
        found = client.look(app).refs('"Edit" in row', name) if name in PEOPLE else [name]
        if found:
            client.act(app, click(found[0]))
        app.order("busy", 0)
        yield name, [event[1] for event in app.events("click")[before:]]


def main():
    counts = defaultdict(Counter)
    with Desktop("3840x1080") as desktop:
        desktop.run("xrandr", "--setmonitor", "left", "1920/508x1080/286+0+0", "none")
        desktop.run("xrandr", "--setmonitor", "right", "1920/508x1080/286+1920+0", "none")
        for toolkit in sys.argv[1:] or TOOLKITS:
            for setting in SETTINGS:
                if setting == "dark" and toolkit in ("qt", "chromium") or (toolkit, setting) == ("tk", "2x"):
                    continue  # These forms have no such switch.
                app = show(desktop, toolkit, setting)
                for name, clicked in attempts(desktop.serve("--yes", "--window", "Targets", answer=True), app):
                    outcome = "right" if clicked == [name] else "wrong" if clicked else "refused"
                    counts["OCR" if toolkit == "tk" else "Tree"][outcome] += 1
                    if outcome != "right":
                        print(f"{outcome}: {name} in {toolkit}, {setting}", file=sys.stderr)
                desktop.clear()
    rows = [[tier, count.total(), count["right"], count["refused"], count["wrong"]] for tier, count in counts.items()]
    table(["Tier", "Targets", "Right", "Refused", "Wrong"], rows)
    print(conditions())


if __name__ == "__main__":
    main()
