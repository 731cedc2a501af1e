"""What a part of the benchmarks has measured, and how that is printed."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def spread(values: Sequence[float]) -> str:
    """The median, and the range."""
    middle = number(statistics.median(values))
    return middle if len(values) == 1 else f"{middle} ({number(min(values))} to {number(max(values))})"


def ratios(numerators: Sequence[float], denominators: Sequence[float]) -> list[float]:
    return [above / below for above, below in zip(numerators, denominators, strict=True)]


def markdown(rows: Sequence[Sequence[str]]) -> str:
    """A table under its first row, padded so that it reads in a terminal too."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


@dataclass
class Target:
    """A ratio for each round, whose median is to be at least or at most a bound."""

    name: str
    rounds: list[float]
    least: float | None = None
    most: float | None = None

    def row(self) -> list[str]:
        median = statistics.median(self.rounds)
        is_met = (self.least is None or median >= self.least) and (self.most is None or median <= self.most)
        bound = f"≥ {self.least:.3g}" if self.least is not None else f"≤ {self.most:.3g}"
        return [self.name, spread(self.rounds), bound, "met" if is_met else "missed"]


@dataclass
class Findings:
    table: list[list[str]]
    targets: list[Target] = field(default_factory=list)

    # Every round's figures, by name.
    figures: dict[str, list[float]] = field(default_factory=dict)

    # The size of the model, where one was trained.
    parameters: float = 0
