import pytest

from pinfold.protocols.limits import Limits, Shape
from pinfold.protocols.problems import Problem
from pinfold.scheduler.shapes import DEFAULT_SHAPES, named, smallest_covering


@pytest.mark.parametrize(
    ("ask", "shape"),
    [
        ({}, "basic"),
        ({"vcpu": 0.0625, "memory_mb": 256, "disk_mb": 2000}, "lite"),
        ({"vcpu": 0.0625, "memory_mb": 256}, "basic"),
        ({"memory_mb": 1025}, "standard-1"),
        ({"vcpu": 0.51}, "standard-2"),
        ({"disk_mb": 12001}, "standard-3"),
        ({"vcpu": 4, "memory_mb": 12288, "disk_mb": 20000}, "standard-4"),
    ],
)
def test_the_smallest_shape_that_covers_all_three_is_chosen(ask, shape):
    assert smallest_covering(DEFAULT_SHAPES[::-1], Limits(**ask)).name == shape


def test_an_ask_that_nothing_covers_is_refused_with_the_choices():
    with pytest.raises(Problem, match=r"no shape covers .* 2000 MB of memory.*small \(") as refusal:
        smallest_covering([Shape("small", 1, 1024, 4000)], Limits(memory_mb=2000))
    assert (refusal.value.status, refusal.value.code) == (422, "no_covering_shape")


def test_standard_is_an_alias_unless_the_operator_defines_it():
    own = Shape("standard", 1, 1, 1)
    assert named(DEFAULT_SHAPES, "standard").name == "standard-1"
    assert named([*DEFAULT_SHAPES, own], "standard") is own


def test_an_unknown_shape_is_refused_with_the_choices():
    with pytest.raises(Problem, match=r"no shape 'huge'.*lite"):
        named(DEFAULT_SHAPES, "huge")
