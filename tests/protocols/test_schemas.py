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
