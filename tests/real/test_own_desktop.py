"""A whole job on this machine's own desktop. It takes the pointer and the keyboard, so it runs only when asked:

    DESKHAND_DESKTOP=1 python tests/run.py tests/real/test_own_desktop.py -n 0

On macOS the terminal needs the Accessibility and Screen Recording permissions. On Linux the desktop is a private one.
"""

import os
import shlex
import sys

import pytest
from support import job
from support.desktop import SYSTEM_PYTHON

pytestmark = pytest.mark.skipif(not os.getenv("DESKHAND_DESKTOP"), reason="set DESKHAND_DESKTOP=1")


@pytest.fixture
def agent(deskhand, request):
    if sys.platform == "linux":
        deskhand.env |= request.getfixturevalue("desktop").variables
    yield deskhand
    job.close(deskhand)


def test_the_doctor_finds_nothing_wrong(agent):
    done = agent.run("--doctor")
    assert done.returncode == 0 and "ok   accessibility" in done.stdout, done.stdout


def test_a_whole_job_is_done_in_a_real_window(agent):
    if sys.platform == "win32":
        job.do(agent, f'start "" /b "{sys.executable}" "{job.WINDOW}"')
    else:
        python = SYSTEM_PYTHON if sys.platform == "linux" else sys.executable
        job.do(agent, f"{shlex.join([python, str(job.WINDOW)])} &")
