"""Stand-ins for mss and pyperclip, for the tests of systems that are not here."""

import sys
from types import SimpleNamespace

import numpy


class Screens:
    """Two monitors, the second up and to the left. A pixel's blue is its x, and its green its y, modulo 256."""

    monitors = [
        {"left": -1280, "top": -200, "width": 3200, "height": 1280},
        {"left": 0, "top": 0, "width": 1920, "height": 1080},
        {"left": -1280, "top": -200, "width": 1280, "height": 1024},
    ]

    def __init__(self, monkeypatch, scale=1):
        self.scale = scale
        monkeypatch.setitem(sys.modules, "mss", SimpleNamespace(MSS=lambda: self))

    def grab(self, sides):
        left, top, right, bottom = sides
        ys, xs = numpy.mgrid[top:bottom, left:right] % 256
        pixels = numpy.dstack([xs, ys, xs * 0 + 255, xs * 0 + 255]).astype("uint8")
        return pixels.repeat(self.scale, 0).repeat(self.scale, 1)


class Clipboard:
    """Holds a text. As pyperclip does, it makes text of whatever it is given."""

    def __init__(self, monkeypatch, text):
        self.text = text
        monkeypatch.setitem(sys.modules, "pyperclip", self)

    def copy(self, text):
        self.text = str(text)

    def paste(self):
        return self.text
