"""Seeded properties of what --set replaces."""

from hypothesis import given, strategies as st

import agent

WORDS = st.sampled_from(["a", "ab", "é", "aé", "7", "17", "7.5", "a_b", "A"])
GAPS = st.sampled_from([" ", ", ", "\n", "/", "中", "'", ". "])
NEW = st.text("a7 \\1$&", max_size=4)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("a7 "),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


def shape(value):
    if isinstance(value, dict):
        return {key: shape(item) for key, item in value.items()}
    return list(map(shape, value)) if isinstance(value, list) else None


@given(st.lists(st.tuples(WORDS, GAPS)), st.dictionaries(WORDS, NEW))
def test_whole_words_are_replaced_all_at_once_and_nothing_else_is(pieces, swaps):
    text = "".join(word + gap for word, gap in pieces)
    assert agent.substituted(text, swaps) == "".join(swaps.get(word, word) + gap for word, gap in pieces)


@given(st.text(min_size=1), st.text())
def test_a_value_that_is_all_of_an_old_becomes_its_new_whatever_they_hold(old, new):
    assert agent.substituted({"text": [old]}, {old: new}) == {"text": [new]}


@given(JSON, st.dictionaries(WORDS, NEW))
def test_keys_and_structure_stay(value, swaps):
    assert shape(agent.substituted(value, swaps)) == shape(value)


@given(JSON)
def test_what_occurs_nowhere_changes_nothing(value):
    assert agent.substituted(value, {"absent": "x"}) == value
