"""A real model behind real servers. Slow, so it runs only when asked:

    tests/real/local-model.sh setup
    DESKHAND_REAL_MODEL=1 pytest -s tests/real

Each test has a network namespace of its own with nothing but loopback, so the usual ports are free, and no server
that the machine already runs can be found.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.runner import ROOT, Runner, finish, until

pytestmark = pytest.mark.skipif(not os.getenv("DESKHAND_REAL_MODEL"), reason="set DESKHAND_REAL_MODEL=1")

HERE = Path(__file__).parent
MODEL_FOLDER = Path(os.getenv("SMOL_DIR") or Path(os.getenv("XDG_CACHE_HOME") or "~/.cache", "smol3-server"))
MODEL_FOLDER = MODEL_FOLDER.expanduser()
PULLED = "127.0.0.1:5000/library/smol:latest"
PATIENCE = 900
FIX = "The test in test_calc.py fails because of a bug in calc.py. Fix calc.py, then run: python test_calc.py"
GREET = "Create hello.txt containing the word hello."

# Installs Ollama, which needs the network, without starting or seeking a server.
INSTALL_ONLY = """
import agent
agent.private_ollama(print)
"""


class Machine(Runner):
    """A runner in a loopback-only network namespace, with no backend named and no Ollama on its path."""

    def __init__(self, folder, server):
        super().__init__(folder, server)
        del self.env["OPENAI_BASE_URL"]
        paths = [path for path in os.get_exec_path() if not shutil.which("ollama", path=path)]
        self.env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *paths])
        self.env |= {"HOME": str(folder), "SMOL_DIR": str(MODEL_FOLDER), "PYTHONDONTWRITEBYTECODE": "1"}
        holder = ["unshare", "-rn", "sh", "-c", "ip link set lo up && echo up && exec cat"]
        self.processes = [subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)]
        assert self.processes[0].stdout.readline() == b"up\n"
        self.inside = ["nsenter", "-t", str(self.processes[0].pid), "--user", "--net", "--preserve-credentials"]

    def command(self, *arguments):
        return [*self.inside, "nice", "-n", "10", *super().command(*arguments)]

    def get(self, port, path):
        """The body that a port in the namespace answers with, or nothing."""
        curl = [*self.inside, "curl", "--noproxy", "*", "-sf", f"http://127.0.0.1:{port}{path}"]
        return subprocess.run(curl, capture_output=True).stdout

    def serve(self, port, ready_path, *command):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.processes.append(subprocess.Popen([*self.inside, *map(str, command)], env=self.env, **quiet))
        until(lambda: self.get(port, ready_path) or self.processes[-1].poll() is not None, PATIENCE)
        assert self.processes[-1].poll() is None, f"{command} did not start"

    def serve_ollama(self):
        self.serve(11434, "/api/version", HERE / "local-model.sh", "ollama", 11434)

    def serve_llama(self):
        self.serve(8080, "/health", HERE / "local-model.sh", "llama", 8080)

    def attend(self, *arguments):
        """Run at a terminal, pressing Enter at each request for leave; return the exit status and the screen."""
        child, screen = self.terminal(*arguments), ""
        while (seen := child.expect([r"Allow\? .*\] ", r"\[Y/n\] ", "Enter continue", child.delimiter], PATIENCE)) < 3:
            screen += child.before + child.after
            child.sendline("q" if seen == 2 else "")
        screen += child.before
        print("\n".join(line.split("\r")[-1] for line in screen.split("\r\n")))
        return finish(child), screen


@pytest.fixture
def machine(tmp_path, server):
    yield (machine := Machine(tmp_path, server))
    for child in machine.children:
        child.close(force=True)
    for process in reversed(machine.processes):
        process.terminate()
        process.communicate()
    shutil.rmtree(machine.home / "ollama", ignore_errors=True)  # Gigabytes, and pytest keeps its folders.


@pytest.mark.parametrize(("serve", "name"), [(Machine.serve_ollama, "Ollama"), (Machine.serve_llama, "llama-server")])
def test_a_real_model_fixes_a_failing_test_with_leave_given_at_a_terminal(machine, serve, name):
    test = "from calc import add\n\nassert add(2, 3) == 5\nprint('ok')\n"
    (machine.project / "calc.py").write_text("def add(a, b):\n    return a - b\n")
    (machine.project / "test_calc.py").write_text(test)
    serve(machine)
    status, screen = machine.attend("--model", "smol", "--max-steps", 10, FIX)
    assert name in screen.splitlines()[0]
    assert subprocess.run([sys.executable, "-B", "-c", test], cwd=machine.project).returncode == 0
    assert "user" in [approval["by"] for approval in machine.events("approval")]
    assert status == 0


@pytest.mark.parametrize(("asked", "expected"), [("", 16_384), ("6000", 6000), ("100000", 65_536)])
def test_ollama_loads_the_context_that_is_budgeted_for(machine, asked, expected):
    """The last case asks for more than the model was trained on. An oversized task makes Deskhand name its budget."""
    machine.serve_ollama()
    machine.env["AGENT_CONTEXT"] = asked
    done = machine.run("--model", "smol", "-", input="word " * 200_000, timeout=PATIENCE)
    assert f"does not fit a context of {expected}." in done.stderr
    assert [model["context_length"] for model in json.loads(machine.get(11434, "/api/ps"))["models"]] == [expected]


def test_an_installed_ollama_is_started_for_the_run_and_ended_after_it(machine, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/ollama").symlink_to(MODEL_FOLDER / "ollama-env/bin/ollama")
    machine.env["PATH"] += f"{os.pathsep}{tmp_path / 'bin'}"
    machine.env["OLLAMA_MODELS"] = str(MODEL_FOLDER / "models")
    status, screen = machine.attend("--max-steps", 6, GREET)
    assert "[Y/n]" not in screen and "smol-notools" not in screen
    assert "hello" in (machine.project / "hello.txt").read_text().lower()
    assert status == 0
    assert not machine.get(11434, "/api/version")


def test_a_private_ollama_is_installed_pulls_the_model_and_does_the_task(machine):
    outside = machine.env | {"HOME": os.environ["HOME"]}  # The user's own settings for pip apply.
    subprocess.run([sys.executable, "-c", INSTALL_ONLY], cwd=ROOT, env=outside, check=True, timeout=PATIENCE)
    machine.serve(5000, "/v2/library/smol/manifests/latest", sys.executable, HERE / "registry.py", 5000, MODEL_FOLDER)
    status, screen = machine.attend("--model", PULLED, "--max-steps", 6, GREET)
    assert screen.count("[Y/n]") == 1 and "100%" in screen and "GPU build" in screen
    assert "hello" in (machine.project / "hello.txt").read_text().lower()
    assert status == 0
    assert list(machine.home.glob("ollama/models/blobs/*")) and not machine.get(11434, "/api/version")


def test_declining_the_install_names_the_ways_to_give_a_backend(machine):
    child = machine.terminal(GREET)
    child.expect(r"MB.*GB.*\[Y/n\] ")
    child.sendline("n")
    child.expect("--base-url")
    assert finish(child) == 2
    assert not (machine.home / "ollama").exists()


def test_offline_the_install_fails_and_names_the_ways_to_give_a_backend(machine):
    done = machine.run("--yes", GREET, timeout=PATIENCE)
    assert done.returncode == 2
    assert "--base-url" in done.stderr


def test_offline_the_pull_fails_and_names_the_ways_to_give_a_backend(machine):
    machine.serve_ollama()
    done = machine.run("--yes", "--model", PULLED, GREET, timeout=PATIENCE)
    assert done.returncode == 2
    assert "Could not pull" in done.stderr and "--base-url" in done.stderr
