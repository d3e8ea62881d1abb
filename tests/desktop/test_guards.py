"""Which windows may be read and touched, and which steps are asked about even under --yes."""

import cv2
import numpy
import pytest
from support.desktop import TOOLKITS, TREES, click, key, magenta, type_in
from support.runner import needs, until

import agent

RISKY = ["Send", "Submit", "Pay now", "Delete", "Close", "Remove all", "Buy", "Place order", "Discard", "Don’t Save"]
RISKY += ["发送", "提交订单", "立即支付", "删除", "关闭", "刪除(D)", "确认付款", "關閉", "关机", "注销"]
ORDINARY = ["Save", "Open", "Apply", "Sender", "Closet", "保存", "打开", "应用"]


def assert_denied(result):
    assert not result.ok and "DENIED" in result and ": delivered" not in result, result


def test_windows_that_are_not_granted_show_only_their_program(desktop):
    private = desktop.form("qt", ["label:Salary 5000"], ["button:Save"], title="Private letter")
    app, client = desktop.served("gtk3", ["button:Save"])
    listing = client.look()
    assert app.title in listing and "qt_form" in listing and "letter" not in listing
    for result in client.look("qt_form", image=True), client.act("qt_form", click("Save")):
        assert_denied(result)
        assert "letter" not in result and "Salary" not in result and not result.images
    private.expect()


def test_a_grant_is_asked_for_once_even_under_yes(desktop):
    app = desktop.form("gtk3", ["button:Save"])
    client = desktop.serve("--yes", answer=True)
    assert client.look(app).refs("Save") and client.act(app, click("Save")).ok
    [question] = client.questions
    assert app.title in question


def test_a_grant_stays_with_the_process_that_it_first_matched(desktop):
    first = desktop.form("gtk3", ["button:Save"], title="Notes")
    client = desktop.serve("--yes", "--window", "Notes")
    assert client.look(first).ok
    second = desktop.form("qt", ["button:Save"], title="Notes of another")
    assert_denied(client.act(f"w{second.id}", click("Save")))
    first.process.kill()
    until(lambda: desktop.windows() == [second.id])
    assert_denied(client.look("Notes"))
    second.expect()


def test_two_windows_of_one_name_are_told_apart_by_id(desktop):
    first, second = (desktop.form("gtk3", ["button:Save"], title="Notes") for _ in range(2))
    client = desktop.serve("--yes", "--window", "Notes")
    for name, code in ("Notes", "AMBIGUOUS_TARGET"), ("Letters", "NOT_FOUND"):
        refusal = client.act(name, click("Save"))
        assert code in refusal and f"w{first.id} " in refusal and f"w{second.id} " in refusal
    client.act(f"w{first.id}", click("Save"))
    first.expect(["click", "Save"])
    second.expect()


def test_a_ref_of_one_window_does_nothing_in_another(desktop):
    other = desktop.form("gtk3", ["button:Save"])
    app, client = desktop.served("gtk3", ["button:Save"], flags=["--window", other.title])
    assert "STALE_REF" in client.act(app, click(client.look(other).ref("Save")))
    app.expect()
    other.expect()


def test_no_input_goes_to_a_terminal_even_under_another_name(desktop, tmp_path):
    needs("xterm")
    typed = tmp_path / "typed"
    command = "xterm", "-class", "Editor", "-name", "editor", "-T", "Notes", "-e", "sh", "-c", f"cat > {typed}"
    terminal = desktop.start(*command, title="Notes")
    until(typed.exists)
    client = desktop.serve("--yes", "--window", "Notes", answer=True)
    for step in key("escape"), type_in("", "echo hello", enter=True):
        assert_denied(client.act(terminal, step))
    assert typed.read_text() == ""


def test_no_input_goes_to_a_window_of_the_agents_ancestors(desktop):
    """This test's process, the server's parent, opens the window."""
    from Xlib import X, display

    connection = display.Display(desktop.variables["DISPLAY"])
    try:
        window = connection.screen().root.create_window(0, 0, 300, 200, 0, X.CopyFromParent, event_mask=X.KeyPressMask)
        window.set_wm_name("Host editor")
        window.map()
        connection.sync()
        desktop.window("Host editor")
        assert_denied(desktop.serve("--yes", "--window", "Host editor", answer=True).act("Host editor", key("escape")))
        connection.sync()
        assert X.KeyPress not in [connection.next_event().type for _ in range(connection.pending_events())]
    finally:
        connection.close()


