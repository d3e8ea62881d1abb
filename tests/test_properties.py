"""Seeded property tests of edits and of calls written as text."""

import json
import re

import pytest
from hypothesis import assume, given, settings, strategies as st

import agent


def note(text: str, count: int = 0):
    """A tool to call."""


TOOLS = {"note": agent.tool(note)}
many = settings(max_examples=300)
words = st.text("ab é中\\$.*(\f\u2028\udce9", max_size=6).filter(lambda text: not text.startswith("  "))
endings = st.sampled_from(["\n", "\r\n"])
lines = st.lists(st.tuples(words, endings), max_size=6).map(lambda pairs: "".join(map("".join, pairs)))
MARKUP = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<function=note>", "</function>", "<parameter=text>"]
MARKUP += ["</parameter>", '{"name": "note", ', '"arguments": ', "{", "}", "[", '"', "\\", "\n", "```", " ", "a", "é"]
markup = st.lists(st.sampled_from(MARKUP), max_size=12).map("".join)
prose = st.text("abc .\n", max_size=20)
FORMS = ["{}", "```json\n{}\n```", "<tool_call>\n{}\n</tool_call>", "[TOOL_CALLS][{}]"]


def parsed(text):
    (reply := agent.Reply()).add({"choices": [{"delta": {"content": text}, "finish_reason": "stop"}]})
    return [(call.name, call.arguments) for call in agent.meaning_of(reply.raw(), TOOLS).calls]


def replaced(old, new, everywhere, text):
    old, new, text = (part.encode(errors="surrogateescape") for part in (old, new, text))
    edits = agent.replacements(old, new, text, everywhere=everywhere)
    return agent.applied(text, edits).decode(errors="surrogateescape"), edits


def as_json(text, form="{}"):
    return form.format(json.dumps({"name": "note", "arguments": {"text": text}}))


def as_xml(text, count):
    return f"<function=note><parameter=text>\n{text}\n</parameter><parameter=count>{count}</parameter></function>"


@many
@given(lines, lines, lines, st.lists(words, max_size=4).map("\n".join))
def test_an_edit_leaves_all_around_it_alone(before, middle, after, new):
    target = f"<{middle}>"
    edited, _ = replaced(target.replace("\r\n", "\n"), new, False, before + target + after)
    assert edited.startswith(before) and edited.endswith(after)
    assert edited[len(before) : len(edited) - len(after)].replace("\r\n", "\n") == new


@many
@given(st.lists(words, min_size=2, max_size=6), endings | st.just("\r"), st.data())
def test_a_file_with_one_kind_of_line_ending_keeps_to_it(rows, ending, data):
    text = "\n".join(f"{number}:{row}" for number, row in enumerate(rows))
    start = data.draw(st.integers(0, len(text) - 1))
    old, new = text[start : data.draw(st.integers(start + 1, len(text)))], data.draw(st.text("xy\n", max_size=5))
    assume(
        text.find(old) == text.rfind(old)
        and "\n  " not in text.replace(old, new)
        and text.replace(old, new)[:2] != "  "
    )
    edited, _ = replaced(old, new, False, text.replace("\n", ending))
    assert edited == text.replace(old, new).replace("\n", ending)


@many
@given(st.text("ab\n", max_size=20), st.text("ab\n", min_size=1, max_size=3), st.text("abc\n", max_size=3))
def test_replacing_all_agrees_with_str_replace(text, old, new):
    if old in text:
        assert replaced(old, new, True, text)[0] == text.replace(old, new)
    else:
        with pytest.raises(agent.ToolError):
            replaced(old, new, True, text)


@many
@given(st.text("ab\n", max_size=12), st.text("ab\n", max_size=12))
def test_every_change_to_a_file_shows_in_its_diff(before, after):
    assume(before != after)
    assert re.search(r"(?m)^[-+]", agent.diff(before.encode(), after.encode()))


@many
@given(prose, st.lists(st.tuples(markup | st.text(), st.sampled_from(FORMS)), min_size=1, max_size=3), prose)
def test_json_calls_come_back_exactly_whatever_they_hold(before, written, after):
    text = before + "\n".join(as_json(*one) for one in written) + after
    assert parsed(text) == [("note", {"text": value}) for value, _ in written]


@many
@given(prose, markup | st.text() | st.integers().map(str), st.integers())
def test_xml_values_take_the_type_that_the_schema_gives(before, text, count):
    assume("</parameter>" not in text and "</function>" not in text)
    assert parsed(before + as_xml(text, count)) == [("note", {"text": text, "count": count})]


@many
@given(markup.map(as_json) | prose.map(lambda text: as_xml(text, 1)), st.data())
def test_no_call_cut_short_can_run(whole, data):
    cut = whole[: data.draw(st.integers(0, len(whole) - 1))]
    assert all(arguments is None for _, arguments in parsed(cut))


@many
@given(prose, st.sampled_from(FORMS), st.sampled_from(["<think>{}</think>", "{}</think>", "<think>{}"]))
def test_no_call_inside_thinking_can_run(text, form, thinking):
    assert parsed(thinking.format(as_json(text, form))) == []


@many
@given(markup)
def test_any_text_gives_only_well_formed_calls(text):
    assert all(isinstance(name, str) and isinstance(arguments, dict | None) for name, arguments in parsed(text))


@given(st.text())
def test_visible_text_holds_no_control_character(text):
    assert not re.search("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", agent.visible(text))


@given(st.integers(-300, 300), st.integers(0, 300))
def test_an_outline_takes_its_name_only_from_text_beside_or_above_it(across, down):
    text = agent.Element("text", "Company", agent.Box(300, 0, 60, 20))
    outline = agent.Element("entry", "", agent.Box(300 + across, down, 200, 20))
    agent.tidy(agent.Element("window", "", agent.Box(0, 0, 900, 400), children=[text, outline]))
    assert not outline.name or down <= 10 or abs(across) < 10
    assert outline.name or not (down == 0 < across or across == 0 < down - 10)
