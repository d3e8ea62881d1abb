"""A scripted model that works in windows, and a person at the terminal who answers it."""

import json
import re

from support.server import call

ALLOW, PAUSE = r"Allow\? .*\] ", r"Enter continue.*\] "


def look(app, **arguments):
    return call("look", window=app.title, **arguments)


def act(app, *steps, **arguments):
    return call("act", window=app.title, steps=steps, **arguments)


def ref(request, *texts):
    """The ref of the first element that the model has been shown with all these texts in its line."""
    shown = "\n".join(message["content"] for message in request["messages"] if message["role"] == "tool")
    return next(ref for ref, line in re.findall(r"(?m)^(e\d+) (.*)", shown) if all(text in line for text in texts))


def reply(child, question, answer):
    """Wait for a question and answer it. Return what was shown before it."""
    child.expect(question)
    child.sendline(answer)
    return child.before


def said(server, role):
    """All that the latest request holds under one role."""
    messages = [message["content"] for message in server.requests[-1]["messages"] if message["role"] == role]
    return json.dumps(messages, ensure_ascii=False)


def painted_spot(app):
    """Find the middle of a form's magenta widget, on the screen."""
    import mss
    import numpy

    left, top, width, height = app.box
    with mss.MSS(display=app.desktop.variables["DISPLAY"]) as camera:
        pixels = numpy.asarray(camera.grab({"left": left, "top": top, "width": width, "height": height}))
    rows, columns = numpy.nonzero((pixels[..., :3] == (255, 0, 255)).all(2))
    return (left + int(columns.mean()), top + int(rows.mean())) if rows.size else None
