import socket

import pytest

from pinfold.protocols.schemas import MAX_VIOLATIONS, Unusable, faults, violations


def test_a_violation_names_its_place():
    schema = {"properties": {"a": {"items": {"type": "string"}}}}
    assert violations(schema, {"a": ["x"]}) == []
    assert violations(schema, {"a": ["x", 5]}) == ["$.a[1]: 5 is not of type 'string'"]


@pytest.mark.parametrize(
    "draft", ["http://json-schema.org/draft-04/schema#", "https://json-schema.org/draft-04/schema"]
)
def test_the_declared_draft_is_honoured(draft):
    schema = {"maximum": 3, "exclusiveMaximum": True}
    assert violations({"$schema": draft, **schema}, 3)
    assert not violations({"$schema": draft, **schema}, 2)
    assert "exclusiveMaximum" in faults(schema)[0]


def test_local_references_and_the_drafts_themselves_resolve():
    nested = {"$id": "urn:root", "$defs": {"n": {"$id": "urn:n", "type": "integer"}}, "$ref": "urn:n"}
    assert violations(nested, 1) == []
    assert violations({"$ref": "http://json-schema.org/draft-07/schema#"}, {"type": 5})


@pytest.mark.parametrize("keyword", ["$ref", "$dynamicRef", "$schema"])
def test_nothing_is_fetched(keyword):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        assert faults({keyword: f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"})
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_file_is_not_read(tmp_path):
    (tmp_path / "schema.json").write_text("true")
    schema = {"properties": {"unused": {"$ref": (tmp_path / "schema.json").as_uri()}}}
    assert "nothing is fetched" in faults(schema)[0]


@pytest.mark.parametrize(
    "schema",
    [
        5,
        {"type": "text"},
        {"pattern": "("},
        {"$ref": "#"},
        {"title": "x", "$ref": "#/title"},
        {"$ref": "#/no"},
    ],
)
def test_a_broken_schema_is_unusable(schema):
    with pytest.raises(Unusable):
        violations(schema, "x")


def test_the_answer_is_bounded_whatever_the_document():
    found = violations({"items": {"type": "integer"}}, ["x" * 10_000] * 500)
    assert len(found) == MAX_VIOLATIONS
    assert all(len(each) < 400 and each.endswith("is not of type 'integer'") for each in found)


@pytest.mark.parametrize(
    ("pattern", "matching", "other"),
    [
        ("^[0-9]+$", "123", "123\n"),
        (r"^\d\w$", "1a", "\u0661é"),
        (r"^\p{Letter}+$", "éΩ", "é1"),
        (r"^(?<twice>.)\k<twice>$", "🐍🐍", "🐍a"),
        ("^.$", "\ud800", "\r"),
        (r"^\d\-\_\\-$", "1-_\\-", "1-_\\-\n"),
        (r"^[\w-.]$", "-", ","),
        # Only Python reads these so.
        (r"\A(?P<digit>\d)\Z", "1", "A1Z"),
        (r"\Aa\Z", "a", "AaZ"),
        ("(?i)^yes$", "YES", "no"),
        ("^a{,2}$", "aa", "aaa"),
    ],
)
def test_every_keyword_reads_a_pattern_alike(pattern, matching, other):
    assert not violations({"pattern": pattern}, matching)
    assert violations({"pattern": pattern}, other)
    keyed = {"patternProperties": {"^(x)(y)$": True, pattern: {"const": 1}}}
    assert violations(keyed, {matching: 2})
    assert not violations(keyed, {other: 2})
    for closed in (
        {**keyed, "additionalProperties": False},
        {"$defs": {"keyed": keyed}, "anyOf": [{"$ref": "#/$defs/keyed"}], "unevaluatedProperties": False},
    ):
        assert not violations(closed, {matching: 1})
        assert violations(closed, {other: 1})


@pytest.mark.parametrize("draft", ["draft-04", "draft-07", "draft/2019-09", "draft/2020-12"])
def test_patterns_keep_their_meaning_past_a_declared_draft(draft):
    declared = f"{'http' if '-0' in draft[:7] else 'https'}://json-schema.org/{draft}/schema"
    schema = {"$schema": declared, "pattern": r"^\p{Number}$", "items": {"$ref": "#"}}
    assert not violations(schema, [["1"]])
    assert violations(schema, [["1\n"]])


@pytest.mark.parametrize("draft", ["2019-09", "2020-12"])
def test_only_the_branches_that_hold_evaluate_a_property(draft):
    schema = {
        "$schema": f"https://json-schema.org/draft/{draft}/schema",
        "if": {"required": ["open"]},
        "then": {"additionalProperties": {"type": "integer"}},
        "else": {
            "oneOf": [{"properties": {"a": {"const": 1}}}, {"properties": {"b": True}, "required": ["b"]}]
        },
        "not": {"properties": {"c": True}, "required": ["never"]},
        "unevaluatedProperties": False,
    }
    assert not violations(schema, {"open": 1, "c": 2})
    assert not violations(schema, {"a": 1})
    assert violations(schema, {"a": 2, "b": 1, "c": 1}) == [
        "$: Unevaluated properties are not allowed ('a', 'c' were unexpected)"
    ]


def test_draft_3_may_extend_one_schema_and_use_schemas_as_types():
    schema = {
        "$schema": "http://json-schema.org/draft-03/schema#",
        "extends": {"maximum": 3},
        "type": ["integer", {"type": "null"}],
    }
    assert [bool(violations(schema, each)) for each in (3, None, 4, "x")] == [False, False, True, True]


def test_a_pattern_may_have_very_many_alternatives():
    assert not violations({"pattern": "a|" * 100_000 + "b"}, "b")
