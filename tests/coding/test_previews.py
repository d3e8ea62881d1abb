"""A preview is short and comes at once, however large the change."""

import pytest
from support.server import edit, write


def preview_of(deskhand, change):
    done = deskhand.run("--yes", "task", script=[change], timeout=25)
    assert done.returncode == 0 and deskhand.outcomes() == [True]
    assert len(done.stderr) < 100_000 and deskhand.log.stat().st_size < 10_000_000
    return done.stderr


@pytest.mark.parametrize("gap", [220, 3000])
def test_many_replacements_in_one_long_line(deskhand, gap):
    text = ("x" * gap + "old()") * 400 + "\n"
    path = deskhand.file("bundle.js", text)
    assert "new()" in preview_of(deskhand, edit(path, "old()", "new()", all=True))
    assert path.read_text() == text.replace("old()", "new()")


@pytest.mark.parametrize("kinds", [50_000, 7], ids=["distinct lines", "repeated lines"])
def test_every_other_line_of_50000_changed(deskhand, kinds):
    deskhand.env["AGENT_CONTEXT"] = "2000000"
    lines = [f"line {number % kinds}\n" for number in range(50_000)]
    path = deskhand.file("a", "".join(lines))
    lines[::2] = [line.upper() for line in lines[::2]]
    assert "more lines" in preview_of(deskhand, write(path, "".join(lines)))
    assert path.read_text() == "".join(lines)
