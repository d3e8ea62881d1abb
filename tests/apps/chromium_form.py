"""The form as a page in Chromium, served on loopback. The page sends its record here, and fetches its orders."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from form import Form

form = Form()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/order":
            return self.reply(sys.stdin.readline() or '["quit"]')
        spec = json.dumps({"title": form.title, "rows": form.rows}, default=vars)
        self.reply(Path(__file__).with_suffix(".html").read_text().replace("SPEC", spec))

    def do_POST(self):
        event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        browser.terminate() if event == ["quit"] else form.record(*event)
        self.reply("")

    def reply(self, text):
        self.send_response(200)
        self.send_header("Content-Type", "text/html; charset=utf-8")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
flags = [
    f"--app=http://127.0.0.1:{server.server_port}/",
    f"--user-data-dir={form.path}.profile",
    f"--force-device-scale-factor={os.getenv('GDK_SCALE', '1')}",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    *["--force-renderer-accessibility", "--window-size=520,480", "--no-sandbox", "--test-type", "--no-first-run"],
    *["--disable-gpu", "--disable-dev-shm-usage", "--disable-background-networking", "--disable-component-update"],
    *["--no-proxy-server", "--password-store=basic", "--disable-smooth-scrolling", "--disable-extensions"],
]
browser = subprocess.Popen(["chromium", *flags], stdin=subprocess.DEVNULL)
threading.Thread(target=server.serve_forever, daemon=True).start()
browser.wait()
form.quit()
