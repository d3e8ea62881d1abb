"""The usual way to read a window: a recursive walk through gi.repository.Atspi. Prints the walk's milliseconds.

/usr/bin/python3 tests/bench/gi_walk.py PID
"""

import sys
import time
import warnings
from contextlib import suppress

import gi

gi.require_version("Atspi", "2.0")
from gi.repository import Atspi, GLib  # noqa: E402

MOST_CHILDREN = 2000  # A Calc sheet reports 2**31 - 1.


def walk(node):
    with suppress(GLib.Error):
        extents = Atspi.Accessible.get_component_iface(node) and node.get_extents(Atspi.CoordType.SCREEN)
        yield node.get_role_name(), node.get_name(), node.get_state_set().get_states(), extents
        for child in filter(None, map(node.get_child_at_index, range(min(node.get_child_count(), MOST_CHILDREN)))):
            yield from walk(child)


warnings.simplefilter("ignore", DeprecationWarning)
started, desktop = time.perf_counter(), Atspi.get_desktop(0)
applications = map(desktop.get_child_at_index, range(desktop.get_child_count()))
list(walk(next(one for one in applications if one and one.get_process_id() == int(sys.argv[1]))))
print((time.perf_counter() - started) * 1000)
