"""What real applications do to their trees and pixels that the test forms do not."""

import pytest
from support import applications
from support.desktop import click
from support.runner import needs, until


@pytest.fixture
def opened(desktop):
    """Start an application, and give it with a client. With `tree=False` the agent has only its eyes."""

    def start(name, tree=True):
        needs(name)
        app = applications.start(desktop, name)
        env = {} if tree else {"DBUS_SESSION_BUS_ADDRESS": f"unix:path={desktop.folder}/none"}
        return app, desktop.serve("--yes", "--window", app.title, answer=True, env=env)

    return start


def test_calcs_cells_are_clicked_by_name_and_by_ref_and_its_menus_by_path(desktop, opened):
    app, client = opened("localc")
    seen = until(lambda: (map := client.look(app)).refs('cell "B25"') and map, 60)
    for step, cell in (click("A7"), "A7"), (click(seen.ref('cell "B25"')), "B25"):
        assert (result := client.act(app, step)).ok, result
        assert client.look(app).refs("entry", f'= "{cell}"'), "the name box shows where the click landed"
    assert (result := client.act(app, click("Help > About LibreOffice"))).ok, result
    desktop.window("About LibreOffice")


def test_a_page_of_a_gtk_4_stack_leaves_the_map_when_another_is_shown(opened):
    app, client = opened("gtk4-widget-factory")
    seen = client.look(app)
    assert seen.refs("checkbutton")
    for page in 2, 1:
        assert (result := client.act(app, click(seen.ref(f'tab "Page _{page}"')))).ok, result
        until(lambda page=page: bool(client.look(app).refs("checkbutton")) == (page == 1))


def test_a_tab_or_an_item_is_meant_rather_than_what_holds_it_under_the_same_name(opened):
    app, client = opened("featherpad")
    assert (result := client.act(app, click("Untitled"), click("Help > Help"))).ok, result
    assert client.look(f"w{app.id}").refs("page tab", "Help")


def test_a_keypad_is_worked_by_sight(desktop, opened):
    app, client = opened("galculator", tree=False)
    assert (result := client.act(app, click("7"), click("4"), click("8"))).ok, result
    assert desktop.serve("--window", app.title).look(app).refs('"748"')
