"""Seeded properties of diffs, of splicing in legacy encodings, of the screen and of clipping."""

import re
from itertools import pairwise

from hypothesis import assume, example, given, settings, strategies as st

import agent

many = settings(max_examples=200)
LINES = st.lists(
    st.sampled_from(["a", "b", "", "-a", "+b", " c", "@@ line 1"]) | st.integers(0, 60).map(str), max_size=30
)
LONG = st.lists(st.integers(0, 3), min_size=101, max_size=130)  # Too long to be handed to difflib.
ALPHABETS = {"cp932": "表示ソース設定の", "gb18030": "计算订单東說总价", "cp1252": "éüß€“”", "utf-16-le": "é中😀"}


def joined(lines):
    return "".join(f"{line}\n" for line in lines).encode()


def patched(old, diff):
    """Apply a diff, and see that each line that it keeps or removes is where it says."""
    new, position = [], 0
    for row in diff.split("\n") if diff else []:
        if row.startswith("@@"):
            start = int(row.split()[-1]) - 1
            assert start >= position
            new, position = new + old[position:start], start
            continue
        if row[0] in " -":
            assert old[position] == row[1:]
            position += 1
        if row[0] in " +":
            new.append(row[1:])
    return new + old[position:]


@st.composite
def versions(draw):
    """Some lines, and the same with a few changes."""
    old = draw(LINES)
    new = list(old)
    for start, length, lines in draw(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 2), LINES), max_size=3)):
        new[start : start + length] = lines[:2]
    return old, new


@many
@given(versions() | st.tuples(LINES, LINES))
def test_applying_a_diff_gives_the_new_text(pair):
    old, new = pair
    assert patched(old, agent.diff(joined(old), joined(new))) == new


@many
@given(st.lists(st.sampled_from(["x", "a x", "b", "c", "d", ""]), min_size=1, max_size=40), st.text("y\n", max_size=3))
def test_so_does_applying_the_preview_of_an_edit(lines, new):
    assume(b"x" in (text := joined(lines)))
    hunks = agent.hunks_of(text, agent.replacements(b"x", new.encode(), text, everywhere=True))
    preview = "\n".join(agent.diff(hunk.before, hunk.after, hunk.line) for hunk in hunks)
    assert joined(patched(lines, preview)) == text.replace(b"x", new.encode())


@many
@given(versions() | st.tuples(LONG, LONG))
def test_equal_lines_are_equal_and_in_order_on_both_sides(pair):
    old, new = pair
    *pairs, end = found = agent.equal_lines(old, new)
    assert end == (len(old), len(new)) and all(old[left] == new[right] for left, right in pairs)
    assert all(first[0] < second[0] and first[1] < second[1] for first, second in pairwise([(-1, -1), *found]))


@given(LINES | LONG)
def test_a_text_keeps_all_its_lines_against_itself(lines):
    assert agent.equal_lines(lines, lines) == [(index, index) for index in range(len(lines) + 1)]


@many
@given(st.sampled_from(sorted(ALPHABETS)), st.data())
def test_an_edit_in_any_encoding_changes_only_its_own_bytes(encoding, data):
    """Whichever encoding is guessed: the text as it was read is what is edited."""
    words = st.text(ALPHABETS[encoding] + "ab\\|\n", max_size=8)
    mark = "\ufeff" if encoding.startswith("utf") else ""
    parts = [mark + ALPHABETS[encoding], *data.draw(st.lists(words, min_size=1, max_size=4))]
    source = agent.Source(" <old> ".join(parts).encode(encoding))
    edits = [agent.Edit(*match.span(), b"<newer>") for match in re.finditer(b"<old>", source.text)]
    assert source.edited(edits) == " <newer> ".join(parts).encode(encoding)


@many
@given(st.binary(min_size=1, max_size=12), st.binary(max_size=12))
def test_an_edit_among_any_bytes_keeps_them_or_is_refused(before, after):
    source = agent.Source(b"# " + before + b"\n<old>\n" + after)
    start = source.text.find(b"<old>")
    try:
        edited = source.edited([agent.Edit(start, start + 5, b"<newer>")])
    except agent.ToolError:
        return
    assert edited == b"# " + before + b"\n<newer>\n" + after


def shown(output):
    return agent.Screen().show(output)


PLAIN = st.text("ab 中\t[m1;", max_size=10)
COLOURS = st.sampled_from(["", "\x1b[0m", "\x1b[1;31m", "\x1b[38;5;200m", "\x1b[?25l", "\x1b]0;title\a", "\x1b(B"])
CONTROLS = st.sampled_from(["\r", "\n", "\b", *(f"\x1b[{n}{c}" for n in ("", 0, 1, 2, 9) for c in "ABCDEFGHJK")])


@given(st.lists(st.tuples(COLOURS, PLAIN | st.just("\n"))))
def test_the_screen_shows_plain_text_as_it_is_without_its_colours(pieces):
    assert shown("".join(map("".join, pieces))) == "".join(text for _, text in pieces)


@given(
    PLAIN, st.lists(PLAIN, min_size=1), st.sampled_from(["\r\x1b[K", "\x1b[2K\r", "\x1b[1G\x1b[0K", "\n\x1b[F\x1b[J"])
)
def test_a_line_that_is_erased_and_redrawn_shows_as_it_was_last_drawn(above, frames, erase):
    assert shown(f"{above}\n" + erase.join(frames)) == f"{above}\n{frames[-1]}"


@given(PLAIN, PLAIN)
def test_a_carriage_return_writes_over_the_start_of_a_line(first, second):
    assert shown(f"{first}\r{second}") == second + first[len(second) :]


@many
@given(st.lists(PLAIN | COLOURS | CONTROLS).map("".join))
def test_no_control_is_left_on_the_screen_and_the_last_words_always_are(output):
    screen = shown(output + "THE END")
    assert "THE END" in screen and not re.search("[\x1b\r\b\a]", screen)


@many
@given(st.text("word 12,中😀\n", min_size=1, max_size=12), st.integers(1, 5000), st.integers(800, 20_000))
@example("😀", 5000, 800)
def test_a_fitted_text_is_whole_or_keeps_its_ends_within_the_room_and_says_so(piece, times, room):
    """A few hundred characters are kept whatever the room, so the least room here is what those can take."""
    text = f"<{piece * times}>"
    kept = agent.clip_tokens(text, room, "Advice")
    if len(text) <= agent.RESULT_WIDTH and agent.tokens_in(text) <= room:
        assert kept == text
    else:
        start, end = kept.split("\n[... cut. Advice ...]\n")
        assert start and end and text.startswith(start) and text.endswith(end) and len(start + end) < len(text)
        assert agent.tokens_in(kept) <= room
