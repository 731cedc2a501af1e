"""Draws the step times as an SVG chart."""

import statistics
from html import escape

from findings import Findings, number

WIDTH, LABELS, LONGEST_BAR, ROW = 720, 220, 430, 20
COLOURS = {"Lockstep": "#1f6feb", "The floor": "#b6d4fe"}
OTHER_COLOUR = "#9aa4af"


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def draw(workloads: dict[str, Findings]) -> str:
    shapes = []
    top = 0
    for workload, findings in workloads.items():
        medians = {name: statistics.median(times) for name, times in findings.figures.items()}
        top += ROW + 8
        shapes.append(
            text(LABELS, top - 6, f"{workload}: median ms per step (shorter is faster)", 'font-weight="bold"')
        )
        for name, median in sorted(medians.items(), key=lambda entry: entry[1]):
            length = LONGEST_BAR * median / max(medians.values())
            colour = COLOURS.get(name, OTHER_COLOUR)
            shapes += [
                text(LABELS - 8, top + 13, name, 'text-anchor="end"'),
                f'<rect x="{LABELS}" y="{top + 2}" width="{length:.0f}" height="{ROW - 5}" fill="{colour}"/>',
                text(LABELS + length + 6, top + 13, number(median)),
            ]
            top += ROW
    size = f'width="{WIDTH}" height="{top + 10}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>", ""])
