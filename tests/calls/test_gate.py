"""The gate, driven through a real pseudo-terminal wherever it asks."""

import shlex
import threading
import time

import pytest
from support.runner import finish, needs, posix_only, until
from support.server import Raw, call, calls, sse

pytestmark = posix_only
pexpect = pytest.importorskip("pexpect")
QUESTION = r"Allow\? \[.*?\]"


def answer(child, *answers):
    """Answer that many questions, and return what was shown before each."""
    shown = []
    for text in answers:
        child.expect(QUESTION)
        shown.append(child.before)
        child.sendline(text)
    return shown


def touch(name):
    return call("shell", command=f"touch {name}")


def write(path):
    return call("write_file", path=str(path), content="new\n")


def made(deskhand):
    return sorted(path.name for path in deskhand.project.iterdir())


def test_enter_and_y_approve_and_n_refuses(deskhand):
    child = deskhand.terminal("task", script=map(touch, "abcd"))
    answer(child, "", "y", "n", "Y")
    assert finish(child) == 0
    assert made(deskhand) == ["a", "b", "d"] and "DENIED" in deskhand.server.results[2]


def test_other_text_refuses_and_reaches_the_model_as_the_users_words(deskhand):
    child = deskhand.terminal("task", script=[calls(*[("shell", {"command": f"touch {name}"}) for name in "ab"])])
    answer(child, "yes but call it café")
    assert finish(child) == 0 and made(deskhand) == []
    messages = deskhand.server.requests[-1]["messages"]
    assert [message["role"] for message in messages[-5:]] == ["assistant", "tool", "tool", "assistant", "user"]
    assert messages[-1]["content"] == "yes but call it café"


def test_q_ends_the_run(deskhand):
    child = deskhand.terminal("task", script=[touch("a")])
    answer(child, "q")
    assert finish(child) == 130
    assert made(deskhand) == [] and len(deskhand.server.requests) == 1


def test_e_edits_a_command_or_a_text_and_asks_again(deskhand):
    child = deskhand.terminal("task", script=[touch("a"), call("write_file", path="f", content="draft")])
    for prompt in ("command:", "content:"):
        answer(child, "e")
        child.expect(prompt)
        child.send("2\r")
        answer(child, "")
    assert finish(child) == 0
    assert made(deskhand) == ["a2", "f"] and (deskhand.project / "f").read_text() == "draft2"
    assert "touch a2" in deskhand.server.results[0]


def test_always_covers_that_exact_command_only(deskhand):
    needs("git")
    deskhand.file("a", "")
    commands = ["git status", "git status", "git status && rm a", "git status $(rm a)"]
    child = deskhand.terminal("task", script=[call("shell", command=command) for command in commands])
    answer(child, "a", "n", "n")
    assert finish(child) == 0 and made(deskhand) == ["a"]
    assert [event["by"] for event in deskhand.events("approval")] == ["user", "always"]


def test_always_for_edits_spares_dot_folders_the_agents_own_files_and_the_outside(deskhand, tmp_path):
    (deskhand.project / "link").symlink_to(tmp_path)
    guarded = [".git/hooks/pre-commit", "src/.ci/run", "AGENTS.md", "mcp_servers.json", "../out", "link/out"]
    child = deskhand.terminal("task", script=[*map(write, ["a", "src/b", *guarded]), touch("c")])
    answer(child, "a", *["n"] * (len(guarded) + 1))
    assert finish(child) == 0
    assert made(deskhand) == ["a", "link", "src"] and not (tmp_path / "out").exists()
    assert [event["by"] for event in deskhand.events("approval")] == ["user", "always"]


