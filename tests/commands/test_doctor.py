"""--doctor: a line for each check, a fix for each failure, and no change to anything."""

import json
import re
import socket
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from support.backends import Ollama, lm_studio, vllm
from support.isolation import isolated
from support.mcp_peers import MOCK
from support.runner import AGENT, posix_only
from support.server import error

DESKTOP = ["display", "capture", "input", "screen size", "accessibility", "OCR"]
CHECKS = ["Python", "packages", "backend", "model", "context", "MCP", *DESKTOP]

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a desktop")


def doctor(deskhand, *flags, status=0):
    """Give each check's mark and words, by its label. Outside Linux, the machine's own desktop is left alone."""
    before = sorted(deskhand.project.parent.rglob("*"))
    done = deskhand.run("--doctor", *flags, *([] if sys.platform == "linux" else ["--no-desktop"]))
    assert done.returncode == status and "Traceback" not in done.stderr, done.stdout + done.stderr
    assert sorted(deskhand.project.parent.rglob("*")) == before and not deskhand.server.requests
    lines = [re.fullmatch(r"(ok|FAIL|--) +(.+?): (.+)", line) for line in done.stdout.splitlines()]
    return {line[2]: f"{line[1]} {line[3]}" for line in lines}


def failures(lines):
    return {label: words for label, words in lines.items() if words.startswith("FAIL")}


def use_python_lacking(deskhand, folder, *packages):
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(packages):
            (site / entry.name).symlink_to(entry)
    deskhand.command = lambda *arguments: [folder / "bin/python", AGENT, *arguments]
    deskhand.env.pop("UV", None)


def test_each_check_has_a_line_and_having_no_display_is_no_failure(deskhand, server):
    vllm(server)
    lines = doctor(deskhand)
    assert list(lines) == CHECKS and not deskhand.home.exists()
    assert (lines["model"], lines["context"]) == ("ok base", "ok 32,768 tokens") and "vLLM" in lines["backend"]
    assert all(lines[label].startswith("--") for label in DESKTOP)


def test_a_working_desktop_passes_and_gets_no_input(deskhand, desktop):
    app = desktop.form("gtk3", ["entry:Name"], ["canvas"])
    desktop.copy(b"kept")
    deskhand.env |= desktop.variables
    resting, lines = desktop.pointer(), doctor(deskhand)
    assert list(lines) == CHECKS and all(words.startswith("ok") for words in lines.values())
    assert "1920 x 1080" in lines["screen size"]
    app.expect()
    assert not app.events() and desktop.pointer() == resting and desktop.paste() == b"kept"


def test_each_broken_part_of_a_desktop_is_named_with_its_fix(deskhand, desktop):
    broken = deskhand.file("broken/onnxruntime.py", "raise ImportError('no such library')").parent
    deskhand.env |= desktop.variables | {"PATH": str(broken), "PYTHONPATH": str(broken)}
    deskhand.env["DBUS_SESSION_BUS_ADDRESS"] = f"unix:path={broken}/bus"
    failed = failures(doctor(deskhand, status=1))
    assert list(failed) == ["input", "accessibility", "OCR"]
    assert "apt install" in failed["input"] and "at-spi2-core" in failed["accessibility"]
    assert "Reinstall" in failed["OCR"]


@linux_only
@isolated
def test_a_display_that_does_not_answer_is_a_failure_unless_the_desktop_is_left_out(deskhand):
    deskhand.env["DISPLAY"] = ":58999"
    lines = doctor(deskhand, status=1)
    assert list(lines) == CHECKS and list(failures(lines)) == ["display"] and "XAUTHORITY" in lines["display"]
    doctor(deskhand, "--no-desktop")
    deskhand.env |= {"WAYLAND_DISPLAY": "absent", "DBUS_SESSION_BUS_ADDRESS": f"unix:path={deskhand.project}/bus"}
    assert "XWayland" in failures(doctor(deskhand, status=1))["input"]


