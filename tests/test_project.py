"""The limits that the project sets itself, and the agreement of its docs and metadata with the program."""

import json
import re
import tomllib

from support.runner import AGENT, ROOT

SOURCE = AGENT.read_text("utf-8")


def usage_rows():
    return [line for line in (ROOT / "docs/usage.md").read_text("utf-8").splitlines() if line.startswith("|")]


def pages():
    return {path: path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]}


def flags(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text)) - {"--help"}


def signature(name, parameters, required):
    return name, ", ".join(parameter + "?" * (parameter not in required) for parameter in parameters)


def test_the_prompt_and_the_coding_tools_take_at_most_2600_bytes(deskhand):
    deskhand.do(flags=["--no-desktop"])
    (request,) = deskhand.server.requests
    size = len((request["messages"][0]["content"] + json.dumps(request["tools"], separators=(",", ":"))).encode())
    assert size <= 2600


def test_pyproject_and_the_inline_metadata_ask_for_the_same():
    block = re.search(r"(?ms)^# /// script$(.*?)^# ///$", SOURCE)[1]
    inline = tomllib.loads(re.sub(r"(?m)^# ?", "", block))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert inline == {key: project[key] for key in ("requires-python", "dependencies")}


def test_the_manual_has_a_row_for_each_flag_and_for_no_other(deskhand):
    documented = flags(" ".join(row.split("|")[1] for row in usage_rows()))
    assert documented == flags(deskhand.run("--help").stdout)


def test_every_command_in_the_docs_uses_real_flags(deskhand):
    commands = re.findall(r"(?:python3? agent\.py|run agent\.py|deskhand) ([^`\n|#]*)", "\n".join(pages().values()))
    assert commands and flags(" ".join(commands)) <= flags(deskhand.run("--help").stdout)


def test_the_manual_has_a_row_for_each_coding_tool_with_its_arguments(deskhand):
    deskhand.do(flags=["--no-desktop"])
    specs = {one["function"]["name"]: one["function"]["parameters"] for one in deskhand.server.requests[0]["tools"]}
    offered = dict(signature(name, spec["properties"], spec.get("required", [])) for name, spec in specs.items())
    rows = dict(re.findall(r"(?m)^\| `([a-z_]+)` \| `([^`]*)`", "\n".join(usage_rows())))
    assert offered == {name: arguments for name, arguments in rows.items() if name not in ("look", "act")}


def test_the_docs_name_each_environment_variable_and_no_other():
    def variables(text):
        return set(re.findall(r"\b(?:AGENT|OPENAI)_[A-Z_]+", text))

    assert variables("\n".join(pages().values())) == variables(SOURCE)


def test_links_between_the_pages_lead_somewhere():
    links = [(path, link) for path, text in pages().items() for link in re.findall(r"\]\(([^):#]+)[)#]", text)]
    assert links and [link for path, link in links if not (path.parent / link).exists()] == []


def test_the_readmes_first_screen_has_both_commands_and_ci_runs_the_tests_so():
    screen = "\n".join(pages()[ROOT / "README.md"].splitlines()[:40])
    assert 'python agent.py "' in screen and "python tests/run.py" in screen
    assert " tests/run.py" in (ROOT / ".ci/run").read_text()
