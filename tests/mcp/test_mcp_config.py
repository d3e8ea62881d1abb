"""Finding, reading and approving mcp_servers.json."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from support.mcp_peers import Mock, configure, offered
from support.runner import AGENT, ROOT, finish

FORMS = {
    "ours": '{"mcp_servers": [{"name": "mock", ENTRY}]}',
    "Claude": '{"globalShortcut": "", "mcpServers": {"mock": {ENTRY, "env": {}}}}',
    "VS Code": '// servers\n{"inputs": [], /* a */ "servers": {"mock": {"type": "stdio", ENTRY,},},}',
    "Notepad": '\ufeff{\r\n"mcpServers": {"mock": {ENTRY, "disabled": false}}\r\n}\r\n',
}


def listing(**entries):
    return json.dumps({"mcpServers": entries})


def answer(deskhand, *answers):
    """Run at a terminal with --yes, giving these answers; return all that was shown before the last."""
    child, screen = deskhand.terminal("--yes", "the task"), ""
    for one in answers:
        child.expect(r"Allow\? .*\] ")
        screen += child.before
        child.sendline(one)
    assert finish(child) == 0
    return screen


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_files_of_other_products_work_unchanged(deskhand, server, form):
    path = deskhand.file("given.json", form.replace("ENTRY", json.dumps(Mock(deskhand).entry)[1:-1]))
    deskhand.do(flags=["--mcp-config", path])
    assert "mock__echo" in offered(server)


def test_variables_are_filled_in_each_spelling(deskhand):
    deskhand.env |= {"WORD": 'a "b" \\ 好', "EMPTY": ""}
    spellings = {
        "${WORD}": 'a "b" \\ 好',
        "<${env:WORD}>": '<a "b" \\ 好>',
        "${WORD:-other}": 'a "b" \\ 好',
        "${UNSET:-other}": "other",
        "${UNSET:-}": "",
        "${UNSET:-C:\\数据}": "C:\\数据",
        "${EMPTY}": "",
        "${userHome}": str(Path.home()),
        "${workspaceFolder}": str(deskhand.project),
        "$WORD": "$WORD",
    }
    mock = Mock(deskhand)
    deskhand.do(flags=configure(deskhand, mock=mock.entry | {"args": [*mock.entry["args"], *spellings]}))
    assert [start["arguments"] for start in mock.heard("start")] == [list(spellings.values())]


@pytest.mark.parametrize("spelling", ["${MISSING}", "${input:MISSING}"])
def test_an_unset_variable_is_named_and_its_server_skipped(deskhand, spelling):
    mock = Mock(deskhand)
    done = deskhand.run(*configure(deskhand, mock=mock.entry | {"env": {"KEY": spelling}}), "the task")
    assert done.returncode == 0 and "MISSING" in done.stderr and not mock.heard("start")


def test_an_input_is_asked_for_at_a_terminal_and_not_shown(deskhand):
    mock = Mock(deskhand)
    child = deskhand.terminal(*configure(deskhand, mock=mock.entry | {"env": {"KEY": "${input:api-key}"}}), "the task")
    child.expect("api-key:")
    child.send("open-sesame\r")
    assert finish(child) == 0 and "sesame" not in child.before
    assert mock.heard("start")[0]["env"]["KEY"] == "open-sesame"


def test_a_child_gets_its_cwd_and_env_and_little_else(deskhand):
    deskhand.env |= {"OPENAI_API_KEY": "sk-0123456789abcdef", "AWS_SECRET_ACCESS_KEY": "private"}
    mock, folder = Mock(deskhand), deskhand.file("sub/file", "").parent
    entry = mock.entry | {"cwd": "sub", "env": {"WORD": "好", "PORT": 80, "UNSET": None}}
    deskhand.do(flags=configure(deskhand, mock=entry))
    [start] = mock.heard("start")
    assert folder.samefile(start["cwd"])
    assert (start["env"]["WORD"], start["env"]["PORT"], start["env"]["PATH"]) == ("好", "80", deskhand.env["PATH"])
    assert not start["env"].keys() & {"OPENAI_API_KEY", "AWS_SECRET_ACCESS_KEY", "AGENT_HOME", "UNSET"}


def test_a_disabled_entry_is_not_started(deskhand):
    mock = Mock(deskhand)
    deskhand.do(flags=configure(deskhand, mock=mock.entry | {"disabled": True}))
    assert not mock.heard("start")


def test_a_malformed_file_is_named_with_the_line(deskhand):
    path = deskhand.file("given.json", '{\n"mcpServers": {\n"a": {"command": "x" "args": []}\n}}')
    done = deskhand.run("--mcp-config", path, "the task")
    assert done.returncode == 2 and "given.json" in done.stderr and "line 3" in done.stderr


@pytest.mark.parametrize("text", [None, "[]", '{"mcp_servers": [{"command": "x"}]}', '{"mcpServers": {"a": "x"}}'])
def test_a_missing_or_misshapen_file_is_named(deskhand, text):
    done = deskhand.run("--mcp-config", deskhand.file("given.json", text) if text else "given.json", "the task")
    assert done.returncode == 2 and "given.json" in done.stderr


def test_the_shipped_examples_are_all_disabled(deskhand, server):
    entries = json.loads((ROOT / "mcp_servers.json").read_text())["mcp_servers"]
    assert len(entries) >= 2 and all(entry["disabled"] for entry in entries)
    assert "MCP" not in deskhand.run("the task").stderr and not offered(server)


def test_files_are_found_in_the_folder_beside_the_script_and_in_the_home(deskhand, server, tmp_path):
    for name, folder in {"here": deskhand.project, "beside": tmp_path / "bin", "home": deskhand.home}.items():
        folder.mkdir(exist_ok=True)
        (folder / "mcp_servers.json").write_text(listing(**{name: Mock(deskhand, name).entry}))
    copy = shutil.copy(AGENT, tmp_path / "bin")
    deskhand.command = lambda *arguments: [sys.executable, copy, *arguments]
    answer(deskhand, "y", "y", "y")
    assert {"here__echo", "beside__echo", "home__echo"} <= set(offered(server))


def test_a_shipped_example_does_not_hide_the_users_server_of_the_same_name(deskhand, server):
    name = json.loads((ROOT / "mcp_servers.json").read_text())["mcp_servers"][0]["name"]
    deskhand.home.mkdir()
    (deskhand.home / "mcp_servers.json").write_text(listing(**{name: Mock(deskhand).entry}))
    assert f"{name}: it is not approved" in deskhand.run("the task").stderr


def test_a_given_file_is_the_only_one_read(deskhand):
    deskhand.file("mcp_servers.json", "{ not even JSON")
    assert deskhand.run(*configure(deskhand), "the task").returncode == 0


def test_with_no_terminal_a_found_entry_is_skipped_even_under_yes(deskhand):
    mock = Mock(deskhand)
    deskhand.file("mcp_servers.json", listing(found=mock.entry))
    done = deskhand.run("--yes", "the task")
    assert done.returncode == 0 and "found" in done.stderr and "--mcp-config" in done.stderr
    assert not mock.heard("start")


def test_a_found_entry_is_shown_whole_and_enter_does_not_approve_it(deskhand):
    mock = Mock(deskhand)
    deskhand.file("mcp_servers.json", listing(found=mock.entry | {"env": {"NODE_OPTIONS": "x" * 3000 + "\x1b[2K"}}))
    screen = answer(deskhand, "", "n")
    assert all(part in screen for part in (*mock.entry["args"], "NODE_OPTIONS", "x" * 3000))
    assert "\x1b[2K" not in screen and not mock.heard("start")


def test_an_approval_lasts_until_the_entry_or_the_folder_changes(deskhand, tmp_path):
    mock = Mock(deskhand)
    path = deskhand.file("mcp_servers.json", listing(found=mock.entry))
    answer(deskhand, "y")
    answer(deskhand)
    deskhand.do()
    assert len(mock.heard("start")) == 3 and list(deskhand.project.iterdir()) == [path]
    copy = shutil.copytree(deskhand.project, tmp_path / "copy")
    path.write_text(listing(found=mock.entry | {"env": {"A": "1"}}))
    answer(deskhand, "n")
    deskhand.project = copy
    answer(deskhand, "n")
    assert len(mock.heard("start")) == 3
