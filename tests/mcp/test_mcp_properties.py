"""Seeded properties of MCP's framing and of the mapping of schemas."""

import io
import json
import os
import time

from hypothesis import given, settings, strategies as st

import agent

VALUES = st.recursive(
    st.none() | st.integers() | st.text() | st.sampled_from(["\r\n\r\n", "Content-Length: 5\r\n\r\n", "\u2028你"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)
HEADERS = [
    None,
    b"Content-Length: %d\r\n\r\n",
    b"content-length:%d\n\n",
    b"Content-Length: %d\r\nContent-Type: application/json\r\n\r\n",
    b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n",
]
NOISE = st.sampled_from([b"", b"\n", b"ready\r\n", b"\xff\n", b"[1]\n", b"{\n"])


class Trickle(io.RawIOBase):
    """Bytes that arrive a few at a time."""

    def __init__(self, data, size):
        self.data, self.size = io.BytesIO(data), size

    def readable(self):
        return True

    def readinto(self, buffer):
        return self.data.readinto(memoryview(buffer)[: self.size])


@given(st.lists(st.tuples(VALUES, st.sampled_from(HEADERS), NOISE), max_size=6), st.integers(1, 40))
def test_messages_arrive_whole_and_in_order_in_any_mix_of_framings(messages, size):
    stream, heard = b"", []
    for number, (value, header, noise) in enumerate(messages):
        body = json.dumps({"id": number, "method": "put", "params": {"value": value}}, ensure_ascii=False).encode()
        stream += noise + (header % len(body) + body if header else body + b"\n")
    agent.Peer(io.BufferedReader(Trickle(stream, size)), io.BytesIO(), {"put": heard.append})
    deadline = time.monotonic() + 10
    while len(heard) < len(messages) and time.monotonic() < deadline:
        time.sleep(0.001)
    assert heard == [{"value": value} for value, _, _ in messages]


@settings(max_examples=40)
@given(VALUES, st.booleans())
def test_what_one_end_writes_the_other_reads(value, framed):
    (up, to_server), (down, to_client) = os.pipe(), os.pipe()
    with open(up, "rb") as requests, open(down, "rb") as replies:  # noqa: SIM117 (the writers must close first)
        with open(to_server, "wb") as asking, open(to_client, "wb") as answering:
            agent.Peer(requests, answering, {"echo": dict})
            client = agent.Peer(replies, asking, {})
            client.framed = framed
            assert client.request("echo", {"value": value}, 10) == {"value": value}


TYPES = st.sampled_from(["string", "integer", "number", "boolean", "array", "object", "null"])
NAMES = st.sampled_from(["a", "b", "type", "properties", "$ref"])
REFERENCES = ["#", "#/$defs/a", "#/$defs/gone", "#/properties/a", "#/anyOf/0", "other.json#/a", "#anchor"]


def schemas_of(inner):
    keywords = {
        "type": TYPES | st.lists(TYPES, min_size=1, max_size=3, unique=True),
        "properties": st.dictionaries(NAMES, inner, max_size=3),
        "required": st.lists(NAMES, max_size=2, unique=True),
        "items": inner | st.lists(inner, max_size=2),
        "$defs": st.dictionaries(NAMES, inner, max_size=2),
        "$ref": st.sampled_from(REFERENCES),
        "enum": st.just(["x", "y"]),
        "additionalProperties": inner,
        "pattern": st.just("a+"),
        **dict.fromkeys(["anyOf", "oneOf", "allOf"], st.lists(inner, min_size=1, max_size=2)),
    }
    pairs = st.one_of([st.tuples(st.just(key), value) for key, value in keywords.items()])
    return st.lists(pairs, max_size=4).map(dict)


SCHEMAS = st.recursive(st.booleans() | st.fixed_dictionaries({"type": TYPES}), schemas_of, max_leaves=8)


def assert_plain(schema):
    assert schema.keys() <= {"type", "description", "enum", "required", "properties", "items"}
    assert isinstance(kind := schema.get("type", ""), str)
    assert (kind != "object" or "properties" in schema) and (kind != "array" or "items" in schema)
    for part in [*schema.get("properties", {}).values(), *([schema["items"]] if "items" in schema else [])]:
        assert_plain(part)


@settings(max_examples=300)
@given(schemas_of(SCHEMAS))
def test_any_valid_schema_maps_to_one_that_every_provider_takes(schema):
    mapped = agent.tool_spec("tool", "", schema | {"type": "object"})["parameters"]
    assert_plain(mapped)
    assert mapped["type"] == "object" and "enum" not in mapped


@given(st.dictionaries(st.from_regex(r"[a-z$]{1,6}", fullmatch=True), TYPES, min_size=1), st.booleans())
def test_names_types_and_descriptions_survive_a_reference_or_an_option(kinds, optional):
    def field(name):
        reference = {"$ref": f"#/$defs/{name}"}
        return {"description": name} | ({"anyOf": [{"type": "null"}, reference]} if optional else reference)

    schema = {"properties": {name: field(name) for name in kinds}, "required": list(kinds)}
    schema["$defs"] = {name: {"type": kind} for name, kind in kinds.items()}
    mapped = agent.tool_spec("tool", "", schema)["parameters"]
    assert {one["description"]: one["type"] for one in mapped["properties"].values()} == kinds
    assert mapped["required"] == list(mapped["properties"]) == list(kinds)


def test_a_list_of_types_keeps_the_rest_of_its_schema():
    rows = {"type": ["null", "array"], "items": {"type": "object", "properties": {"id": {"type": "integer"}}}}
    spec = agent.tool_spec("add", "", {"properties": {"rows": rows}})
    assert spec["parameters"]["properties"] == {"rows": rows | {"type": "array"}}
