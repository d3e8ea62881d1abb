"""Applications as users start them, each with a home folder and a web site of its own.

    with Desktop(accessible=False) as desktop, Scene(desktop, {"notes.txt": "..."}) as scene:
        app = scene.start("mousepad", "notes.txt")

The site serves the home folder, and keeps the forms that are posted to it. It is also each browser's proxy, and refuses
every other host, so nothing leaves this machine.
"""

import json
import tempfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl
from xml.etree import ElementTree

from support.applications import CHROMIUM
from support.desktop import APPS, NEW_GTK, SYSTEM_PYTHON
from support.runner import needs

OFFICE = ["--norestore", "--nologo"]
PROGRAMS = {  # The command, and a part of the window's title. A browser's is that of its page, which must hold "Site".
    "mousepad": (["mousepad", "--disable-server"], "Mousepad"),
    "thunar": (["thunar"], ""),
    "calc": (["localc", *OFFICE], "LibreOffice Calc"),
    "writer": (["lowriter", *OFFICE], "LibreOffice Writer"),
    "firefox": (["firefox-esr", "--no-remote", "--profile", ".firefox"], "Site"),
    "chromium": ([*(word for word in ["chromium", *CHROMIUM[2:]] if word != "--no-proxy-server")], "Site"),
    "tk": ([SYSTEM_PYTHON, APPS / "tk_customers.py"], "Customers"),
    "gtk4": ([NEW_GTK / "gtk4-print-editor"], "GTK Print Editor"),
    "featherpad": (["featherpad", "--standalone"], ""),
    "git-gui": (["git", "gui"], "Git Gui"),
    "sqlitebrowser": (["sqlitebrowser"], "DB Browser"),
    "gnumeric": (["gnumeric", "--no-splash"], "Gnumeric"),
}
OFFICE_SETTINGS = """<oor:items xmlns:oor="http://openoffice.org/2001/registry">
<item oor:path="/org.openoffice.Office.Common/Misc"><prop oor:name="ShowTipOfTheDay"><value>false</value></prop></item>
<item oor:path="/org.openoffice.Setup/Product"><prop oor:name="ooSetupLastVersion"><value>99.9</value></prop></item>
</oor:items>"""
FIREFOX_SETTINGS = {
    "network.proxy.type": 1,
    "network.proxy.http": "127.0.0.1",
    "network.proxy.ssl": "127.0.0.1",
    "network.proxy.allow_bypass": False,
    "network.proxy.failover_direct": False,
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "widget.use-xdg-desktop-portal.file-picker": 0,  # Its own dialog, whether or not a portal is installed.
    # As after its first run:
    "browser.aboutwelcome.enabled": False,
    "browser.preonboarding.enabled": False,
    "browser.shell.checkDefaultBrowser": False,
    "browser.startup.homepage_override.mstone": "ignore",
    "datareporting.policy.dataSubmissionEnabled": False,
    "termsofuse.bypassNotification": True,
}
OPEN_DOCUMENT = "urn:oasis:names:tc:opendocument:xmlns"


class Site(SimpleHTTPRequestHandler):
    def do_GET(self):
        super().do_GET() if self.path.startswith("/") else self.send_error(403)

    def do_POST(self):
        if not self.path.startswith("/"):
            return self.send_error(403)
        self.server.posted.append(dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode())))
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(b"<!doctype html><title>Thanks - Site</title><h1>Thank you</h1>")

    def log_message(self, *_):
        pass


