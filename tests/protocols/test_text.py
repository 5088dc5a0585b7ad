import pytest
from pydantic import TypeAdapter

from pinfold.protocols.api.tenants import Person
from pinfold.protocols.model import Name
from pinfold.protocols.problems import Problem
from pinfold.protocols.text import Unreadable, decode_text, validate


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_text_is_read_with_or_without_its_mark(mark, encoding):
    assert decode_text(f"{mark}name = 'Zoë'".encode(encoding)) == "name = 'Zoë'"


def test_another_encoding_is_refused_with_its_line():
    with pytest.raises(Unreadable, match="is not valid UTF-8 on line 2; save it as UTF-8"):
        decode_text("a\nZoë".encode("cp1252"))


@pytest.mark.parametrize(
    ("kind", "rule"),
    [
        (Name, "up to 64 letters, digits and . _ - with"),
        (Person, "up to 128 letters, digits and . _ @ + - with"),
    ],
)
def test_a_bad_name_is_refused_with_its_rule_in_words(kind, rule):
    with pytest.raises(Problem) as refused:
        validate(TypeAdapter(kind), "Acme Inc")
    assert refused.value.detail == f"must be {rule} a letter or digit first"
