import signal

import pytest
from hypothesis import settings
from support.runner import Runner
from support.server import ScriptedServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A suite started with & ignores Ctrl-C, and so would every program that it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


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
