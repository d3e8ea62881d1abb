"""The jobs of jobs.py. To add one, see that file's help. A new program is a row in support/everyday.py."""

import json

from support.desktop import click, key, type_in
from support.everyday import document, sheet
from support.jobs import Job, act, look

ORDER_PAGE = f"""<!doctype html><html lang=en><meta charset=utf-8>
<title>Order - Site</title><h1>Order a desk</h1><form method=post>
<p><label>Full name <input name=name></label>
<p><label for=country>Country</label><br>
<select id=country name=country><option>Austria<option>France<option>Japan<option>Spain</select>
<p><label>Delivery date <input type=date name=date></label>
<p><label>Quantity <input type=number name=quantity value=1></label>
<p><label><input type=radio name=wood value=oak checked> Oak</label>
<label><input type=radio name=wood value=pine> Pine</label>
<h2>Terms</h2>{"".join(f"<p>Clause {number}: the desk stays a desk." for number in range(1, 60))}
<p><label><input type=checkbox name=terms> I accept the terms</label>
<p><button>Submit</button></form>"""
TICKET_PAGE = """<!doctype html><html lang=en><meta charset=utf-8>
<title>Support - Site</title><h1>Ask for help</h1><form method=post><table>
<tr><td><label for=a>Email</label><td><input id=a name=email size=30>
<tr><td><label for=b>Subject</label><td><input id=b name=subject size=30 value="No subject">
<tr><td><label for=c>Department</label><td>
<select id=c name=department><option>General questions<option>Billing<option>Technical support</select>
</table><p><label><input type=checkbox name=urgent> Urgent</label><p><button>Send</button></form>"""
LETTER = ["# Offer", "Dear Ms Smith,", "The desk for Smith and Sons is ready.", "# Terms", "Payment is due in May."]
COSTS = ["Item,Cost", "Rent,900", "Food,300", "Travel,120"]
STOCK = ["Part,Count", *(f"Part {number},{number + 10}" for number in range(1, 150))]


def posted(**fields):
    return lambda scene: scene.posted == [fields]


def saved(name, text):
    return lambda scene: scene.text(name) == text


