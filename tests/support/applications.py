"""The real applications that tests and benchmarks use, and how to start each one, also dark or at 2x scale.

Needs galculator, mousepad, featherpad, gtk-3-examples, gtk-4-examples, libreoffice-calc, libreoffice-gtk3 and chromium.
"""

import re
import tempfile
import time

TITLES = {
    "galculator": "galculator",
    "mousepad": "Mousepad",
    "gtk3-widget-factory": "widget-factory",
    "gtk4-widget-factory": "Widget Factory",
    "featherpad": "Untitled",
    "localc": "LibreOffice Calc",
    "chromium": "Settings - Appearance",
}
CHROMIUM = [
    "--host-resolver-rules=MAP * ~NOTFOUND",
    *["--force-renderer-accessibility", "--window-size=1200,800", "--no-sandbox", "--test-type", "--no-first-run"],
    *["--disable-gpu", "--disable-dev-shm-usage", "--disable-background-networking", "--disable-component-update"],
    *["--no-proxy-server", "--password-store=basic", "--disable-extensions", "--no-default-browser-check"],
]
DARK_QT = "* { background: #303030; color: #eeeeee } *:disabled { color: #808080 } *:selected { background: #2060a0 }"


def arguments(desktop, name, dark, scale):
    if name == "localc":
        rows = (f"item {row},{row},{row * 7}" for row in range(200))
        (sheet := desktop.folder / "sheet.csv").write_text("\n".join(rows))
        (desktop.folder / ".~lock.sheet.csv#").unlink(missing_ok=True)
        return ["--norestore", "--nologo", "--infilter=CSV:44,34,76", sheet]
    if name == "chromium":
        profile = f"--user-data-dir={tempfile.mkdtemp(dir=desktop.folder)}"
        return [*CHROMIUM, profile, f"--force-device-scale-factor={scale}", *["--force-dark-mode"] * dark]
    if name == "featherpad" and dark:
        (style := desktop.folder / "dark.qss").write_text(DARK_QT)
        return ["-stylesheet", style]
    return []


def start(desktop, name, dark=False, scale=1):
    """Start an application, and close any tip that it shows. Chromium is turned to its settings."""
    env = {"GDK_SCALE": str(scale), "QT_SCALE_FACTOR": str(scale)} | ({"GTK_THEME": "Adwaita:dark"} if dark else {})
    command, before = [name, *arguments(desktop, name, dark, scale)], set(desktop.windows())
    if name == "chromium":  # It takes no chrome:// address on its command line.
        app = desktop.start(*command, "about:blank", title="Chromium", env=env)
        time.sleep(2)
        desktop.run("xdotool", "key", "ctrl+l", "type", "chrome://settings/appearance\n")
        desktop.window(TITLES[name])
        app.title = TITLES[name]
    else:
        app = desktop.start(*command, title=TITLES[name], env=env)
    time.sleep(3 if name in ("localc", "chromium") else 0.5)
    for tip in set(desktop.windows()) - before - {app.id}:
        desktop.run("xdotool", "windowactivate", "--sync", tip, "key", "Escape", "sleep", 1)
    return app


def pid_of(app):
    return int(re.search(r"\d+$", app.desktop.run("xprop", "-id", app.id, "_NET_WM_PID"))[0])
