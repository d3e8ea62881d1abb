"""Entries as people and other products write them, and what a server inherits."""

import json

import pytest
from support.mcp_peers import Mock, configure, offered
from support.server import call

INHERITED = ["HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "ALL_PROXY", "NO_PROXY", "no_proxy", "SSL_CERT_DIR"]
INHERITED += ["REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "UV_NATIVE_TLS", "PROGRAMFILES", "PROGRAMFILES(X86)"]
KEY = "sk-made-up-0123456789"


def environment_of(mock):
    return mock.heard("start")[0]["env"]


def test_proxies_certificates_and_program_folders_are_passed_on(deskhand):
    given = {name: str(deskhand.project) if "CERT" in name else deskhand.server.url for name in INHERITED}
    deskhand.env |= given
    deskhand.do(flags=configure(deskhand, mock=(mock := Mock(deskhand)).entry))
    assert {name: environment_of(mock).get(name) for name in given} == given


def test_the_api_key_is_filled_in_only_where_an_entry_asks_and_is_kept_nowhere(deskhand):
    deskhand.env["OPENAI_API_KEY"] = KEY
    asking, other = Mock(deskhand, "asking"), Mock(deskhand, "other")
    env = {"OPENAI_API_KEY": "${OPENAI_API_KEY}", "TOKEN": "Bearer ${env:OPENAI_API_KEY}"}
    flags = configure(deskhand, asking=asking.entry | {"env": env}, other=other.entry)
    deskhand.do(call("asking__leak"), flags=flags)
    assert [environment_of(asking)[name] for name in env] == [KEY, f"Bearer {KEY}"]
    assert KEY not in str(environment_of(other))
    assert not any(KEY in path.read_text("utf-8") for path in deskhand.home.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "shape",
    [
        '{"mock": ENTRY}',
        '{"editor.fontSize": 14, "mcp": {"inputs": [], "servers": {"mock": ENTRY}}}',
    ],
    ids=["a bare map", "VS Code's settings"],
)
def test_servers_are_found_in_a_file_of_any_usual_shape(deskhand, shape):
    path = deskhand.file("../servers.json", shape.replace("ENTRY", json.dumps(Mock(deskhand).entry)))
    deskhand.do(flags=["--mcp-config", path])
    assert "mock__echo" in offered(deskhand.server)


def test_an_env_file_is_read_and_env_wins_over_it(deskhand):
    deskhand.file(".env", '\ufeffFIRST=1\r\n# A comment.\r\nexport QUOTED="a b#c"\r\nBOTH=file\r\nSIGN=pa$${x}\r\n')
    entry = (mock := Mock(deskhand)).entry | {"envFile": "${workspaceFolder}/.env", "env": {"BOTH": "entry"}}
    done = deskhand.run(*configure(deskhand, mock=entry, lost=mock.entry | {"envFile": "absent.env"}), "task")
    found = [environment_of(mock).get(name) for name in ("FIRST", "QUOTED", "BOTH", "SIGN")]
    assert found == ["1", "a b#c", "entry", "pa$${x}"] and "absent.env" in done.stderr


@pytest.mark.parametrize("is_whole", [True, False], ids=["a whole entry", "the one key"])
def test_a_later_files_disabled_turns_off_an_earlier_files_server(deskhand, is_whole):
    entry = Mock(deskhand).entry
    deskhand.file(deskhand.home / "mcp_servers.json", json.dumps({"mcpServers": {"unwanted": entry, "wanted": entry}}))
    later = (entry if is_whole else {}) | {"disabled": True}
    deskhand.file("mcp_servers.json", json.dumps({"mcpServers": {"unwanted": later}}))
    said = deskhand.run("task").stderr
    assert "server wanted: it is not approved" in said and "unwanted" not in said
