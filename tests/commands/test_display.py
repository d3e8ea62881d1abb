"""What the person sees at a real terminal while a task is done."""

import re

from prompt_toolkit.utils import get_cwidth
from support.runner import finish, posix_only
from support.server import call, edit, error, read, shell, write
from support.terminal import Talk, answering, plain, watched

import agent

pytestmark = posix_only
NUMBERED = "".join(f"line {number}\n" for number in range(1, 501))


def test_a_running_command_shows_its_last_few_lines_live_and_takes_them_away(deskhand):
    deskhand.file("slow.sh", "seq -f 'early %g' 30; until [ -e go ]; do sleep 0.05; done; seq -f 'late %g' 200")
    child = watched(deskhand, "--yes", "task", script=[shell("sh slow.sh")])
    child.expect("early 30")
    live = re.findall(r"early \d+", child.before)
    assert "early 28" in live and len(set(live)) < 10
    deskhand.file("go", "")
    assert finish(child) == 0
    screen = agent.Screen().show(child.logfile_read.getvalue())
    assert "> shell: sh slow.sh\nearly 1\n" in screen and "running" not in screen


def test_a_read_or_a_search_is_one_line_and_a_diff_has_three_lines_of_context(deskhand):
    deskhand.file("types.py", NUMBERED)
    script = [
        read("types.py", offset=445, limit=35),
        call("search", pattern="line 4"),
        edit("types.py", "line 250", "x"),
    ]
    _, shown = answering(deskhand, "task", script=script)
    looked, searched, changed, _, *rows = re.findall("(?m)^[> @+-].*\\S", shown)[:12]
    assert looked == "> read types.py:445-479" and "line 4" in searched and "types.py" in changed
    assert rows == [" line 247", " line 248", " line 249", "-line 250", "+x", " line 251", " line 252", " line 253"]
    assert "line 445" not in shown


def test_each_turn_ends_with_the_files_that_it_changed_and_how_full_the_context_is(deskhand):
    deskhand.env["AGENT_CONTEXT"] = "16384"
    deskhand.file("long", NUMBERED)
    talk = Talk(deskhand, "--yes")
    turns = talk.say("one", write("ours", ""), shell("touch theirs")), talk.say("two", read("long"))
    first, second = (shown.strip().splitlines()[-1] for shown in turns)
    assert "ours, theirs" in first and "no files" in second
    before, now = (int(re.search(r"(\d+)%", line)[1]) for line in (first, second))
    assert 0 < before < now < 100


def test_all_of_our_own_lines_fit_40_columns(deskhand):
    name = "src/a_rather_long_folder/一个很长很长的文件名字.py"
    deskhand.file(name, "x = 1\n")
    deskhand.file("slow.sh", "echo ok; sleep 0.3")
    talk = Talk(deskhand, columns=40)
    script = [read(name), call("search", pattern="x" * 50), read("missing/" * 3), edit(name, "1", "(")]
    talk.say("task", *script, shell("sh slow.sh"), shell("pytest"), "a", "b", answers=["?", "a", "a", "n"])
    for line in ("/help", "/diff", "/nothing-of-the-kind", "/undo"):
        talk.say(line)
    talk.say("again", write(name, "y = 2\n"), error(400, "A long complaint, " * 5))
    talk.leave()
    _, runs = answering(deskhand, "--runs", columns=40)
    lines = re.sub(r"(?m)\] \S$", "]", plain(talk.child.logfile_read.getvalue() + runs)).splitlines()  # Less answers.
    too_wide = [line for line in lines if get_cwidth(line.rstrip()) > 40]
    assert not too_wide, "\n".join(too_wide)
