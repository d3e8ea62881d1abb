"""MCP servers for tests: published ones, installed once into .cache, and a mock for the faults."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

from support.runner import ROOT, needs

MOCK = Path(__file__).with_name("mock_mcp.py")
NODE_PACKAGES = [
    "@modelcontextprotocol/server-everything@2026.8.31",
    "@modelcontextprotocol/server-filesystem@2026.8.31",
    "mcp-remote@0.18.3",
    "vscode-jsonrpc@8.2.1",
]
PYTHON_PACKAGES = {1: ["mcp==1.30.0"], 2: ["mcp==2.4.1", "mcp-server-time==2026.10.19"]}


def installed(packages, install):
    """Return a folder that `install(folder)` has filled. It appears whole, so parallel workers need no lock."""
    folder = ROOT / ".cache" / "mcp" / hashlib.sha256(repr((sys.version, packages)).encode()).hexdigest()[:12]
    if not folder.exists():
        (draft := folder.with_name(f"draft-{os.getpid()}-{time.time_ns()}")).mkdir(parents=True)
        try:
            install(draft)
            draft.rename(folder)
        except OSError:
            if not folder.exists():
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


def node_folder():
    """The folder whose node_modules holds NODE_PACKAGES."""
    needs("node", "npm")

    def install(folder):
        (folder / "package.json").write_text("{}")
        command = [shutil.which("npm"), "install", "--no-audit", "--no-fund", "--ignore-scripts", *NODE_PACKAGES]
        subprocess.run(command, cwd=folder, check=True, timeout=900)

    return installed(NODE_PACKAGES, install)


def node_server(name, *arguments):
    script = node_folder() / "node_modules" / "@modelcontextprotocol" / f"server-{name}" / "dist" / "index.js"
    return {"command": "node", "args": [str(script), *map(str, arguments)]}


def sdk_server(major, *arguments):
    """An entry that runs a Python which has this major version of the official SDK."""

    def install(folder):
        uv = [sys.executable, "-m", "uv", "-q"]
        subprocess.run([*uv, "venv", "--relocatable", "--python", sys.executable, folder], check=True)
        command = [*uv, "pip", "install", "--compile-bytecode", "--python", folder, *PYTHON_PACKAGES[major]]
        subprocess.run(command, check=True, timeout=900)

    python = "Scripts/python.exe" if sys.platform == "win32" else "bin/python"
    return {"command": str(installed(PYTHON_PACKAGES[major], install) / python), "args": list(map(str, arguments))}


def configure(deskhand, **entries):
    """Write the entries to a file outside the project, and return the flags that run them unattended."""
    (path := deskhand.project.parent / "servers.json").write_text(json.dumps({"mcpServers": entries}))
    return "--yes", "--mcp-config", path


def offered(server):
    """The MCP tools in the model's first request, by name."""
    functions = [tool["function"] for tool in server.requests[0]["tools"]]
    return {function["name"]: function for function in functions if "__" in function["name"]}


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Mock:
    """An entry for mock_mcp.py with these habits, and the record of what reached it."""

    def __init__(self, deskhand, name="mock", **habits):
        self.record, spec = (deskhand.project.parent / f"{name}.{suffix}" for suffix in ("record", "json"))
        self.record.touch()
        spec.write_text(json.dumps(habits | {"record": str(self.record)}))
        self.entry = {"command": sys.executable, "args": ["-S", str(MOCK), str(spec)]}

    def heard(self, method):
        """The messages with this method. "start" gives one for each process, and None the answers to the mock."""
        messages = map(json.loads, self.record.read_text().split("\n")[:-1])
        return [message for message in messages if message.get("method") == method]
