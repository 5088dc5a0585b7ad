import pytest

from pinfold.protocols.limits import CommandLimits, Limits, Shape
from pinfold.protocols.problems import Problem
from pinfold.scheduler.shapes import DEFAULT_SHAPES, for_command, named, smallest_covering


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


def test_an_exact_size_is_the_ask_with_the_processes_of_the_shape_that_covers_it():
    shapes = [Shape("large", 4, 4096, 4000, pids=900), Shape("small", 1, 1024, 4000, pids=50)]
    ask = CommandLimits(vcpu=1, memory_mb=256, disk_mb=10, exact=True)
    assert for_command(shapes, ask) == Shape("exact", 1, 256, 10, pids=50)
    assert for_command(shapes, ask.model_copy(update={"exact": False})).name == "small"


@pytest.mark.parametrize(
    ("ask", "field"),
    [
        ({"vcpu": 0.009}, "limits.vcpu"),
        ({"memory_mb": 7}, "limits.memory_mb"),
        ({"memory_mb": 2049}, "limits"),
        ({"vcpu": 2, "memory_mb": 2048}, "limits"),
    ],
)
def test_an_exact_size_is_neither_below_the_smallest_sandbox_nor_above_every_shape(ask, field):
    shapes = [Shape("wide", 2, 1024, 4000), Shape("deep", 1, 2048, 4000)]
    with pytest.raises(Problem) as refusal:
        for_command(shapes, CommandLimits(**ask, exact=True))
    assert [error.field for error in refusal.value.errors] == [field]
