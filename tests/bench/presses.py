"""Notes what an agent presses, on the way to the application, and holds the press back.

So any control can be a target, Quit and Print too, and each target meets the application in the same state. A click
is seen by a stand-in for xdotool, which still moves the pointer. An accessibility action is seen by a relay on the
application's D-Bus sockets, which asks for the action's name instead: that too fails if there is no such action.
"""

import os
import re
import shutil
import socket
import struct
import threading
from contextlib import ExitStack, suppress

STAND_IN = """#!/bin/sh
case "$*" in mousemove*click*)
    {xdotool} mousemove "$2" "$3" getmouselocation >> {record}
    [ "$(wc -l < {record})" -le "$(cat {passing})" ] || exit 0
esac
exec {xdotool} "$@"
"""
# A header's member field, with its length and its padding to eight bytes.
DO_ACTION, GET_NAME = b"\x08\0\0\0DoAction" + bytes(8), b"\x07\0\0\0GetName\0"


class Presses(ExitStack):
    """Enter this once the application is on the bus, and start the agent with `env`."""

    def __init__(self, desktop, pid):
        super().__init__()
        (folder := desktop.folder / "presses").mkdir(exist_ok=True)
        self.record, self.passing, stand_in = folder / "record", folder / "passing", folder / "xdotool"
        stand_in.write_text(STAND_IN.format(xdotool=shutil.which("xdotool"), record=self.record, passing=self.passing))
        stand_in.chmod(0o755)
        self.env = {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
        self.begin()
        for path in [*desktop.folder.glob("at-spi/bus*"), *desktop.folder.glob(f"at-spi2-socket-{pid}")]:
            self.callback((real := path.rename(folder / path.name)).rename, path)
            listener = self.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(str(path))
            listener.listen()
            self.callback(listener.shutdown, socket.SHUT_RDWR)
            threading.Thread(target=self.accept, args=(listener, real), daemon=True).start()

    def begin(self, passing=0):
        """Start a new record. The first `passing` presses, which open menus, are delivered."""
        self.record.write_text("")
        self.passing.write_text(str(passing))

    def seen(self):
        """List the presses: each a control's D-Bus path, or a point with the window under it."""
        lines = self.record.read_text().splitlines()
        return [line if line[0] == "/" else tuple(map(int, re.findall(r"[xyw]:(\d+)", line))) for line in lines]

    def accept(self, listener, real):
        with suppress(OSError):
            while True:
                near, far = listener.accept()[0], socket.socket(socket.AF_UNIX)
                far.connect(str(real))
                for ends in (near, far), (far, near):
                    threading.Thread(target=self.relay, args=ends, daemon=True).start()

    def relay(self, source, sink):
        with source, suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(self.held_back(data) if DO_ACTION in data else data)
            sink.shutdown(socket.SHUT_RDWR)

    def held_back(self, message):
        """Note a DoAction call, which comes alone since its answer is awaited, and give what to send in its place."""
        with self.record.open("ab") as record:
            record.write(re.search(rb"/org/[\w/]+", message)[0] + b"\n")
        if len(self.seen()) <= int(self.passing.read_text()):
            return message
        header_length = struct.unpack_from("<I", message, 12)[0] - len(DO_ACTION) + len(GET_NAME)
        return message[:12] + struct.pack("<I", header_length) + message[16:].replace(DO_ACTION, GET_NAME)
