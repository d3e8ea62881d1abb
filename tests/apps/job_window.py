"""A window for one whole job, on any system that has Tk: python job_window.py [--painted]

It adds a JSON list to record.jsonl for each thing that happens, and ends when there is a file named stop.
With --painted its field is magenta, to be found in a screenshot.
"""

import json
import sys
import tkinter as tk
from pathlib import Path
from tkinter import messagebox

RECORD = Path("record.jsonl")


def record(*event):
    with RECORD.open("a") as file:
        print(json.dumps(event), file=file)


def ask():
    record("menu", "Finish")
    record("answer", messagebox.askyesnocancel("Question", "Keep this note?", parent=window))


def watch():
    if Path("stop").exists():
        window.destroy()
    window.after(100, watch)


def begin():
    window.focus_force()
    window.event_generate("<Motion>", warp=True, x=5, y=5)  # A pointer that rests in a corner pauses the agent.
    record("ready")
    watch()


window = tk.Tk()
window.title("Deskhand job")
window.geometry("+80+80")
window.option_add("*Font", ("Helvetica", -18))

if sys.platform == "darwin":  # There a menu bar would be outside the window, where sight does not reach.
    (bar := tk.Menubutton(text="Actions")).pack(anchor="w")
    bar["menu"] = menu = tk.Menu(bar, tearoff=False)
else:
    window["menu"] = bar = tk.Menu(window, tearoff=False)
    bar.add_cascade(label="Actions", menu=(menu := tk.Menu(bar, tearoff=False)))
menu.add_command(label="Finish", command=ask)

(line := tk.Frame()).pack(padx=20, pady=15)
tk.Label(line, text="Note").pack(side="left", padx=10)
(note := tk.Entry(line, width=28, relief="solid", borderwidth=1)).pack(side="left")
note.configure({"background": "#f0f"} if "--painted" in sys.argv else {})
note.bind("<Return>", lambda _: record("enter", note.get()))

(page := tk.Text(width=30, height=4)).pack(pady=10)
page.insert("end", "Write here")
tk.Button(text="Record", command=lambda: record("click", note.get(), page.get("1.0", "end-1c"))).pack(pady=10)

(rows := tk.Listbox(height=5, yscrollcommand=lambda top, _: float(top) and record("scrolled"))).pack(pady=10)
rows.insert("end", "First row", *(f"Row {number}" for number in range(2, 80)))

window.after(300, begin)
window.mainloop()