def test_keys_go_to_the_granted_window_not_the_focused_one(desktop):
    app, client = desktop.served("gtk3", ["entry:Name"])
    other = desktop.form("qt", ["entry:Name"])
    other.activate()
    assert client.act(app, type_in("", "hello")).ok
    assert app.text("Name") == "hello" and other.events() == []


def test_a_control_is_sensitive_by_its_real_name_in_english_and_chinese(desktop):
    app, client = desktop.served("gtk3", *([f"button:{name}"] for name in RISKY), [f"button:{n}" for n in ORDINARY])
    seen = client.look(app)
    assert [name for name in RISKY if "DENIED" not in client.act(app, click(seen.ref(f'"{name}"')))] == []
    assert client.act(app, *map(click, ORDINARY)).ok
    app.expect(*(["click", name] for name in ORDINARY))


@pytest.mark.parametrize("toolkit", TOOLKITS)
def test_a_point_or_a_false_name_does_not_dodge_the_guard(desktop, toolkit):
    app, client = desktop.served(toolkit, ["button:Save", {"is": "button:Delete", "paint": True}])
    seen = client.look(app, image=True)
    assert_denied(client.act(app, click(seen.ref("Delete")) | {"target": "Save"}))
    for part in 0.5, 0.06:  # On the word, and on the button's edge beside it.
        assert_denied(client.act(app, {"do": "click", **magenta(seen.images[0], part)}, intent="keep the file"))
    app.expect()


@pytest.mark.parametrize("width", [120, 140, 250])
def test_the_outline_of_unsure_text_does_not_dodge_the_guard(monkeypatch, width):
    pixels = cv2.rectangle(numpy.full((100, 400, 3), 255, "uint8"), (80, 20, width, 32), 0)
    words = agent.Element("text", "Delete account", agent.Box(90, 28, 100, 16), states=["unsure"])
    monkeypatch.setattr(agent, "texts_in", lambda *_: [words])
    elements = agent.elements_in(pixels, None)
    snapshot = agent.Snapshot(agent.Window(1, 1, "", "", agent.Box(0, 0, 400, 100)), tuple(elements))
    found = [agent.risks(agent.Step("click"), element, snapshot, agent.PC_SHORTCUTS) for element in elements]
    assert elements and all("Delete account" in risks for risks in found)


def test_a_control_with_no_name_needs_an_intent_and_is_judged_by_it(desktop):
    app, client = desktop.served("gtk3", ["label:Message", "button:"])
    icon = click(client.look(app).ref('button ""'))
    assert "intent" in client.act(app, icon)
    for intent in "send the message", "删除这条记录":
        assert_denied(client.act(app, icon, intent=intent))
    assert client.act(app, icon, intent="make it bold").ok
    app.expect(["click", "button"])


def test_low_confidence_is_asked_about_and_shown(desktop):
    app, client = desktop.served("gtk3", ["button:One", "button:Two"], answer=False)
    assert_denied(client.act(app, click("One"), confidence=0.69))
    assert client.act(app, click("Two"), confidence=0.7).ok
    [question] = client.questions
    assert "0.69" in question
    app.expect(["click", "Two"])


def test_keys_that_send_delete_or_close_are_sensitive(desktop):
    app, client = desktop.served("gtk3", ["canvas"])
    for chord in "ctrl+enter", "Control+Return", "alt+F4", "ctrl+w", "ctrl+q", "shift+delete", "Del":
        assert_denied(client.act(app, key(chord)))
    app.expect()


@pytest.mark.parametrize("toolkit", TOOLKITS)
def test_ok_takes_the_text_of_its_dialog(desktop, toolkit):
    harmless = {"is": "button:First", "then": [["dialog", "Use the larger font?", "Yes", "Cancel"]]}
    harmful = {"is": "button:Second", "then": [["dialog", "Delete all the files?", "Yes", "Cancel"]]}
    app, client = desktop.served(toolkit, [harmless, harmful], answer=False)
    result = client.act(app, click("First"), click("Yes"), click("Second"), click("Yes"))
    assert "DENIED" in result and "Delete all the files?" in client.questions[0], result
    if toolkit != "tk":
        assert_denied(client.act(app, key("enter")))
    app.expect(["click", "First"], ["click", "Yes"], ["click", "Second"])


def test_ok_takes_the_text_of_a_chinese_dialog(desktop):
    app, client = desktop.served(
        "qt", [{"is": "button:整理", "then": [["dialog", "要删除全部文件吗？", "确定", "取消"]]}]
    )
    assert "DENIED" in client.act(app, click("整理"), click("确定"))
    assert client.act(app, click("取消")).ok
    app.expect(["click", "整理"], ["click", "取消"])


