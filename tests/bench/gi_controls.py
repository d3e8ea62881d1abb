"""What an application says of its own controls, read through gi.repository.Atspi and printed as JSON.

    /usr/bin/python3 tests/bench/gi_controls.py PID [INDEX...]

Lists what shows, and of a sheet the top of its first column. Child indexes, counted from the application, lead to
the control whose content is wanted.
"""

import json
import sys
import warnings
from functools import reduce

import gi

gi.require_version("Atspi", "2.0")
from gi.repository import Atspi  # noqa: E402

MOST_CHILDREN, SHEET_ROWS = 500, 25  # A Calc sheet reports 2**31 - 1 children.


def describe(node):
    states, interfaces, box = node.get_state_set(), node.get_interfaces(), None
    if "Component" in interfaces:  # A page of a GTK 4 stack has no extents.
        extents = node.get_extents(Atspi.CoordType.SCREEN)
        box = [extents.x, extents.y, extents.width, extents.height]
    is_cell = node.get_role() == Atspi.Role.TABLE_CELL and "Text" in interfaces
    return {
        "path": node.path,
        "role": node.get_role_name(),
        "name": node.get_name().strip(),
        "text": Atspi.Text.get_text(node, 0, -1) if is_cell else "",
        "box": box or [0, 0, 0, 0],
        "showing": not box or box[2] > 0 if is_gtk4 else states.contains(Atspi.StateType.SHOWING),
        "enabled": states.contains(Atspi.StateType.SENSITIVE) or states.contains(Atspi.StateType.ENABLED),
        "toolkit": (node.get_attributes() or {}).get("toolkit"),
    }


def children(node):
    if (count := node.get_child_count()) > MOST_CHILDREN:
        nodes = [Atspi.Table.get_accessible_at(node, row, 0) for row in range(SHEET_ROWS)]
    else:
        nodes = map(node.get_child_at_index, range(count))
    for index, child in enumerate(nodes):
        if child and (about := describe(child))["showing"]:
            yield about | {"index": index, "children": list(children(child))}


warnings.simplefilter("ignore", DeprecationWarning)
Atspi.set_timeout(20_000, 20_000)
pid, *indexes = map(int, sys.argv[1:])
desktop = Atspi.get_desktop(0)
applications = map(desktop.get_child_at_index, range(desktop.get_child_count()))
application = next(one for one in applications if one and one.get_process_id() == pid)
is_gtk4 = application.get_toolkit_name() == "GTK"  # It marks only its frame as showing.
print(json.dumps(list(children(reduce(Atspi.Accessible.get_child_at_index, indexes, application)))))
