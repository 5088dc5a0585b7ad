"""The sizes that a sandbox comes in, and the choice among them."""

from collections.abc import Sequence

from pinfold.protocols.limits import EXACT, MIN_MEMORY_MB, MIN_VCPU, CommandLimits, Limits, Shape
from pinfold.protocols.problems import invalid

DEFAULT_SHAPES: tuple[Shape, ...] = (
    Shape("lite", vcpu=0.0625, memory_mb=256, disk_mb=2000),
    Shape("basic", vcpu=0.25, memory_mb=1024, disk_mb=4000),
    Shape("standard-1", vcpu=0.5, memory_mb=4096, disk_mb=8000),
    Shape("standard-2", vcpu=1, memory_mb=6144, disk_mb=12000),
    Shape("standard-3", vcpu=2, memory_mb=8192, disk_mb=16000),
    Shape("standard-4", vcpu=4, memory_mb=12288, disk_mb=20000),
)
ALIASES = {"standard": "standard-1"}


def smallest_covering(shapes: Sequence[Shape], limits: Limits) -> Shape:
    """Return the smallest shape that covers the limits. Default limits count too: `lite` lacks the default disk."""
    covering = [
        shape
        for shape in shapes
        if shape.vcpu >= limits.vcpu
        and shape.memory_mb >= limits.memory_mb
        and shape.disk_mb >= limits.disk_mb
    ]
    if not covering:
        raise invalid(
            "limits",
            f"no shape covers {limits.vcpu:g} vCPU, {limits.memory_mb} MB of memory and "
            f"{limits.disk_mb} MB of disk. Ask for no more than one of these: {_table(shapes)}.",
            code="no_covering_shape",
        )
    # Memory first: it is the one resource that is never overcommitted.
    return min(covering, key=lambda shape: (shape.memory_mb, shape.vcpu, shape.disk_mb))


def for_command(shapes: Sequence[Shape], limits: CommandLimits) -> Shape:
    """Choose a command's shape. An exact size must be covered by a shape too, and takes its limit on processes."""
    covering = smallest_covering(shapes, limits)
    if not limits.exact:
        return covering
    for field, least in (("vcpu", MIN_VCPU), ("memory_mb", MIN_MEMORY_MB)):
        if getattr(limits, field) < least:
            raise invalid(f"limits.{field}", f"must be at least {least} with exact; no sandbox is smaller")
    return Shape(EXACT, limits.vcpu, limits.memory_mb, limits.disk_mb, covering.pids)


def named(shapes: Sequence[Shape], name: str) -> Shape:
    by_name = {shape.name: shape for shape in shapes}
    shape = by_name.get(name) or by_name.get(ALIASES.get(name, name))
    if shape is None:
        raise invalid("shape", f"there is no shape {name!r}. Use one of: {_table(shapes)}.", "unknown_shape")
    return shape


def _table(shapes: Sequence[Shape]) -> str:
    return ", ".join(
        f"{shape.name} ({shape.vcpu:g} vCPU, {shape.memory_mb} MB, {shape.disk_mb} MB of disk)"
        for shape in shapes
    )
