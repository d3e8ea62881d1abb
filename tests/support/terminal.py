"""A person at a real pseudo-terminal: in a conversation, or answering a run's questions."""

import io
import re

from support.runner import finish

PROMPT = re.escape("\x1b[?2004h")  # The line editor turns bracketed paste on, once, when it is ready for keys.
QUESTION = r"Allow\?[^\]]*\] "


def plain(output):
    """Terminal output less its escape sequences, with each line that was drawn on a line of its own."""
    return re.sub(r"\r+\n?", "\n", re.sub(r"\x1b\[[0-?]*[ -/]*[@-~]", "", output))


def watched(deskhand, *arguments, **options):
    """Start on a terminal. All that has been read from it is in `logfile_read`."""
    deskhand.env["TERM"] = "xterm"
    child = deskhand.terminal(*arguments, **options)
    child.logfile_read = io.StringIO()
    child.delaybeforesend = None
    return child


def answering(deskhand, *arguments, answers=(), otherwise="n", **options):
    """Run to the end, answering each question. Return the status, and all that was shown."""
    child, answers = watched(deskhand, *arguments, **options), list(answers)
    while child.expect([child.delimiter, QUESTION]):
        child.sendline(answers.pop(0) if answers else otherwise)
    return finish(child), plain(child.logfile_read.getvalue())


class Talk:
    """A conversation, waiting at its prompt. `opening` is what was shown before the first one."""

    def __init__(self, deskhand, *flags, **options):
        self.server = deskhand.server
        self.child = watched(deskhand, *flags, **options)
        self.opening = self.wait()

    def wait(self, *answers):
        """Answer some questions, wait for the prompt, and return what was shown."""
        shown = ""
        for answer in answers:
            self.child.expect(QUESTION)
            shown += self.child.before + self.child.after
            self.child.sendline(answer)
        self.child.expect(PROMPT)
        return plain(shown + self.child.before)

    def send(self, line, *script):
        self.server.script += script
        self.child.send(line + "\r")
        self.child.expect_exact("\x1b[?2004l")

    def say(self, line, *script, answers=()):
        """Type a line, to which the model replies by the script. Return what was shown up to the next prompt."""
        self.send(line, *script)
        return self.wait(*answers)

    def leave(self):
        """Quit, and return what was shown last."""
        self.send("q")
        self.child.expect(self.child.delimiter)
        shown = plain(self.child.before)
        assert finish(self.child) == 0
        return shown
