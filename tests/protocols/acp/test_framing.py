import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.protocols.acp.framing import MAX_DEPTH, MAX_VALUES, Lines, Noise, parse, plain_notifications

seeded = settings(derandomize=True, deadline=None, database=None)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@seeded
@given(st.lists(st.text("a\n\r\u2028", max_size=12).map(str.encode)), st.integers(1, 20))
def test_lines_do_not_depend_on_where_reads_fall(reads, limit):
    expected = b"".join(reads).split(b"\n")
    long = [index for index, line in enumerate(expected) if len(line) > limit]
    expected = expected[: long[0]] if long else expected[: None if expected[-1] else -1]
    lines = Lines(limit)
    assert [line for data in reads for line in lines.feed(data)] + lines.finish() == expected
    assert lines.overflowed == bool(long)


@seeded
@given(values, st.booleans())
def test_a_message_keeps_its_own_text(params, escaped):
    text = json.dumps({"method": "x", "unknown": 1, "params": params}, ensure_ascii=escaped)
    message = parse(text.encode() + b"\r")
    assert (message.text, message.body["params"]) == (text, params)


ODD_PARTS = [
    b"1e999",
    b"NaN",
    b"9" * 5000,
    b'"\\ud83d"',
    b'"\xff"',
    b"[" * MAX_DEPTH + b"]" * MAX_DEPTH,
    b'1, "id": 2',
]


@settings(seeded, max_examples=300)
@given(
    values.map(json.dumps).map(str.encode) | st.sampled_from(ODD_PARTS),
    st.integers(-3, 40),
    st.sampled_from([b"", b" ", b"\r", b"\t", b"\x0c", b"\xef\xbb\xbf", b"\xc2\xa0"]) | st.binary(max_size=2),
)
def test_the_quick_check_of_a_notification_agrees_with_the_full_parse(params, place, damage):
    line = b'{"jsonrpc": "2.0", "method": "x", "params": %s}\r' % params
    line = line[:place] + damage.replace(b"\n", b"\r") + line[place:]
    if texts := plain_notifications([line]):
        assert ([parse(line).text], "id" in parse(line).body) == (texts, False)
    else:
        assert damage or params in ODD_PARTS


@seeded
@given(st.integers(0, 40), st.binary(max_size=3))
def test_a_damaged_line_is_noise_or_valid_json_on_one_line(place, damage):
    line = b'{"id": 1, "method": "x", "params": [1.5]}'
    try:
        message = parse(line[:place] + damage.replace(b"\n", b"\r") + line[place:])
    except Noise:
        return
    assert json.loads(message.text) == message.body
    assert "\r" not in message.text


@pytest.mark.parametrize(
    "line",
    [
        b"[1]",
        b"\x1b[2J",
        b"\xff",
        b'{"level": "info"}',
        b'{"id": true, "result": 1}',
        b'{"id": [], "method": "x"}',
        b'{"method": "x", "params": NaN}',
        b'{"method": "x", "params": 1e999}',
        b'{"method": "x", "params": ' + b"[" * MAX_DEPTH + b"]" * MAX_DEPTH + b"}",
        b'{"method": "x", "params": ' + b"[" * 50_000 + b"]" * 50_000 + b"}",
        b'{"method": "x", "params": [' + b"0," * MAX_VALUES + b"0]}",
    ],
    ids=lambda line: repr(line[:40]),
)
def test_what_no_reader_could_rely_on_is_noise(line):
    with pytest.raises(Noise):
        parse(line)


def test_punctuation_inside_a_string_and_half_a_surrogate_pair_are_fine():
    text = '\\",[{' * MAX_VALUES + "\ud83d"
    assert parse(json.dumps({"method": "x", "params": text}).encode()).body["params"] == text
