"""Seeded property tests of how a long file is cut into parts, and a draft is taken out of a reply."""

from pathlib import Path

from hypothesis import given, strategies as st

import agent

line = st.builds(str.__add__, st.sampled_from(["", "  ", "\t", "    "]), st.sampled_from(["", "a", "b c" * 60, "}"]))
texts = st.lists(line, min_size=1, max_size=30).map(lambda lines: "\n".join(lines * 4).rstrip("\n"))


@given(texts)
def test_the_parts_are_short_and_hold_each_line_once_and_in_order(text):
    parts = agent.parts_of(text)
    assert all(part in text and len(part) <= agent.LONGEST_DRAFT for part in parts)
    assert [*filter(None, "\n".join(parts).split("\n"))] == [*filter(None, text.split("\n"))]


@given(texts)
def test_a_part_that_comes_back_as_it_was_is_left_as_it_is(text):
    for part in agent.parts_of(text):
        reply = {"content": f"So:\n```py\n{part}\n```\nThere.", "finish": "stop"}
        (code,) = agent.versions_in(reply, may_hold_blocks=False)
        assert agent.fitted(code, part, Path("a.py")) == part
