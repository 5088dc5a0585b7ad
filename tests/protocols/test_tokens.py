import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pinfold.protocols.tokens import same_tokens

PIECES = st.lists(st.text("ab \r\n", max_size=3).map(str.encode), max_size=5)


@given(PIECES, PIECES)
def test_only_the_tokens_count_wherever_the_pieces_are_cut(printed, expected):
    assert same_tokens(printed, expected) == (b"".join(printed).split() == b"".join(expected).split())
    assert same_tokens(printed, [b"\n".join(b"".join(printed).split())])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_answer_may_have_been_saved_on_windows_but_a_program_may_not_print_a_mark(encoding):
    assert same_tokens(["é 1\n".encode()], ["é 1\r\n".encode(encoding)])
    assert not same_tokens([codecs.BOM_UTF8 + b"1"], [b"1"])
