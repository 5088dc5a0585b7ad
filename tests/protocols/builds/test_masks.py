import pytest

from pinfold.protocols.builds.masks import MAX_SECRET_LINES, masks
from pinfold.protocols.builds.transcript import Transcript
from pinfold.protocols.problems import Problem


@pytest.mark.parametrize(
    ("values", "printed", "shown"),
    [
        ([b"token", b"token-and-more"], b"a token-and-more token", "a *** ***"),
        ([b"{\r\n  first\r\n  second\r\n}"], b"{\n  first\nsecond }", "{\n  ***\n*** }"),
        ([b"me:password"], b"Basic bWU6cGFzc3dvcmQ=", "Basic ***="),
        ([b"\xff\xfekey"], b"a \xff\xfekey", "a ***"),
        ([b"*", b"****"], b"1 * ****", "1 * ***"),
    ],
)
def test_secrets_are_hidden_however_the_output_is_cut(values, printed, shown):
    transcript = Transcript(masks(values))
    pieces = [*(bytes([byte]) for byte in printed + b"\n"), b""]
    assert "".join(map(transcript.feed, pieces)) == transcript.output == f"{shown}\n"


def test_more_lines_than_can_be_searched_for_are_refused():
    with pytest.raises(Problem, match="lines together"):
        masks(b"line %d" % number for number in range(MAX_SECRET_LINES + 1))
