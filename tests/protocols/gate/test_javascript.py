import json
import random
import struct
import subprocess

import pytest

from pinfold.protocols.gate import javascript
from pinfold.protocols.text import Unreadable

UNITS = [
    0,
    8,
    10,
    0x1F,
    0x22,
    0x2F,
    0x41,
    0x5C,
    0x61,
    0x7F,
    0x85,
    0xE9,
    0x2028,
    0xD83D,
    0xDE00,
    0xFEFF,
    0xFF5E,
]


def node(expression, data):
    program = f"const text = require('fs').readFileSync(0, 'utf8'); process.stdout.write({expression})"
    return subprocess.run(["node", "-e", program], input=data, capture_output=True, check=True).stdout


def test_strings_sort_and_serialize_as_in_node():
    rng = random.Random(1)
    names = ["".join(map(chr, rng.choices(UNITS, k=rng.randrange(5)))) for _ in range(3000)]
    data = json.dumps(names).encode()
    ours = javascript.stringify(sorted(javascript.parse(data), key=javascript.order))
    assert ours == node("JSON.stringify(JSON.parse(text).sort())", data)
    assert ours != javascript.stringify(sorted(javascript.parse(data)))


def test_any_value_becomes_the_string_that_node_gives():
    rng = random.Random(2)
    doubles = [struct.unpack("d", struct.pack("Q", rng.getrandbits(62)))[0] for _ in range(300)]
    doubles += [rng.randrange(-999, 999) * 10.0**power for power in range(-12, 26) for _ in range(5)]
    others = (
        "null,true,false,-0,1e999,1e21,1e20,1e-6,1e-7,12345678901234567890123,{},[],[null],[1,[null,[2]],{}]"
    )
    data = f"[{others},{json.dumps(doubles)[1:]}".encode()
    ours = javascript.stringify([javascript.string(value) for value in javascript.parse(data)])
    assert ours == node("JSON.stringify(JSON.parse(text).map(String))", data)


def test_broken_utf8_is_replaced_as_in_node():
    rng = random.Random(3)
    pieces = (bytes(rng.choices(b"a\x80\xa0\xbf\xc0\xc3\xe0\xed\xf0\xf4\xff", k=6)) for _ in range(2000))
    data = b'["' + b'","'.join(pieces) + b'"]'
    assert javascript.stringify(javascript.parse(data)) == node("JSON.stringify(JSON.parse(text))", data)


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (b"\xef\xbb\xbf{}", "byte order mark"),
        ("{}".encode("utf-16"), "byte order mark"),
        (b"[NaN]", "NaN"),
        (b"{\n,}", "line 2"),
        (b"", "line 1"),
        (b"[" * 200_000, "nested"),
    ],
    ids=["bom", "utf-16", "nan", "comma", "empty", "deep"],
)
def test_what_node_cannot_parse_is_refused_with_its_cause(data, why):
    with pytest.raises(Unreadable, match=why):
        javascript.parse(data)
