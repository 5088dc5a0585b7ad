import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.protocols.oci.references import local_name, parse_name, parse_reference
from pinfold.protocols.problems import Problem

PIN = "@sha256:" + "ab" * 32
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=300)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("python", "docker.io/library/python"),
        ("docker.io/python", "docker.io/library/python"),
        ("me/checker", "docker.io/me/checker"),
        ("index.docker.io/me/checker", "docker.io/me/checker"),
        ("me/checker:v3", "docker.io/me/checker"),
        ("GHCR.io/org/a/b__c", "ghcr.io/org/a/b__c"),
        ("localhost/mine", "localhost/mine"),
        ("localhost:5000/mine", "localhost:5000/mine"),
        ("[::1]:5000/mine", "[::1]:5000/mine"),
        ("builtin:python", "builtin:python"),
    ],
)
def test_a_pinned_reference_has_one_spelling(written, meant):
    assert str(parse_reference(written + PIN)) == meant + PIN


@pytest.mark.parametrize("text", ["docker.io/me/checker:v3", "me/checker"])
def test_a_tag_is_refused_with_the_way_to_find_its_digest(text):
    with pytest.raises(Problem, match=r"imagetools inspect docker\.io/me/checker") as refusal:
        parse_reference(text)
    assert refusal.value.code == "image_not_pinned"


@pytest.mark.parametrize(
    "text",
    [
        *("", PIN, PIN[1:], "a" + PIN[:-1], "a" + PIN.upper(), "a" + PIN + "\n", "a@sha512:" + "0" * 128),
        *(
            name + PIN
            for name in ("Me/a", "a//b", "a/../b", "https://a.io/b", "a.io:0/b", "a.io:99999/b", " a", "-a")
        ),
        *(name + PIN for name in ("user:secret@a.io/b", "a.io/b?c", "a.io#/b", "\u212a.io/b", "a" * 256)),
    ],
)
def test_a_malformed_reference_is_refused(text):
    with pytest.raises(Problem) as refusal:
        parse_reference(text)
    assert refusal.value.code == "invalid_reference"


@pytest.mark.parametrize(
    ("text", "name"), [("alpine:3", "alpine"), ("ghcr.io/me/a:1", "me/a"), ("localhost/a", "a")]
)
def test_an_imported_image_is_named_without_its_registry_or_tag(text, name):
    assert str(local_name(text)) == f"localhost/{name}"


PIECES = [
    "a",
    "b1",
    "A",
    ".",
    "/",
    "/",
    ":",
    "5000",
    "-",
    "_",
    "@",
    "localhost",
    "builtin",
    "docker.io",
    "%",
    PIN,
]


@SEEDED
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join) | st.text(max_size=20))
def test_any_text_is_refused_or_parses_the_same_once_printed(text):
    try:
        reference = parse_name(text)
    except Problem:
        return
    assert parse_name(str(reference)) == reference
    assert not {"", ".", ".."} & set(reference.repository.split("/"))
    assert not set("@?#%\\ ") & set(reference.name)