@linux_only
@isolated
def test_having_no_backend_is_no_failure_and_starts_none(deskhand):
    del deskhand.env["OPENAI_BASE_URL"]
    deskhand.env.pop("OLLAMA_HOST", None)
    lines = doctor(deskhand)
    assert list(lines) == CHECKS and "first task" in lines["backend"]


def test_a_named_backend_that_does_not_answer_is_a_failure(deskhand):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        lines = doctor(deskhand, "--base-url", f"127.0.0.1:{closed.getsockname()[1]}", status=1)
    assert list(lines) == CHECKS and list(failures(lines)) == ["backend"] and "--base-url" in lines["backend"]


def test_a_missing_key_a_missing_model_and_too_large_a_context_each_have_their_fix(deskhand, server):
    server.routes["/v1/models"] = error(401, "no key")
    assert "OPENAI_API_KEY" in failures(doctor(deskhand, status=1))["backend"]
    vllm(server)
    assert "--model one of base" in failures(doctor(deskhand, "--model", "absent", status=1))["model"]
    deskhand.env["AGENT_CONTEXT"] = "64000"
    assert "32,768. Lower it" in failures(doctor(deskhand, status=1))["context"]


def test_no_model_is_pulled_copied_or_loaded(deskhand, server):
    Ollama(server, num_ctx=40_000)
    assert "40,000" in doctor(deskhand)["context"]
    assert "offers to pull" in doctor(deskhand, "--model", "absent")["model"]
    lm_studio(server)
    doctor(deskhand)
    assert {path for method, path, *_ in server.seen if method == "POST"} == {"/api/show"}


def test_only_an_approved_mcp_server_is_started(deskhand):
    marks = {"command": sys.executable, "args": ["-c", "open('started', 'w')"]}
    deskhand.file("mcp_servers.json", json.dumps({"mcpServers": {"found": marks}}))
    assert "not approved" in doctor(deskhand, "--yes")["MCP found"]
    mock = {"command": sys.executable, "args": ["-B", str(MOCK), str(deskhand.file("spec.json", "{}"))]}
    named = deskhand.file("named.json", json.dumps({"mcpServers": {"mock": mock}}))
    assert re.fullmatch(r"ok \d+ tools", doctor(deskhand, "--mcp-config", named)["MCP mock"])


def test_each_broken_mcp_entry_has_its_fix(deskhand):
    entries = {
        "absent": {"command": "no-such-program"},
        "dies": {"command": sys.executable, "args": ["-c", "exit('no licence')"], "framing": "line"},
        "unset": {"command": "${NO_SUCH_VARIABLE}"},
    }
    named = deskhand.file("named.json", json.dumps({"mcpServers": entries}))
    failed = failures(doctor(deskhand, "--mcp-config", named, status=1))
    assert "Install it" in failed["MCP absent"] and "NO_SUCH_VARIABLE is not set" in failed["MCP unset"]
    assert "Fix its entry" in failed["MCP dies"]
    deskhand.file("mcp_servers.json", "{")
    assert "Fix the MCP servers in" in failures(doctor(deskhand, status=1))["MCP"]


@posix_only
def test_packages_that_the_first_use_installs_are_no_failure_unless_it_could_not(deskhand, tmp_path_factory):
    use_python_lacking(deskhand, tmp_path_factory.mktemp("python"), "rignore")
    lines = doctor(deskhand)
    assert list(lines) == CHECKS and lines["packages"] == "ok the first use installs rignore"
    use_python_lacking(deskhand, tmp_path_factory.mktemp("python"), "rignore", "pip")
    assert "no pip: install it" in failures(doctor(deskhand, status=1))["packages"]


def test_ocr_that_the_first_use_installs_is_no_failure(deskhand, desktop, tmp_path_factory):
    use_python_lacking(deskhand, tmp_path_factory.mktemp("python"), "rapidocr")
    deskhand.env |= desktop.variables
    assert doctor(deskhand)["OCR"] == "ok the first use installs rapidocr"