class Scene:
    """`files` maps paths in the home folder to their text, or to a function that writes one."""

    def __init__(self, desktop, files=None):
        self.desktop, self.home = desktop, Path(tempfile.mkdtemp(dir=desktop.folder)) / "home"
        self.site = ThreadingHTTPServer(("127.0.0.1", 0), partial(Site, directory=self.home))
        self.site.posted = self.posted = []
        self.site.handle_error = lambda *_: None  # Browsers hang up.
        threading.Thread(target=self.site.serve_forever, args=(0.02,), daemon=True).start()
        self.env = {"HOME": str(self.home), "XDG_CONFIG_HOME": str(self.home / ".config")}
        firefox = FIREFOX_SETTINGS | {f"network.proxy.{kind}_port": self.site.server_port for kind in ("http", "ssl")}
        settings = {
            ".config/libreoffice/4/user/registrymodifications.xcu": OFFICE_SETTINGS,
            ".firefox/user.js": "".join(f"user_pref({json.dumps(pair)[1:-1]});\n" for pair in firefox.items()),
        }
        for name, content in (settings | (files or {})).items():
            (path := self.home / name).parent.mkdir(parents=True, exist_ok=True)
            content(path) if callable(content) else path.write_text(content)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.site.shutdown()
        self.site.server_close()

    def command(self, program, opens=""):
        """Give the command that starts a program on a file, a folder or a page."""
        command, site = list(map(str, PROGRAMS[program][0])), f"http://127.0.0.1:{self.site.server_port}"
        needs(command[0])
        if program == "chromium":
            command.append(f"--proxy-server={site}")
        if program in ("chromium", "firefox"):
            return [*command, f"{site}/{opens}"]
        return [*command, str(self.home / opens)] if opens else command

    def start(self, program, opens=""):
        title = PROGRAMS[program][1] or Path(opens).name
        env = self.env | (
            {"GSETTINGS_SCHEMA_DIR": str(NEW_GTK / "../share/glib-2.0/schemas")} if program == "gtk4" else {}
        )
        return self.desktop.start(*self.command(program, opens), title=title, env=env, cwd=self.home)

    def text(self, name):
        """What a file holds, if it is there."""
        return (self.home / name).read_text() if (self.home / name).is_file() else None

    def listing(self, folder):
        """All that is in a folder, at any depth."""
        return sorted(str(path.relative_to(self.home / folder)) for path in (self.home / folder).rglob("*"))

    def paragraphs(self, name):
        """The headings and paragraphs of a saved Writer document."""
        tags = {f"{{{OPEN_DOCUMENT}:text:1.0}}{tag}" for tag in "hp"}
        return ["".join(part.itertext()) for part in content_of(self.home / name).iter() if part.tag in tags]

    def rows(self, name):
        """What the cells of a saved Calc sheet show, less the empty ones that end a row, and the empty rows."""
        table, rows = f"{{{OPEN_DOCUMENT}:table:1.0}}", []
        for row in content_of(self.home / name).iter(f"{table}table-row"):
            cells = (["".join(cell.itertext())] * int(cell.get(f"{table}number-columns-repeated", 1)) for cell in row)
            rows.append(",".join(text for texts in cells for text in texts).rstrip(","))
        return [row for row in rows if row]


def content_of(path):
    if not zipfile.is_zipfile(path):
        return ElementTree.Element("none")
    with zipfile.ZipFile(path) as archive:
        return ElementTree.fromstring(archive.read("content.xml"))


def open_document(kind, body):
    """Give a function that writes an OpenDocument file."""
    spaces = " ".join(f'xmlns:{name}="{OPEN_DOCUMENT}:{name}:1.0"' for name in ("office", "text", "table", "manifest"))
    media = f"application/vnd.oasis.opendocument.{kind}"
    entries = {"/": media, "content.xml": "text/xml"}
    listed = (f'<manifest:file-entry manifest:full-path="{n}" manifest:media-type="{t}"/>' for n, t in entries.items())
    manifest = f"<manifest:manifest {spaces}>{''.join(listed)}</manifest:manifest>"
    inner = f"<office:body><office:{kind}>{body}</office:{kind}></office:body>"

    def write(path):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("mimetype", media)
            archive.writestr("META-INF/manifest.xml", manifest)
            archive.writestr("content.xml", f"<office:document-content {spaces}>{inner}</office:document-content>")

    return write


def document(*paragraphs):
    """A Writer document. A paragraph that starts with "# " is a heading."""
    heading, plain = '<text:h text:outline-level="1">{}</text:h>', "<text:p>{}</text:p>"
    body = (heading.format(text[2:]) if text.startswith("# ") else plain.format(text) for text in paragraphs)
    return open_document("text", "".join(body))


def sheet(*rows):
    """A Calc sheet, from rows with commas between their cells."""

    def cell(text):
        number = f' office:value-type="float" office:value="{text}"' if text.isdigit() else ""
        return f"<table:table-cell{number}><text:p>{text}</text:p></table:table-cell>"

    body = "".join(f"<table:table-row>{''.join(map(cell, row.split(',')))}</table:table-row>" for row in rows)
    columns = '<table:table-column table:number-columns-repeated="26"/>'
    return open_document("spreadsheet", f'<table:table table:name="Sheet1">{columns}{body}</table:table>')
