"""A small program as people write them in Tk: a form, a menu that hangs below the window, and the stock file dialog."""

import json
import tkinter as tk
from tkinter import filedialog, ttk

window = tk.Tk(className="customers")
window.title("Customers")
values = {name: tk.StringVar() for name in ("Name", "City", "Plan")}
values["Plan"].set("Basic")
values["Newsletter"] = tk.BooleanVar()
customers = []


def add():
    customers.append({name: value.get() for name, value in values.items()})
    count["text"] = f"Customers so far: {len(customers)}"


def export():
    if path := filedialog.asksaveasfilename():
        with open(path, "w") as file:
            json.dump(customers, file)


for row, name in enumerate(["Name", "City", "Plan"]):
    ttk.Label(text=f"{name}:").grid(row=row, column=0, sticky="w", padx=12, pady=6)
ttk.Entry(textvariable=values["Name"], width=30).grid(row=0, column=1, padx=12)
ttk.Entry(textvariable=values["City"], width=30).grid(row=1, column=1, padx=12)
plans = ["Basic", "Student", "Family", "Office", "Team", "Business", "Premium", "Premium plus"]
ttk.Combobox(textvariable=values["Plan"], values=plans, state="readonly").grid(row=2, column=1, sticky="w", padx=12)
ttk.Checkbutton(text="Newsletter", variable=values["Newsletter"]).grid(row=3, column=0, padx=12, pady=6)
ttk.Button(text="Add", command=add).grid(row=3, column=1, sticky="e", padx=12)
(count := ttk.Label(text="No customers yet")).grid(row=4, columnspan=2, pady=6)

window["menu"] = bar = tk.Menu()
bar.add_cascade(label="File", menu=(menu := tk.Menu(bar, tearoff=False)))
for name in "New", "Open", "Import", "Merge", "Sort", "Page setup", "Print", "Statistics", "Options":
    menu.add_command(label=name)
menu.add_command(label="Export...", command=export)
window.mainloop()
