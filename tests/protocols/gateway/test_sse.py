from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.protocols.gateway.sse import EventData

lines = st.text(st.characters(codec="utf-8", exclude_characters="\r\n")).map(str.encode)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(lines, min_size=1)), st.sampled_from([b"\n", b"\r\n", b"\r"]), st.integers(1, 40))
def test_events_come_out_as_they_went_in_however_the_bytes_are_cut(events, end, size):
    fields = [
        [b": comment", b"event: e", *(b"data: " + line for line in event), b"", b""] for event in events
    ]
    wire = b"".join(end.join(event) for event in fields) + b"data: unfinished"
    reader = EventData(10**6)
    found = [data for at in range(0, len(wire), size) for data in reader.feed(wire[at : at + size])]
    assert found == [b"\n".join(event) for event in events]


def test_an_event_over_the_limit_is_dropped_and_the_next_is_read():
    reader = EventData(20)
    assert reader.feed(b"data: a\ndata: " + b"x" * 30 + b"\n\ndata:next\n\n") == [b"next"]
    assert reader.overflowed
