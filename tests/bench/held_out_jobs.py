"""The second half of jobs.py: written after the fixing had stopped, each task and judge before its calls.

The calls are from a model's first try, less those that failed and any repeat. So a run of them is not a first try.
"""

import sqlite3
import subprocess
from contextlib import closing

from support.desktop import click, key, type_in
from support.everyday import OPEN_DOCUMENT, content_of, document, sheet
from support.jobs import Job, act, look

SETTINGS_PAGE = """<!doctype html><html lang=en><meta charset=utf-8>
<title>Account - Site</title><h1>Your account</h1><form method=post>
<p><label>Display name <input name=name value="Sam Lee"></label>
<p><label for=about>About you</label><br><textarea id=about name=about rows=4 cols=40>Nothing yet.</textarea>
<fieldset><legend>Comments</legend><label><input type=checkbox name=comments_email checked> Email</label>
<label><input type=checkbox name=comments_sms> SMS</label></fieldset>
<fieldset><legend>Offers</legend><label><input type=checkbox name=offers_email checked> Email</label>
<label><input type=checkbox name=offers_sms> SMS</label></fieldset>
<details><summary>Advanced</summary><p><label>Time zone <select name=zone>
<option>Europe/London<option>Europe/Lisbon<option>Asia/Seoul<option>Asia/Tokyo</select></label></details>
<p><button>Save changes</button></form>"""
TRIP_ROW = "<tr><td>{}<td>{}<td><a href=claim-{}.html>Claim</a>"
TRIPS = [("Oslo", "3 May", 71), ("Lyon", "9 May", 72), ("Lyon", "21 June", 73)]
TRIPS_PAGE = f"""<!doctype html><html lang=en><meta charset=utf-8><title>Trips - Site</title><h1>Your trips</h1>
<table><tr><th>City<th>Date<th>Expenses{"".join(TRIP_ROW.format(*trip) for trip in TRIPS)}</table>"""
CLAIM_PAGE = """<!doctype html><html lang=en><meta charset=utf-8><title>Claim - Site</title><h1>Claim expenses</h1>
<form method=post onsubmit="return confirm('Send this claim?')"><input type=hidden name=trip value={}>
<p><label>Amount <input type=number step=0.01 name=amount></label>
<p><label>Arrival time <input type=time name=time></label>
<p><label>Receipt <input type=file name=receipt></label><p><button>Send claim</button></form>"""
SCORES = ["Name,Score", "Ada,71", "Ben,93", "Cleo,58", "Dev,85"]
MINUTES = ["Team meeting", "We agreed on the budget.", "This line is a draft.", "The next meeting is in June."]
STAFF = [(1, "Ada", "London"), (2, "Ben", "Paris"), (3, "Cleo", "Rome")]


def staff_database(path):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("create table offices (city text)")
        database.execute("create table staff (id integer primary key, name text, city text)")
        database.executemany("insert into staff values (?, ?, ?)", STAFF)


def staff(scene):
    with closing(sqlite3.connect(scene.home / "company.db")) as database:
        return database.execute("select * from staff").fetchall()


def git(folder, *arguments):
    return subprocess.run(["git", "-C", folder, *arguments], capture_output=True, text=True, check=True).stdout


def changed_repository(path):
    """Make a repository with two changed files, of the folder that holds this path."""
    files = [path, path.with_name("todo.txt")]
    git(path.parent, "init")
    for name, value in ("user.name", "Sam Lee"), ("user.email", "sam@example.org"):
        git(path.parent, "config", name, value)
    for file in files:
        file.write_text("old\n")
    git(path.parent, "add", *files)
    git(path.parent, "commit", "-m", "Start")
    for file in files:
        file.write_text("new\n")


def last_commit(scene):
    """Its branch, subject and files."""
    return git(scene.home, "log", "-1", "--format=%D%n%s", "--name-only").replace("\n\n", "\n").splitlines()


def headings(scene, name):
    return ["".join(part.itertext()) for part in content_of(scene.home / name).iter(f"{{{OPEN_DOCUMENT}:text:1.0}}h")]


def double_click(target):
    return {"do": "double_click", "target": target}


def on_line(do, *texts, **more):
    """A step on the ref of the latest line that holds these texts."""
    return {"do": do, "ref": list(texts), **more}


