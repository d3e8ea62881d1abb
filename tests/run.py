"""Run the tests on any machine with Python 3.11 or later: python tests/run.py [pytest arguments]

The first run makes .venv and installs the packages that pyproject.toml lists; later runs use it again.
"""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PROGRAMS = VENV / ("Scripts" if sys.platform == "win32" else "bin")
PYTHON = PROGRAMS / ("python.exe" if sys.platform == "win32" else "python")
INSTALLED = VENV / "installed.txt"  # Written last, so an interrupted set-up is done again.


def requirements():
    try:
        import tomllib
    except ImportError:
        sys.exit("The tests need Python 3.11 or later: get it from python.org.")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    return project["project"]["dependencies"] + project["dependency-groups"]["test"]


def set_up(wanted):
    if not PYTHON.exists() or subprocess.run([PYTHON, "-m", "pip", "--version"], capture_output=True).returncode:
        INSTALLED.unlink(missing_ok=True)
        if subprocess.call([sys.executable, "-m", "venv", VENV]):
            sys.exit("Could not make .venv. On Debian or Ubuntu: apt install python3-venv")
    if not INSTALLED.exists() or INSTALLED.read_text().splitlines() != wanted:
        if subprocess.call([PYTHON, "-m", "pip", "install", "--no-user", *wanted]):
            sys.exit("Could not install the packages. Mend what pip reports above, and run this again.")
        INSTALLED.write_text("\n".join(wanted))


def main():
    set_up(requirements())
    path = f"{PROGRAMS}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    pytest = [PYTHON, "-m", "pytest", "-n", "2", *sys.argv[1:]]
    sys.exit(subprocess.call(pytest, cwd=ROOT, env={**os.environ, "PATH": path}))


if __name__ == "__main__":
    main()
