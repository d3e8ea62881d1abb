"""A real model uses a real MCP server. It runs only when asked; test_real_model.py says how."""

from support.mcp_peers import configure, sdk_server
from test_real_model import PATIENCE, machine, pytestmark  # noqa: F401

TASK = "Use the time__convert_time tool to convert 12:00 from UTC to Asia/Tokyo, and tell me the time in Tokyo."


def test_a_real_model_answers_from_a_real_server(machine):  # noqa: F811
    flags = configure(machine, time=sdk_server(2, "-m", "mcp_server_time", "--local-timezone", "UTC"))
    machine.serve_llama()
    done = machine.run(*flags, "--model", "smol", "--max-steps", 5, TASK, timeout=PATIENCE)
    print(done.stderr, done.stdout)
    assert any(one["tool"] == "time__convert_time" and one["ok"] for one in machine.events("result"))
    assert done.returncode == 0 and ("21:00" in done.stdout or "9:00" in done.stdout)
