import signal

import pytest
from hypothesis import settings
from support.desktop import Desktop
from support.runner import Runner
from support.server import ScriptedServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A suite started with & ignores Ctrl-C, and one under nohup a hang-up, and so would every program that it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture
def server():
    with ScriptedServer(strict=True) as server:
        yield server


@pytest.fixture
def deskhand(tmp_path, server):
    yield (runner := Runner(tmp_path, server))
    for child in runner.children:
        child.close(force=True)
    for process in runner.processes:
        process.kill()
        process.wait()


@pytest.fixture(scope="session")
def shared_desktop():
    with Desktop() as desktop:
        yield desktop


@pytest.fixture
def desktop(shared_desktop):
    """A private desktop with no windows. To run the agent on it: `deskhand.env |= desktop.variables`."""
    shared_desktop.clear()
    yield shared_desktop
    shared_desktop.end(shared_desktop.lasting)