def test_allow_covers_commands_that_start_with_its_words_and_hold_no_operator(deskhand):
    others = ["echo okay", "echo ok; touch a", "echo ok && touch a", "echo ok | tee a", "echo ok > a"]
    others += ["echo ok $(touch a)", "echo ok `touch a`", "echo ok\ntouch a"]
    script = [call("shell", command=command) for command in ["echo ok then", *others]]
    child = deskhand.terminal("--allow", "echo ok", "--allow", " ", "task", script=script)
    answer(child, *["n"] * len(others))
    assert finish(child) == 0 and made(deskhand) == []
    assert [event["by"] for event in deskhand.events("approval")] == ["--allow"]


def test_reading_inside_is_free_and_outside_or_secret_asks_whatever_the_link(deskhand, tmp_path):
    deskhand.file("plain", "public")
    deskhand.file(".env", "hush")
    (tmp_path / "project-two").mkdir()
    (tmp_path / "project-two/note").write_text("hush")
    (deskhand.project / "out").symlink_to(tmp_path / "project-two")
    (deskhand.project / "harmless").symlink_to(".env")
    script = [call("read_file", path=path) for path in ("plain", ".env", "harmless", "out/note", "../project-two/note")]
    script += [call("search", pattern="h.sh", path=path) for path in ("out", "..", ".env")]
    child = deskhand.terminal("task", script=script)
    shown = answer(child, *["n"] * 7)
    assert finish(child) == 0
    assert deskhand.server.results[0] == "public" and b"hush" not in deskhand.server.bodies[-1]
    assert "read .env" in shown[1] and "project-two/note" in shown[2]


def test_keys_typed_while_the_model_streams_are_thrown_away(deskhand):
    typed = threading.Event()

    def stream():
        yield sse({"content": "Let me see."}).body.split(b"\n\n")[0] + b"\n\n"
        typed.wait(60)
        yield touch("a").body

    child = deskhand.terminal("task", script=[Raw(stream())])
    child.expect("Let me see")
    child.sendline("y")
    child.expect("y\r\n")  # The echo: the keys are in the terminal's queue.
    typed.set()
    answer(child, "n")
    assert finish(child) == 0 and made(deskhand) == []


def test_a_doubled_enter_does_not_approve_the_next_call(deskhand):
    child = deskhand.terminal("task", script=[touch("a"), touch("b")])
    child.delaybeforesend = None
    child.expect(QUESTION)
    first = time.monotonic()
    child.send("\n\n")
    child.expect(QUESTION)
    assert time.monotonic() - first >= 0.3
    child.sendline("n")
    assert finish(child) == 0 and made(deskhand) == ["a"]


def test_the_whole_command_is_shown_with_controls_made_visible(deskhand):
    long = "echo " + "x" * 5000 + "; touch middle; echo " + "y" * 5000
    commands = ["touch x #\r\x1b[2Kls", "echo \u202egnp.exe\u2066 \x9b2K\x08", long]
    child = deskhand.terminal("task", script=[call("shell", command=command) for command in commands])
    hidden, reordered, whole = answer(child, "n", "n", "n")
    assert r"touch x #\r\x1b[2Kls" in hidden and "\x1b[2Kls" not in hidden
    assert r"echo \u202egnp.exe\u2066 \x9b2K\x08" in reordered and long in whole


def test_controls_from_a_tool_or_the_model_never_reach_the_terminal_raw(deskhand):
    deskhand.file("a", "\x1b]0;hi\a")
    script = [call("shell", command="cat a"), call("read_file", path="a"), write("\x1b]0;hi\a"), "so \x1b]0;hi\a"]
    child = deskhand.terminal("--yes", "task", script=script)
    assert finish(child) == 0
    assert "\x1b]" not in child.before and "\a" not in child.before and r"\x1b]0;hi" in child.before


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_change_is_shown_as_a_diff_in_colour_unless_no_color_is_set(deskhand, no_color):
    deskhand.env["NO_COLOR"] = no_color
    deskhand.file("a", "one\ntwo\n")
    child = deskhand.terminal("task", script=[call("edit_file", path="a", old="two", new="deux")])
    (shown,) = answer(child, "")
    assert "-two" in shown and "+deux" in shown
    assert "\x1b" not in shown if no_color else "\x1b[31m-two" in shown and "\x1b[32m+deux" in shown


