from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.protocols.gateway.redaction import MASK, Redactor, redact

SECRET = "sk-sk-secret-sk"


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([SECRET, "sk-", "s", "-secret-sk", "sk-secret", " "])), st.integers(1, 20))
def test_a_key_is_masked_wherever_the_stream_is_cut(parts, size):
    text, redactor = "".join(parts).encode(), Redactor(SECRET)
    passed = b"".join(redactor.feed(text[at : at + size]) for at in range(0, len(text), size))
    assert passed + redactor.flush() == text.replace(SECRET.encode(), MASK)


def test_a_whole_event_is_not_held_back():
    assert Redactor(SECRET).feed(b"data: sk-\n\n") == b"data: sk-\n\n"


def test_a_placeholder_key_does_not_corrupt_text():
    assert redact(b"none of these", "none") == b"none of these"