JOBS = [
    Job(
        name="replace-and-save-as",
        program="mousepad",
        files={"notes.txt": "Meet on Monday.\nBring the keys on Monday.\n"},
        opens="notes.txt",
        task="In Mousepad, replace every Monday with Friday, and save as friday.txt. Leave notes.txt as it is.",
        calls=[
            look("mousepad"),
            act(
                click("Search > Find and Replace"),
                type_in("Search for", "Monday"),
                type_in("Replace with", "Friday"),
                click("Replace all in"),
            ),
            act(
                click("Replace All"), click("Close"), click("File > Save As"), type_in("Name", "friday.txt", enter=True)
            ),
        ],
        questions=1,
        is_done=lambda scene: (
            scene.text("friday.txt") == "Meet on Friday.\nBring the keys on Friday.\n"
            and scene.text("notes.txt").count("Monday") == 2
        ),
    ),
    Job(
        name="tidy-a-folder",
        program="thunar",
        files={"work/report.txt": "report", "work/draft.txt": "draft", "work/old.log": "log"},
        opens="work",
        task="In Thunar, move report.txt to a new folder Archive, rename draft.txt to final.txt, delete old.log.",
        calls=[
            look("thunar"),
            act(
                click("File > Create Folder"),
                type_in("Enter the name", "Archive"),
                click("Create"),
                {"do": "drag", "target": "report.txt", "to": "Archive"},
                {"do": "right_click", "target": "draft.txt"},
                click("Rename"),
            ),
            act(
                {"do": "type", "ref": ["entry", '"draft.txt"'], "text": "final.txt", "enter": True},
                {"do": "right_click", "target": "old.log"},
                click("Delete"),
            ),
            act(click("Delete")),
        ],
        questions=1,
        is_done=lambda scene: scene.listing("work") == ["Archive", "Archive/report.txt", "final.txt"],
    ),
    Job(
        name="add-a-total",
        program="calc",
        files={"costs.ods": sheet(*COSTS)},
        opens="costs.ods",
        task="In Calc, change the cost of Food to 350, add Books at 45, then a Total with a formula, and save.",
        calls=[
            look("calc"),
            act(
                type_in("B3", "350"),
                type_in("A5", "Books"),
                type_in("B5", "45", enter=True),
                type_in("A6", "Total"),
                type_in("B6", "=SUM(B2:B5)"),
                key("ctrl+s"),
            ),
        ],
        is_done=lambda scene: (
            scene.rows("costs.ods") == ["Item,Cost", "Rent,900", "Food,350", "Travel,120", "Books,45", "Total,1415"]
        ),
    ),
    Job(
        name="correct-a-far-row",
        program="calc",
        files={"stock.ods": sheet(*STOCK)},
        opens="stock.ods",
        task="In Calc, set Part 140's count to 0, with 'sold out' in a new column headed Note. Save as new.ods.",
        calls=[
            look("calc"),
            look(find="Part 140"),
            act(
                type_in("B141", "0"),
                type_in("C141", "sold out"),
                type_in("C1", "Note"),
                click("File > Save As"),
                type_in("Name", "new.ods"),
                click("Save"),
            ),
        ],
        is_done=lambda scene: (
            scene.rows("new.ods") == ["Part,Count,Note", *STOCK[1:140], "Part 140,0,sold out", *STOCK[141:]]
        ),
    ),
    Job(
        name="rename-and-export",
        program="writer",
        files={"letter.odt": document(*LETTER)},
        opens="letter.odt",
        task="In Writer, replace Smith with Müller everywhere, save, and export the letter as offer.pdf.",
        calls=[
            look("writer"),
            act(click("Edit > Find and Replace")),
            act(type_in("Find", "Smith"), type_in("Replace:", "Müller"), click("Replace All")),
            act(click("Close"), key("ctrl+s"), click("File > Export As > Export as PDF")),
            act(click("Export")),
            act(type_in("Name", "offer.pdf"), click("Export")),
        ],
        questions=1,
        is_done=lambda scene: (
            scene.paragraphs("letter.odt") == [text.removeprefix("# ").replace("Smith", "Müller") for text in LETTER]
            and (scene.home / "offer.pdf").exists()
        ),
    ),
    Job(
        name="order-a-desk",
        program="firefox",
        files={"order.html": ORDER_PAGE},
        opens="order.html",
        task="In Firefox, order 3 pine desks for Zoë Adams in Japan, for 15 March 2027.",
        calls=[
            look("firefox"),
            act(
                type_in("Full name", "Zoë Adams"),
                type_in("Country", "Japan"),
                type_in("Delivery date", "2027-03-15"),
                type_in("Quantity", "3"),
                click("Pine"),
            ),
            look(find="button"),
            look(find="check box"),
            act(click("I accept the terms"), click("Submit")),
        ],
        questions=1,
        is_done=posted(name="Zoë Adams", country="Japan", date="2027-03-15", quantity="3", wood="pine", terms="on"),
    ),
    Job(
        name="ask-for-help",
        program="chromium",
        files={"help.html": TICKET_PAGE},
        opens="help.html",
        task="In Chromium, send Billing an urgent request from ada@example.org, subject 'Invoice 1047 is wrong'.",
        calls=[
            look("chromium"),
            act(
                type_in("Email", "ada@example.org"),
                type_in("Subject", "Invoice 1047 is wrong"),
                type_in("Department", "Billing"),
                click("Urgent"),
                click("Send"),
            ),
        ],
        questions=1,
        is_done=posted(email="ada@example.org", subject="Invoice 1047 is wrong", department="Billing", urgent="on"),
    ),
    Job(
        name="add-a-customer",
        program="tk",
        task="In Customers, add Grace Hopper of New York on the Premium plan, with the newsletter. Export to out.json.",
        calls=[
            look("Customers"),
            act(
                type_in("Name", "Grace Hopper"),
                type_in("City", "New York"),
                type_in("Plan", "Premium"),
                click("Newsletter"),
                click("Add"),
                click("File > Export"),
            ),
            act(type_in("File name", "out.json"), click("Save")),
        ],
        is_done=saved(
            "out.json",
            json.dumps([{"Name": "Grace Hopper", "City": "New York", "Plan": "Premium", "Newsletter": True}]),
        ),
    ),
    Job(
        name="extend-a-list",
        program="gtk4",
        files={"list.txt": "bread\nmilk\n"},
        opens="list.txt",
        task="In the Print Editor, add the line 'eggs' at the end, and save the list as shopping.txt.",
        calls=[
            look("Print Editor"),
            act(key("ctrl+end"), type_in("", "eggs", enter=True), click("File > Save As")),
            act(type_in("Name", "shopping.txt"), click("Save")),
        ],
        is_done=lambda scene: (scene.text("shopping.txt") or "").split() == ["bread", "milk", "eggs"],
    ),
    Job(
        name="change-a-host",
        program="featherpad",
        files={"app.conf": "host = alpha\nbackup = alpha\n"},
        opens="app.conf",
        task="In FeatherPad, replace every alpha with beta, and save the result as beta.conf.",
        calls=[
            look("featherpad"),
            act(
                click("Search > Replace"),
                type_in("Find", "alpha"),
                type_in("Replace with", "beta"),
                click("Replace all (F10)"),
                click("File > Save As"),
            ),
            act(type_in("File name", "beta.conf"), click("Save")),
        ],
        questions=1,
        is_done=saved("beta.conf", "host = beta\nbackup = beta\n"),
    ),
]