@pytest.mark.parametrize("existed", [True, False])
def test_a_file_saved_while_the_question_waits_is_left_alone(deskhand, existed):
    if existed:
        deskhand.file("a", "old\n")
    child = deskhand.terminal("task", script=[write("a")])
    child.expect(QUESTION)
    path = deskhand.file("a", "the user's\n")
    child.sendline("")
    assert finish(child) == 0
    assert path.read_text() == "the user's\n" and "changed since" in deskhand.server.results[0]
    deskhand.run("--undo", "last")
    assert path.read_text() == "the user's\n"


def test_a_question_with_no_terminal_ends_the_run_with_status_3(deskhand):
    done = deskhand.run("task", script=[touch("a")], input="y\ny\n")
    assert (done.returncode, done.stdout, made(deskhand)) == (3, "", [])
    assert "--yes" in done.stderr and len(deskhand.server.requests) == 1


def test_the_end_of_input_at_a_question_ends_the_run_with_status_3(deskhand):
    child = deskhand.terminal("task", script=[touch("a")])
    child.expect(QUESTION)
    child.sendeof()
    assert finish(child) == 3 and made(deskhand) == []


def test_questions_go_to_the_terminal_when_the_task_came_from_a_pipe(deskhand):
    deskhand.server.script.append(touch("a"))
    line = f"echo piped words | {shlex.join(deskhand.command('explain', '-'))}"
    child = pexpect.spawn("sh", ["-c", line], cwd=deskhand.project, env=deskhand.env, encoding="utf-8")
    deskhand.children.append(child)
    answer(child, "y")
    assert finish(child) == 0 and made(deskhand) == ["a"]
    assert deskhand.server.requests[0]["messages"][1]["content"] == "explain piped words"


def test_ctrl_c_at_a_question_pauses_and_a_second_exits(deskhand):
    child = deskhand.terminal("task", script=[touch("a")])
    child.expect(QUESTION)
    child.sendintr()
    child.expect("Enter continue")
    child.sendintr()
    assert finish(child) == 130 and made(deskhand) == []
    assert "Traceback" not in child.before


def test_waiting_for_the_model_shows_a_sign_of_life_and_ctrl_c_cancels_it(deskhand):
    release = threading.Event()
    child = deskhand.terminal("task", script=[lambda _: release.wait(60) and "too late", "the answer"])
    until(lambda: deskhand.server.requests, 60)
    child.expect(r"thinking \d+ s")
    child.sendintr()
    child.expect("Enter continue")
    release.set()
    child.sendline("")
    assert finish(child) == 0
    assert "the answer" in child.before and "too late" not in child.before


def test_the_key_goes_to_the_server_and_to_no_child_or_log(deskhand):
    deskhand.env["OPENAI_API_KEY"] = key = "sk-made-up-0123456789"
    deskhand.file("notes", f"key = {key}\n")
    script = [call("shell", command="env"), call("read_file", path="notes")]
    done = deskhand.run("--yes", "--json", "task", script=script)
    assert {headers["Authorization"] for _, _, headers, _ in deskhand.server.seen} == {f"Bearer {key}"}
    assert "PATH=" in deskhand.server.results[0] and key not in deskhand.server.results[0]
    assert key not in done.stdout + deskhand.log.read_text()


@pytest.mark.parametrize("closing", ["<&-", ">&-", "2>&-"])
def test_a_closed_stream_is_as_an_empty_one(deskhand, closing):
    usual = deskhand.command
    deskhand.command = lambda *arguments: ["sh", "-c", f"exec {shlex.join(usual(*arguments))} {closing}"]
    assert deskhand.run("task", script=[touch("a")]).returncode == 3
    assert deskhand.run("--yes", "task", "-", script=[touch("b")]).returncode == 0
    assert made(deskhand) == ["b"]
