"""The form in Tk, which has no accessibility tree."""

import tkinter as tk
from tkinter import ttk

from form import LABELLED, Form


class TkForm(Form):
    def run(self):
        self.window = tk.Tk(className="tk_form")
        self.window.title(self.title)
        self.window.minsize(420, 60)
        self.window.option_add("*Font", ("DejaVu Sans", -18))
        self.after = self.window.after
        if self.menu:
            self.window["menu"] = self.filled(self.window, self.menu)
        for row in self.rows:
            (line := tk.Frame()).pack(anchor="w", pady=6)
            for one in row:
                if one.kind in LABELLED:
                    tk.Label(line, text=one.text).pack(side="left", padx=14)
                self.widgets[one.id] = widget = self.make(line, one)
                widget.pack(side="left", padx=14)
                widget.configure({"state": "disabled"} if one.off else {})
                widget.configure({"background": "#f0f"} if one.paint else {})
                if one.fill:
                    line.place(relwidth=1, relheight=1)
                    widget.place(relwidth=1, relheight=1)
        self.window.tk.createfilehandler(0, tk.READABLE, self.take_order)
        self.window.mainloop()

    def filled(self, parent, items):
        menu = tk.Menu(parent, tearoff=False)
        for name, inner in items.items():
            if inner:
                menu.add_cascade(label=name, menu=self.filled(menu, inner))
            else:
                menu.add_command(label=name, command=lambda name=name: self.record("menu", name))
        return menu

    def make(self, line, one):
        if one.kind == "button":
            widget = tk.Button(line, text=one.text, command=lambda: self.used(one, "click"))
        elif one.kind in ("entry", "password"):
            (value := tk.StringVar()).trace_add("write", lambda *_: self.used(one, "text", value.get()))
            widget = tk.Entry(line, textvariable=value, show="*" * (one.kind == "password"))
            widget.bind("<Return>", lambda _: self.record("enter", one.id))
        elif one.kind == "number":
            (value := tk.StringVar(value="0")).trace_add("write", lambda *_: self.used(one, "text", value.get()))
            widget = tk.Spinbox(line, textvariable=value, to=100)
        elif one.kind == "choice":
            widget = ttk.Combobox(line, values=one.options, state="readonly")
            widget.current(0)
            widget.bind("<<ComboboxSelected>>", lambda _: self.used(one, "text", widget.get()))
        elif one.kind == "check":
            on = tk.BooleanVar()
            widget = tk.Checkbutton(line, text=one.text, variable=on, command=lambda: self.used(one, "check", on.get()))
        elif one.kind == "list":
            widget = tk.Listbox(line)
            widget.insert("end", *(f"Row {number}" for number in range(int(one.text))))
            widget.bind("<<ListboxSelect>>", lambda _: self.record("select", widget.get(widget.curselection())))
        elif one.kind == "canvas":
            widget = tk.Canvas(line, width=200, height=100, highlightthickness=0)
            widget.bind("<Button>", lambda event: self.record("mouse", "down", event.num, event.x, event.y))
        else:
            widget = tk.Label(line, text=one.text)
        return widget

    def set(self, name, text):
        if isinstance(widget := self.widgets[name], tk.Entry):
            widget.setvar(str(widget["textvariable"]), text)
        elif isinstance(widget, tk.Canvas):  # The text is the corners of a line.
            widget.delete("all")
            widget.create_line(*text.split(), width=3)
        else:
            widget["text"] = text
        self.window.update_idletasks()

    def enable(self, name):
        self.widgets[name]["state"] = "normal"

    def dialog(self, text, *buttons):
        def answered(name):
            self.record("click", name)
            dialog.destroy()

        (dialog := tk.Toplevel()).title("Question")
        dialog.transient(self.window)
        tk.Label(dialog, text=text).pack(padx=20, pady=20)
        for name in buttons:
            tk.Button(dialog, text=name, command=lambda name=name: answered(name)).pack(side="left", padx=20, pady=10)


TkForm().run()
