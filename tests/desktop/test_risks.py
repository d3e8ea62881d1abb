"""A question comes once, only for a real risk, and names what is at stake."""

import pytest
from support.desktop import click, type_in
from support.everyday import Scene
from support.runner import until

import agent

RISKY = ["Löschen", "Senden", "Nicht speichern", "Supprimer", "Envoyer", "Écraser", "Eliminar", "Enviar", "Pagar"]
RISKY += ["削除", "送信", "購入する", "Alle ersetzen"]
ORDINARY = ["Speichern", "Absender", "Öffnen", "Enregistrer", "Ouvrir", "Guardar", "Abrir", "保存", "開く"]
ORDINARY += ["Find and Replace...", "Suchen und ersetzen", "Rechercher et remplacer", "検索と置換"]


def risks_of(name, role="button"):
    control = agent.Element(role, name, agent.Box(0, 0, 80, 20), handle="handle")
    snapshot = agent.Snapshot(agent.Window(1, 1, "", "", agent.Box(0, 0, 400, 100)), (control,))
    return agent.risks(agent.Step("click"), control, snapshot, agent.PC_SHORTCUTS)


@pytest.mark.parametrize("name", RISKY + ORDINARY)
def test_a_button_is_sensitive_by_its_name_in_each_language(name):
    assert bool(risks_of(name)) == (name in RISKY)


@pytest.mark.parametrize("role", ["menu item", "check box"])
def test_what_only_prepares_a_replacement_is_not_sensitive(role):
    assert not risks_of("Replace", role) and risks_of("Delete", role)


def test_a_name_that_ocr_has_misread_does_not_dodge_the_guard():
    word = agent.Element("text", "De1ete", agent.Box(0, 0, 80, 20))
    snapshot = agent.Snapshot(agent.Window(1, 1, "", "", agent.Box(0, 0, 400, 100)), (word,))
    step = agent.Step("click", target="Delete")
    assert "Delete" in agent.risks(step, agent.locate(step, snapshot), snapshot, agent.PC_SHORTCUTS)


def test_sending_a_long_form_names_the_fields_that_have_scrolled_away(desktop):
    rows = ["entry:Name"], *([f"label:Clause {n}"] for n in range(30)), ["button:Submit"]
    app, client = desktop.served("chromium", *rows, answer=True)
    assert client.act(app, type_in("Name", "Ada"), click("Submit")).ok
    [question] = client.questions
    assert 'Name "Ada"' in question
    app.expect(["click", "Submit"])


def test_a_menu_that_the_user_has_closed_is_not_opened_again_after_a_question(desktop):
    app, client = desktop.served("gtk3", ["label:"], ["button:Delete"], menu={"File": {"Open": None}}, answer=True)
    assert client.act(app, click("File")).ok
    desktop.run("xdotool", "key", "Escape")
    assert (result := client.act(app, click("Delete"))).ok and not result.refs("Open"), result
    app.expect(["click", "Delete"])


def test_deleting_a_file_from_its_menu_is_one_question_that_names_it_and_may_be_answered_on_the_same_screen(desktop):
    terminal = desktop.form("gtk3", ["entry:Answer"])
    terminal.move(20, 40)

    def answer(question):
        terminal.activate()
        desktop.run("xdotool", "type", "y")
        return bool(until(lambda: terminal.text("Answer"), 5))

    with Scene(desktop, {"work/old.log": "", "work/keep.txt": ""}) as scene:
        app = scene.start("thunar", "work")
        client = desktop.serve("--yes", "--window", app.title, answer=answer)
        result = client.act(app, {"do": "right_click", "target": "old.log"}, click("Delete"), click("Delete"))
        assert result.ok, result
        until(lambda: scene.listing("work") == ["keep.txt"])
    [question] = client.questions
    assert "old.log" in question


def test_a_drag_to_the_trash_asks_and_names_what_is_dragged(desktop):
    app, client = desktop.served("gtk3", ["button:report.txt", "button:Trash", "button:Archive"], answer=False)
    assert client.act(app, {"do": "drag", "target": "report.txt", "to": "Archive"}).ok
    assert "DENIED" in client.act(app, {"do": "drag", "target": "report.txt", "to": "Trash"})
    [question] = client.questions
    assert "Trash report.txt" in question


def test_a_terminal_is_not_granted_by_our_own_command_line_in_its_title():
    def window(title):
        return agent.Window(1, 1, "kitty", title, agent.Box(0, 0, 9, 9))

    assert not agent.is_named_by("mousepad", window('python agent.py --window mousepad "task"'))
    assert agent.is_named_by("mousepad", window("agent.py - Mousepad"))
