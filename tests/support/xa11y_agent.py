"""agent.py, with the tree of Windows and macOS in place of Linux's own. xa11y has a backend for all three."""

import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[2])

import agent  # noqa: E402

if __name__ == "__main__":
    agent.Atspi = agent.Xa11y
    agent.main()
