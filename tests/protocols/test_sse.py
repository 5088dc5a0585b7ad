import pytest

from pinfold.protocols.sse import EventParser


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_each_event_has_its_own_id_and_type(end, size):
    wire = b"id: 1\nevent:a\ndata: x: \x0b\x85\n\n: beat\n\nid: 2\n\ndata: y\ndata\n\n".replace(b"\n", end)
    parser = EventParser(100)
    found = [event for at in range(0, len(wire), size) for event in parser.feed(wire[at : at + size])]
    assert found == [(b"1", b"a", b"x: \x0b\x85"), (None, None, b"y\n")]
