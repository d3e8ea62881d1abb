"""The form in GTK 3."""

import gi
from form import LABELLED, Form

gi.require_version("Gtk", "3.0")
gi.require_version("Gdk", "3.0")
from gi.repository import Gdk, GLib, Gtk  # noqa: E402


class Gtk3Form(Form):
    after = staticmethod(GLib.timeout_add)

    def run(self):
        self.window, column = Gtk.Window(title=self.title), Gtk.Box(orientation="vertical", spacing=8, margin=12)
        self.window.set_default_size(420, -1)
        self.window.connect("destroy", lambda _: self.quit())
        self.window.add(Gtk.ScrolledWindow(child=column, height_request=400) if self.scrolls else column)
        self.paint = Gtk.CssProvider()
        self.paint.load_from_data(b"* { background: #f0f; }")
        if self.menu:
            column.add(self.filled(Gtk.MenuBar(), self.menu))
        for row in self.rows:
            column.add(line := Gtk.Box(spacing=16))
            for one in row:
                if one.kind in LABELLED:
                    line.add(Gtk.Label(label=one.text))
                self.widgets[one.id] = widget = self.make(one)
                line.add(widget)
                widget.set_sensitive(not one.off)
                if one.paint:
                    widget.get_style_context().add_provider(self.paint, 800)
        self.window.show_all()
        GLib.io_add_watch(0, GLib.PRIORITY_DEFAULT, GLib.IO_IN | GLib.IO_HUP, self.take_order)
        Gtk.main()

    def filled(self, menu, items):
        for name, inner in items.items():
            menu.append(item := Gtk.MenuItem(label=name))
            if inner:
                item.set_submenu(self.filled(Gtk.Menu(), inner))
            else:
                item.connect("activate", lambda item: self.record("menu", item.get_label()))
        return menu

    def make(self, one):
        if one.kind == "button":
            widget = Gtk.Button(label=one.text, width_request=60)
            widget.connect("clicked", lambda _: self.used(one, "click"))
        elif one.kind in ("entry", "password"):
            widget = Gtk.Entry(visibility=one.kind == "entry", hexpand=True)
            widget.connect("changed", lambda _: self.used(one, "text", widget.get_text()))
            widget.connect("activate", lambda _: self.record("enter", one.id))
        elif one.kind == "number":
            widget = Gtk.SpinButton.new_with_range(0, 100, 1)
            widget.connect("value-changed", lambda _: self.used(one, "text", str(widget.get_value_as_int())))
        elif one.kind == "choice":
            widget = Gtk.ComboBoxText()
            for option in one.options:
                widget.append_text(option)
            widget.set_active(0)
            widget.connect("changed", lambda _: self.used(one, "text", widget.get_active_text()))
        elif one.kind == "check":
            widget = Gtk.CheckButton(label=one.text)
            widget.connect("toggled", lambda _: self.used(one, "check", widget.get_active()))
        elif one.kind == "list":
            store = Gtk.ListStore(str)
            for number in range(int(one.text)):
                store.append([f"Row {number}"])
            view = Gtk.TreeView(model=store, headers_visible=False, activate_on_single_click=True)
            view.append_column(Gtk.TreeViewColumn("Rows", Gtk.CellRendererText(), text=0))
            view.connect("row-activated", lambda _, path, column: self.record("select", store[path][0]))
            widget = Gtk.ScrolledWindow(child=view, height_request=240, hexpand=True)
        elif one.kind == "canvas":
            widget = Gtk.EventBox(width_request=200, height_request=100, can_focus=True)
            widget.add_events(Gdk.EventMask.SCROLL_MASK)
            widget.connect("event", self.on_canvas)
        else:
            widget = Gtk.Label(label=one.text)
        return widget

    def on_canvas(self, _, event):
        kinds = Gdk.EventType
        names = {kinds.BUTTON_PRESS: "down", kinds.BUTTON_RELEASE: "up", kinds.DOUBLE_BUTTON_PRESS: "double"}
        if event.type in names:
            self.record("mouse", names[event.type], event.get_button()[1], *event.get_coords()[1:])
        elif event.type == kinds.SCROLL:
            self.record("mouse", "wheel", event.get_scroll_direction()[1].value_nick, *event.get_coords()[1:])
        elif event.type == kinds.KEY_PRESS:
            self.record("key", Gdk.keyval_name(event.get_keyval()[1]))

    def set(self, name, text):
        widget = self.widgets[name]
        (widget.set_text if isinstance(widget, Gtk.Entry) else widget.set_label)(text)

    def enable(self, name):
        self.widgets[name].set_sensitive(True)

    def dialog(self, text, *buttons):
        dialog = Gtk.MessageDialog(transient_for=self.window, modal=True, title="Question", text=text)
        for number, name in enumerate(buttons):
            dialog.add_button(name, number)
        dialog.set_default_response(0)
        answer = dialog.run()
        self.record("click", buttons[answer] if answer >= 0 else "dismissed")
        dialog.destroy()


Gtk3Form().run()
