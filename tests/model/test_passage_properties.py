"""Seeded properties of the messages that are sent: they alternate, and lose nothing."""

import json
import re

from hypothesis import given, strategies as st
from support.backends import ministral
from support.server import history_fault, text_of

import agent

STEPS = st.lists(st.sampled_from(["words", "picture", "calls", "answer"]), max_size=12)


def built(steps):
    """Add a task and then the steps, numbered. As in a run, the user's side speaks after each answer."""
    passage = agent.Passage()
    passage.say("system", "rules")
    passage.say("user", "task")
    for number, step in enumerate(steps):
        if step == "picture":
            passage.show([f"<{number}>"])
        elif step == "calls":
            made = [agent.Call("read_file", {}) for _ in range(2)]
            passage.say("assistant", f"<{number}>", tool_calls=list(map(agent.wire_call, made)))
            for call in made:
                passage.say("tool", "result", tool_call_id=call.id)
        elif step == "answer":
            passage.say("assistant", f"<{number}>")
            passage.say("user", "more")
        else:
            passage.say("user", f"<{number}>")
    return passage


def numbers_in(value):
    return list(map(int, re.findall(r"<(\d+)>", json.dumps(value))))


@given(STEPS)
def test_user_and_assistant_alternate_and_all_is_there_in_order(steps):
    messages = built(steps).messages
    assert not ministral({"messages": messages}) and not history_fault(messages)
    assert numbers_in(messages) == list(range(len(steps)))


@given(STEPS, st.integers(0, 4))
def test_a_limit_on_pictures_takes_only_the_oldest_pictures(steps, most):
    passage = built(steps)
    messages = passage.with_newest_pictures(most)
    pictures = [number for number, step in enumerate(steps) if step == "picture"]
    dropped = pictures[: max(0, len(pictures) - most)]
    assert numbers_in(messages) == [number for number in range(len(steps)) if number not in dropped]
    assert text_of({"messages": messages}).split() == text_of({"messages": passage.messages}).split()
    assert numbers_in(passage.messages) == list(range(len(steps)))
