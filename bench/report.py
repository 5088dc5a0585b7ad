"""What a benchmark reports."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Row:
    measure: str
    value: float
    #: `x` for a ratio to a peer in the same run.
    unit: str = "x"
    at_most: float | None = None
    at_least: float | None = None
    #: The raw figures behind the value.
    detail: str = ""

    @property
    def target(self) -> str:
        if self.at_most is not None:
            return f"at most {self.at_most:.6g}"
        return "" if self.at_least is None else f"at least {round(self.at_least, 2):g}"

    @property
    def met(self) -> bool:
        return (self.at_most is None or self.value <= self.at_most) and (
            self.at_least is None or self.value >= self.at_least
        )

    def markdown(self) -> str:
        target = self.target + ("" if self.met else " (**missed**)")
        value = f"{self.value:,.0f}" if abs(self.value) >= 100 else f"{self.value:.3g}"
        return f"| {self.measure} | {value} {self.unit} | {target} | {self.detail} |"


def p50(samples: Sequence[float]) -> float:
    return statistics.median(samples)


def p99(samples: Sequence[float]) -> float:
    return sorted(samples)[min(len(samples) - 1, int(len(samples) * 0.99))]


def spread(seconds: Sequence[float]) -> str:
    return f"p50 {p50(seconds) * 1000:.1f} ms, p99 {p99(seconds) * 1000:.1f} ms"
