"""The form in GTK 4."""

import gi
from form import LABELLED, Form

gi.require_version("Gtk", "4.0")
from gi.repository import Gio, GLib, Gtk  # noqa: E402


def swallow_one_click(widget):
    def swallow(gesture, *_):
        gesture.set_state(Gtk.EventSequenceState.CLAIMED)
        GLib.timeout_add(500, widget.remove_controller, gesture)

    click = Gtk.GestureClick(propagation_phase=Gtk.PropagationPhase.CAPTURE)
    click.connect("pressed", swallow)
    widget.add_controller(click)


class Gtk4Form(Form):
    after = staticmethod(GLib.timeout_add)

    def run(self):
        column = Gtk.Box(orientation="vertical", spacing=8, margin_start=12, margin_top=12, margin_bottom=12)
        content = Gtk.ScrolledWindow(child=column, height_request=400) if self.scrolls else column
        self.window = Gtk.Window(title=self.title, child=content, default_width=420)
        self.window.connect("close-request", lambda _: self.quit())
        self.paint, self.actions = Gtk.CssProvider(), Gio.SimpleActionGroup()
        if Gtk.get_minor_version() < 12:
            self.paint.load_from_data(b"* { background: #f0f; }")
        else:
            self.paint.load_from_string("* { background: #f0f; }")
        self.window.insert_action_group("form", self.actions)
        if self.menu:
            column.append(Gtk.PopoverMenuBar(menu_model=self.model(self.menu)))
        for row in self.rows:
            column.append(line := Gtk.Box(spacing=16, margin_end=12))
            for one in row:
                if one.kind in LABELLED:
                    line.append(Gtk.Label(label=one.text))
                self.widgets[one.id] = widget = self.make(one)
                line.append(widget)
                widget.set_sensitive(not one.off)
                if one.paint:
                    widget.get_style_context().add_provider(self.paint, 800)
        self.window.present()
        GLib.io_add_watch(0, GLib.PRIORITY_DEFAULT, GLib.IO_IN | GLib.IO_HUP, self.take_order)
        GLib.MainLoop().run()

    def model(self, items):
        menu = Gio.Menu()
        for name, inner in items.items():
            if inner:
                menu.append_submenu(name, self.model(inner))
            else:
                self.actions.add_action(action := Gio.SimpleAction(name=name.encode().hex()))
                action.connect("activate", lambda *_, name=name: self.record("menu", name))
                menu.append(name, f"form.{action.get_name()}")
        return menu

    def make(self, one):
        if one.kind == "button":
            widget = Gtk.Button(label=one.text, width_request=60)
            widget.connect("clicked", lambda _: self.used(one, "click"))
        elif one.kind in ("entry", "password"):
            widget = Gtk.Entry(hexpand=True) if one.kind == "entry" else Gtk.PasswordEntry(hexpand=True)
            widget.connect("changed", lambda _: self.used(one, "text", widget.get_text()))
            widget.connect("activate", lambda _: self.record("enter", one.id))
        elif one.kind == "number":
            widget = Gtk.SpinButton.new_with_range(0, 100, 1)
            widget.connect("value-changed", lambda _: self.used(one, "text", str(widget.get_value_as_int())))
        elif one.kind == "choice":
            widget = Gtk.DropDown.new_from_strings(one.options)
            widget.connect("notify::selected", lambda *_: self.used(one, "text", one.options[widget.get_selected()]))
            if one.deaf:
                swallow_one_click(widget)
        elif one.kind == "check":
            widget = Gtk.CheckButton(label=one.text)
            widget.connect("toggled", lambda _: self.used(one, "check", widget.get_active()))
        elif one.kind == "list":
            rows, factory = Gtk.StringList.new([f"Row {n}" for n in range(int(one.text))]), Gtk.SignalListItemFactory()
            factory.connect("setup", lambda _, item: item.set_child(Gtk.Label(xalign=0)))
            factory.connect("bind", lambda _, item: item.get_child().set_label(item.get_item().get_string()))
            view = Gtk.ListView(model=Gtk.SingleSelection(model=rows), factory=factory, single_click_activate=True)
            view.connect("activate", lambda _, number: self.record("select", f"Row {number}"))
            widget = Gtk.ScrolledWindow(child=view, height_request=240, hexpand=True)
        elif one.kind == "canvas":
            widget = Gtk.Box(width_request=200, height_request=100)
            widget.add_controller(click := Gtk.GestureClick(button=0))
            click.connect("pressed", lambda _, n, x, y: self.record("mouse", "down", click.get_current_button(), x, y))
        else:
            widget = Gtk.Label(label=one.text)
        return widget

    def set(self, name, text):
        widget = self.widgets[name]
        (widget.set_text if isinstance(widget, Gtk.Editable) else widget.set_label)(text)

    def enable(self, name):
        self.widgets[name].set_sensitive(True)

    def dialog(self, text, *buttons):
        def answered(dialog, answer):
            self.record("click", buttons[answer] if answer >= 0 else "dismissed")
            dialog.destroy()

        dialog = Gtk.MessageDialog(transient_for=self.window, modal=True, title="Question", text=text)
        for number, name in enumerate(buttons):
            dialog.add_button(name, number)
        dialog.connect("response", answered)
        dialog.present()


Gtk4Form().run()