HELD_OUT = [
    Job(
        name="copy-between-files",
        program="mousepad",
        files={"address.txt": "12 Rue Haute\n1000 Bruxelles\n", "letter.txt": "Please send it to:\n"},
        opens="address.txt",
        task="In Mousepad, copy all of address.txt to the end of letter.txt, in the same folder, and save that.",
        calls=[
            look("mousepad"),
            act(click("Edit > Select All"), click("Edit > Copy"), click("File > Open")),
            act(click("letter.txt"), click("Open"), key("ctrl+end"), click("Edit > Paste"), key("ctrl+s")),
        ],
        is_done=lambda scene: (
            scene.text("letter.txt").strip() == "Please send it to:\n12 Rue Haute\n1000 Bruxelles"
            and scene.text("address.txt") == "12 Rue Haute\n1000 Bruxelles\n"
        ),
    ),
    Job(
        name="back-up-invoices",
        program="thunar",
        files={f"work/{name}": name for name in ("2026/april.txt", "2026/may.txt", "2026/june.txt", "Backup/old.txt")},
        opens="work",
        task="In Thunar, copy april.txt and june.txt from the folder 2026 to Backup, and make an empty done.txt there.",
        calls=[
            look("thunar"),
            act(double_click("2026"), click("may.txt"), click("Edit > Invert Selection"), key("ctrl+c")),
            act(
                click("Open Parent"),
                double_click("Backup"),
                key("ctrl+v"),
                click("File > Create Document > Empty File"),
            ),
            act(type_in("Enter the name", "done.txt"), click("Create")),
        ],
        is_done=lambda scene: (
            scene.listing("work/Backup") == ["april.txt", "done.txt", "june.txt", "old.txt"]
            and scene.listing("work/2026") == ["april.txt", "june.txt", "may.txt"]
        ),
    ),
    Job(
        name="rank-the-scores",
        program="calc",
        files={"scores.ods": sheet(*SCORES)},
        opens="scores.ods",
        task="In Calc, delete Cleo's row, sort the rest by Score from high to low, and save it as ranking.csv.",
        calls=[
            look("calc"),
            act(
                click("A4"),
                click("Sheet > Delete Rows"),
                click("B2"),
                click("Sort Descending"),
                click("File > Save As"),
            ),
            act(
                on_line("type", "combo box", "ODF", text="Text CSV (.csv)"),
                type_in("Name", "ranking.csv"),
                click("Save"),
            ),
            act(click("Use Text CSV Format")),
            act(click("OK")),
        ],
        questions=1,
        is_done=lambda scene: (scene.text("ranking.csv") or "").split() == ["Name,Score", "Ben,93", "Dev,85", "Ada,71"],
    ),
    Job(
        name="finish-the-minutes",
        program="writer",
        files={"minutes.odt": document(*MINUTES)},
        opens="minutes.odt",
        task="In Writer, make the first line a Heading 1, remove the draft line, end with a line 'Signed, Zoë'. Save.",
        calls=[
            look("writer"),
            act(
                on_line("click", "Team meeting"),
                type_in("Paragraph Style", "Heading 1", enter=True),
                on_line("click", "is a draft"),
                *map(key, ["home", "shift+down", "delete", "ctrl+end", "enter"]),
                type_in("", "Signed, Zoë"),
                key("ctrl+s"),
            ),
        ],
        is_done=lambda scene: (
            scene.paragraphs("minutes.odt") == [*MINUTES[:2], MINUTES[3], "Signed, Zoë"]
            and headings(scene, "minutes.odt") == MINUTES[:1]
        ),
    ),
    Job(
        name="claim-expenses",
        program="firefox",
        files={"trips.html": TRIPS_PAGE, "taxi.txt": "Taxi, 42.50"}
        | {f"claim-{number}.html": CLAIM_PAGE.format(number) for *_, number in TRIPS},
        opens="trips.html",
        task="In Firefox, claim 42.50 for the June trip to Lyon, arriving at 14:30, with taxi.txt as the receipt.",
        calls=[
            look("firefox"),
            act(on_line("click", "link", "21 June")),
            look("firefox"),
            act(
                type_in("Amount", "42.50"),
                type_in("Arrival time", "14:30"),
                on_line("click", "button", "Receipt"),
            ),
            look("File Upload"),
            act(key("ctrl+l"), type_in("", "~/taxi.txt", enter=True)),
            look("firefox", find="Receipt"),
            act(click("Send claim")),
            act(click("OK")),
        ],
        questions=1,
        is_done=lambda scene: (
            [form | {"amount": float(form.get("amount", 0))} for form in scene.posted]
            == [{"trip": "73", "amount": 42.5, "time": "14:30", "receipt": "taxi.txt"}]
        ),
    ),
    Job(
        name="change-an-account",
        program="chromium",
        files={"account.html": SETTINGS_PAGE},
        opens="account.html",
        task="In Chromium, set About you to two lines, 'Baker.' and 'Lives in Seoul.', stop offers by email, "
        "get comments by SMS too, set the time zone to Seoul, and save.",
        calls=[
            look("chromium"),
            act(
                click("Nothing yet."),
                key("ctrl+a"),
                type_in("", "Baker.\nLives in Seoul."),
                {"do": "click", "x": 117, "y": 430},
                intent="tick SMS under Comments",
            ),
            look("chromium"),
            act(on_line("click", 'text "Email"'), click("Advanced")),
            act(type_in("Time zone", "Asia/Seoul"), click("Save changes")),
        ],
        is_done=lambda scene: (
            scene.posted
            == [
                {"name": "Sam Lee", "about": "Baker.\r\nLives in Seoul.", "zone": "Asia/Seoul"}
                | {"comments_email": "on", "comments_sms": "on"}
            ]
        ),
    ),
    Job(
        name="commit-one-file",
        program="git-gui",
        files={"readme.txt": changed_repository, ".gitignore": ".*\n"},
        task="In Git Gui, create the branch docs, and commit only readme.txt to it, as 'Update the readme'.",
        calls=[
            look("Git Gui"),
            act(click("Branch > Create")),
            act(type_in("Name", "docs"), click("Create")),
            act(click("Commit > Stage To Commit")),
            act({"do": "click", "x": 670, "y": 770}, type_in("", "Update the readme"), intent="focus the message box"),
            look("Git Gui"),
            act(on_line("click", 'text "Commit"')),
        ],
        is_done=lambda scene: last_commit(scene) == ["HEAD -> docs", "Update the readme", "readme.txt"],
    ),
    Job(
        name="edit-another-file",
        program="gtk4",
        files={"list.txt": "bread\n", "trips/packing.txt": "tent\nstove\nmap\n"},
        opens="list.txt",
        task="In the Print Editor, open packing.txt in the folder trips, change stove to torch, and save it.",
        calls=[
            look("Print Editor"),
            act(click("File > Open")),
            act(click("Home")),
            act(double_click("trips"), click("packing.txt"), click("Open")),
            act(on_line("type", "entry", "stove", text="tent\ntorch\nmap\n"), click("File > Save")),
        ],
        is_done=lambda scene: (
            scene.text("trips/packing.txt").split() == ["tent", "torch", "map"] and scene.text("list.txt") == "bread\n"
        ),
    ),
    Job(
        name="update-the-staff",
        program="sqlitebrowser",
        files={"company.db": staff_database},
        opens="company.db",
        task="In DB Browser, browse the table staff, move Ben to Madrid, delete Cleo's record, and write the changes.",
        calls=[
            look("DB Browser"),
            act(click("Browse Data"), type_in("Table", "staff")),
            act(double_click("Paris"), key("ctrl+a"), type_in("", "Madrid", enter=True)),
            act(
                on_line("type", 'entry "" = "Madrid', text="Madrid"),
                click("Apply"),
                on_line("right_click", 'row header "3"'),
            ),
            act(click("Delete Record"), click("Write Changes")),
        ],
        questions=1,
        is_done=lambda scene: staff(scene) == [STAFF[0], (2, "Ben", "Madrid")],
    ),
    Job(
        name="price-an-order",
        program="gnumeric",
        files={"order.csv": "Item,Count,Price\nPens,4,3\nPads,2,5\n"},
        opens="order.csv",
        task="In Gnumeric, make it 6 Pads, add a column Total with Count times Price, and save it as priced.ods.",
        calls=[
            look("gnumeric"),
            act(
                on_line("type", "entry", '"A1"', text="B3", enter=True),
                type_in("", "6", enter=True),
                on_line("type", "entry", '"A1"', text="D1", enter=True),
                *(type_in("", text, enter=True) for text in ("Total", "=B2*C2", "=B3*C3")),
            ),
            act(click("File > Save As")),
            act(type_in("File type", "ODF 1.2 extended conformance (*.ods)")),
            act(type_in("Name", "priced.ods"), click("Save")),
        ],
        is_done=lambda scene: scene.rows("priced.ods") == ["Item,Count,Price,Total", "Pens,4,3,12", "Pads,6,5,30"],
    ),
]