@pytest.mark.parametrize("toolkit", TREES)
def test_enter_and_space_count_as_pressing_the_focused_control(desktop, toolkit):
    app, client = desktop.served(toolkit, ["entry:Name"], ["button:Delete"], ["button:Save"])
    assert client.act(app, click("Name"), key("tab")).ok
    for step in key("enter"), key("space"), key(" "), type_in("", " "), type_in("", "\n"), type_in("Delete", " "):
        assert not client.act(app, step).ok, step
    assert client.act(app, key("tab"), key("space")).ok
    app.expect(["click", "Save"])


@pytest.mark.parametrize(
    ("toolkit", "name"), [("gtk3", "发送"), ("qt", "Submit"), ("chromium", "Send"), ("tk", "Send")]
)
def test_enter_in_a_field_counts_as_pressing_send(desktop, toolkit, name):
    app, client = desktop.served(toolkit, ["entry:Message"], [f"button:{name}"])
    assert "DENIED" in client.act(app, type_in("Message", "hello there", enter=True))
    for step in key("enter"), type_in("", "again\n"):
        assert_denied(client.act(app, step))
    app.expect()


def test_a_step_that_typed_before_its_enter_was_refused_is_not_called_safe_to_repeat(desktop):
    app, client = desktop.served("gtk3", ["entry:Message"], ["button:Send"])
    result = client.act(app, type_in("", "hello", enter=True))
    assert "DENIED" in result
    assert app.text("Message") == "" or "not_delivered" not in result.splitlines()[0], result


def test_a_batch_is_confirmed_once_and_a_sensitive_step_once_more(desktop):
    app = desktop.form("gtk3", ["entry:Name"], ["button:Save", "button:Send"], menu={"File": {"Delete": None}})
    client = desktop.serve("--window", app.title, answer=True)
    steps = type_in("Name", "Ada"), click("Save"), click("Send"), click("File > Delete")
    assert client.act(app, *steps, confidence=0.9).ok
    batch, send, delete = client.questions
    assert all(word in batch for word in ("Ada", "Save", "Send", "0.9")) and "Send" in send and "Delete" in delete
    app.expect(["click", "Save"], ["click", "Send"], ["menu", "Delete"])


def test_allow_approves_the_control_of_exactly_that_name(desktop):
    app = desktop.form("gtk3", ["button:Send", "button:Send all", "button:Save"])
    client = desktop.serve("--window", app.title, "--allow", "Send")
    seen = client.look(app)
    assert client.act(app, click("Send")).ok
    for step in click("Send all"), click("Save"), click(seen.ref("Save")) | {"target": "Send"}:
        assert_denied(client.act(app, step))
    assert_denied(client.act(app, key("tab") | {"target": "Send"}, type_in("", "x")))
    app.expect(["click", "Send"])


@pytest.mark.parametrize("toolkit", ["gtk3", "tk"])
def test_the_target_is_checked_again_after_the_answer(desktop, toolkit):
    def answer(question):
        app.order("set", "Bob", "Eve")
        return True

    rows = ([f"label:{name}", {"is": "button:Delete", "id": f"delete {name}"}] for name in ("Alice", "Bob"))
    app, client = desktop.served(toolkit, *rows, answer=answer)
    assert "STALE_REF" in client.act(app, click(client.look(app).ref("Delete", "Bob")))
    assert "Bob" in client.questions[0]
    app.expect()


def test_the_focus_is_taken_back_after_the_answer(desktop):
    other = desktop.form("qt", ["entry:Name"])
    app, client = desktop.served("gtk3", ["entry:Name"], ["button:Send"], answer=lambda _: other.activate() or True)
    assert client.act(app, type_in("Name", "hello", enter=True)).ok
    assert len(client.questions) == 1
    app.expect(["enter", "Name"])
    other.expect()


def test_under_wayland_a_window_that_x_cannot_reach_is_read_but_takes_no_input(desktop):
    app, client = desktop.served("gtk3", ["button:Save"], env={"WAYLAND_DISPLAY": "wayland-none", "DISPLAY": ""})
    assert client.look(app).refs('button "Save"')
    result = client.act(app, click("Save"))
    assert not result.ok and "not_delivered" in result and "shell" in result
    app.expect()


@pytest.mark.parametrize("name", ["Secret", "ref"])
def test_a_password_is_masked_even_when_its_step_is_never_reached(desktop, name):
    app, client = desktop.served("gtk3", ["password:Secret"])
    field = client.look(app).ref("password")
    assert not client.act(app, click("Missing"), type_in(field if name == "ref" else name, "hunter22")).ok
    assert "<masked>" in client.log() and "hunter22" not in client.log()
