import pytest

from pinfold.protocols.builds.transcript import MAX_LINE_CHARACTERS, MAX_LOG_CHARACTERS, Transcript


def feed(transcript, data, size):
    pieces = [data[start : start + size] for start in range(0, len(data), size)]
    return "".join(transcript.feed(piece) for piece in [*pieces, b""])


@pytest.mark.parametrize("size", [1, 5, 4096])
def test_secrets_and_characters_survive_no_cut(size):
    line = "größe s3cret " * (MAX_LINE_CHARACTERS // 5)
    shown = feed(Transcript({"s3cret": "***"}), line.encode() + b"\xff", size)
    assert shown == line.replace("s3cret", "***") + "\ufffd"


def test_a_line_is_shown_as_soon_as_it_ends():
    transcript = Transcript({})
    assert [transcript.feed(piece) for piece in (b"a", b"b\nc", b"\r")] == ["", "ab\n", "c\r"]


@pytest.mark.parametrize("size", [1, 4096])
def test_the_last_step_is_kept_with_its_own_output(size):
    transcript = Transcript({})
    feed(transcript, b"[1/2] STEP 1/2: FROM a\nno line ending[1/2] STEP 2/2: RUN make\nno rule\n", size)
    assert (transcript.step, transcript.output) == ("[1/2] STEP 2/2: RUN make", "no rule\n")


def test_endless_output_is_cut_once_and_the_failing_step_is_still_known():
    transcript = Transcript({})
    shown = feed(transcript, b"y\n" * MAX_LOG_CHARACTERS + b"STEP 9/9: RUN false\nwhy\n", 65536)
    assert shown[MAX_LOG_CHARACTERS:] == "\n[The rest of the output is left out.]\n"
    assert (transcript.step, transcript.output) == ("STEP 9/9: RUN false", "why\n")
