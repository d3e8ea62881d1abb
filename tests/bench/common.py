"""What the benchmarks share: measuring a process, printing a table, and installing and starting the peers."""

import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

from support.runner import AGENT, ROOT  # noqa: E402

CACHE = ROOT / ".cache"
PEERS = CACHE / "peers"
NODE_PACKAGES = {"pi": "@mariozechner/pi-coding-agent@0.73", "codex": "@openai/codex@0.177"}
MINI_PACKAGE = "mini-swe-agent==2.4.*"
MINI_SUBMITS = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
CODEX_CONFIG = """model = "{model}"
model_provider = "bench"
check_for_update_on_startup = false
analytics.enabled = false
model_providers.bench = {{ name = "bench", base_url = "{url}", wire_api = "responses" }}
"""


@dataclass
class Measured:
    started: float
    seconds: float
    megabytes: float
    output: str


def measure(command, statuses=(0,), **options):
    """Run a command to its end. Memory is the peak resident size of its largest process, by GNU time."""
    with tempfile.NamedTemporaryFile("r") as peak, tempfile.TemporaryFile("w+", errors="replace") as output:
        timed = ["time", "-q", "-f", "%M", "-o", peak.name, *map(str, command)]
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        started = time.perf_counter()
        status = subprocess.run(timed, **streams | options).returncode
        seconds = time.perf_counter() - started
        output.seek(0)
        text = output.read()
        if status not in statuses:
            sys.exit(f"{command} ended with status {status}:\n{text[-2000:]}")
        return Measured(started, seconds, int(peak.read()) / 1024, text)


def table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)


def conditions():
    system = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}"
    return f"{system}, load average {os.getloadavg()[0]:.1f} at the end."


def install(names):
    """Install those of the named peers that are not yet in the cache folder. Needs npm and uv."""
    for name in NODE_PACKAGES.keys() & names:
        if not (PEERS / "node/node_modules/.bin" / name).exists():
            subprocess.run(["npm", "install", "--silent", "--prefix", PEERS / "node", NODE_PACKAGES[name]], check=True)
    if "mini-swe-agent" in names and not (PEERS / "mini/bin/mini").exists():
        subprocess.run(["uv", "venv", "-q", "--allow-existing", PEERS / "mini"], check=True)
        subprocess.run(["uv", "pip", "install", "--compile-bytecode", "-p", PEERS / "mini", MINI_PACKAGE], check=True)


def go_offline():
    """Start this script again in a network namespace that has nothing but loopback."""
    if not os.getenv("BENCH_OFFLINE"):
        inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, *sys.argv]
        os.execvpe("unshare", ["unshare", "-rn", *inside], os.environ | {"BENCH_OFFLINE": "1"})


def scratch_environment(home):
    """An environment that holds none of the user's settings or keys."""
    home.mkdir(parents=True, exist_ok=True)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    return {"PATH": path, "HOME": str(home), "AGENT_HOME": str(home / "deskhand"), "LANG": "C.UTF-8"}


def launch(name, task, url, model, home, context=128_000):
    """Return the command and environment that give one unattended task to an agent.

    A name that ends in .py is another copy of agent.py, for comparing versions.
    """
    env, node = scratch_environment(home), PEERS / "node/node_modules/.bin"
    if name == "pi":
        models = [{"id": model, "contextWindow": context}]
        provider = {"baseUrl": url, "api": "openai-completions", "apiKey": "none", "models": models}
        provider["compat"] = {"supportsDeveloperRole": False}
        (home / ".pi/agent").mkdir(parents=True, exist_ok=True)
        (home / ".pi/agent/models.json").write_text(json.dumps({"providers": {"bench": provider}}))
        # By default it keeps 16,384 tokens in reserve, and so would compact a small context at once.
        (home / ".pi/agent/settings.json").write_text(json.dumps({"compaction": {"reserveTokens": context // 4}}))
        env |= {"PI_OFFLINE": "1", "PI_TELEMETRY": "0"}
        return [node / "pi", "--provider", "bench", "--model", model, "-p", task], env
    if name == "mini-swe-agent":
        env |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "MSWEA_CONFIGURED": "true"}
        env |= {"MSWEA_COST_TRACKING": "ignore_errors", "OPENAI_API_BASE": url, "OPENAI_API_KEY": "none"}
        return [PEERS / "mini/bin/mini", "-y", "--exit-immediately", "-l0", "-m", f"openai/{model}", "-t", task], env
    if name == "codex":
        (home / ".codex").mkdir(exist_ok=True)
        (home / ".codex/config.toml").write_text(CODEX_CONFIG.format(model=model, url=url))
        return [node / "codex", "exec", "--skip-git-repo-check", "-s", "workspace-write", task], env
    if name.endswith(" loop"):
        return [sys.executable, HERE / f"{name.replace(' ', '_')}.py", url, model, task], env
    script = Path(name).resolve() if name.endswith(".py") else AGENT
    env["AGENT_CONTEXT"] = str(context)
    return [sys.executable, script, "--yes", "--max-steps=1000", "--base-url", url, "--model", model, task], env
