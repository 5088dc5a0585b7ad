import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.protocols.builds.dockerfile import MAX_IMAGES, MAX_VALUE_LENGTH, images, swap_images
from pinfold.protocols.problems import Problem


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("from a as Build\r\nFROM build\r\nFROM scratch\r\nCOPY --from=0 x y", ["a"]),
        ("FROM node AS node\nFROM node", ["node"]),
        (
            "FROM a\nCOPY --chown=1 --from=b:1 x --from=no\nRUN --mount=type=bind,from=c,dst=/m ls",
            ["a", "b:1", "c"],
        ),
        ("FROM a\nRUN echo --from=no", ["a"]),
        ('ARG V="3.12" T=${V}-slim\nFROM python:$T', ["python:3.12-slim"]),
        ("ARG GIVEN=old\nFROM a:${GIVEN}", ["a:new"]),
        ("ARG R\nARG D=d\nFROM ${R:-${D}}/a${D:+-x}${R:+-y}", ["d/a-x"]),
        ("ARG V=1\nFROM a:$V\nARG V=2\nFROM b:$V\nARG V\nCOPY --from=c:$V x y", ["a:1", "b:1", "c:1"]),
        ("FROM --platform=$BUILDPLATFORM a:$TARGETARCH", ["a:amd64"]),
        ("FROM \\\n  # why\n\n  a\nRUN echo \\\n FROM no", ["a"]),
        ("# escape=`\nFROM a\nRUN dir c:\\\nFROM `\n b", ["a", "b"]),
        ("FROM a\nRUN python <<'END'\nfrom os import path\nEND\nFROM b", ["a", "b"]),
        ("FROM a\nRUN echo $((1 <<N))\nFROM b", ["a", "b"]),
    ],
)
def test_images_are_found_and_stages_are_not_images(text, expected):
    assert images(text, {"GIVEN": "new"}, "amd64") == expected


def test_a_swap_keeps_other_lines_and_their_numbers():
    text = "# top\nFROM \\\n a AS one\nRUN echo \\\n  a\nCOPY --from=b x y\n"
    swapped = "# top\n\nFROM A AS one\nRUN echo \\\n  a\nCOPY --from=B x y\n"
    assert swap_images(text, {}, "amd64", str.upper) == swapped


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no FROM line"),
        ("\nFROM", "Line 2 .* must read FROM IMAGE"),
        ("FROM $UNSET", r"\$UNSET is empty"),
        ("FROM --platform=linux/s390x a", "this host builds linux/amd64"),
        ("".join(f"FROM a{n}\n" for n in range(MAX_IMAGES + 1)), "more than"),
        (f"ARG A={'a' * 4000}\nARG" + " B=$A" * 2000, "Line 2 .* Shorten them"),
        (f"FROM a\nARG A={'a' * 4000}\nCOPY" + " --from=$A" * 2000, "Line 3 .* Shorten them"),
    ],
)
def test_a_dockerfile_whose_images_cannot_be_told_is_refused(text, message):
    with pytest.raises(Problem, match=message):
        images(text, {}, "amd64")


def test_arguments_that_double_each_other_stay_small():
    [name] = images("ARG A=a\n" + "ARG A=$A$A\n" * 100 + "FROM $A", {}, "amd64")
    assert len(name) == MAX_VALUE_LENGTH


def test_a_default_that_is_never_closed_does_not_backtrack_for_ever():
    assert images("ARG X=${A:-" + "$aaaa" * 800 + "\nFROM a", {}, "amd64") == ["a"]


PIECES = ["FROM ", "ARG ", "RUN ", "COPY ", "--from=", " AS ", "<<E", "E", "a", "=", "${a:-", "$a", "}", '"']


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.sampled_from([*PIECES, "\\\n", "\n", "\n", "#", " "]) | st.text(max_size=2)))
def test_any_text_keeps_its_line_count_or_is_refused(pieces):
    text = "FROM a\n" + "".join(pieces)
    with contextlib.suppress(Problem):
        assert swap_images(text, {}, "amd64", lambda name: "x").count("\n") == text.count("\n")
