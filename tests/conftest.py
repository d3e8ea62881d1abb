import pytest
from hypothesis import settings
from support.runner import Runner
from support.server import ScriptedServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def server():
    with ScriptedServer() as server:
        yield server


@pytest.fixture
def deskhand(tmp_path, server):
    yield (runner := Runner(tmp_path, server))
    for child in runner.children:
        child.close(force=True)
    for process in runner.processes:
        process.kill()
        process.wait()
