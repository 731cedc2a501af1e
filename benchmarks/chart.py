"""Draws step times and losses as SVG charts."""

import statistics
from html import escape

from findings import Findings, number

WIDTH, LABELS, LONGEST_BAR, ROW = 720, 220, 430, 20
COLOURS = {"Lockstep": "#1f6feb", "The floor": "#b6d4fe"}
OTHER_COLOUR = "#9aa4af"


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(words)}</text>'


def document(height: int, shapes: list[str]) -> str:
    size = f'width="{WIDTH}" height="{height}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>", ""])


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
    return document(top + 10, shapes)


def draw_curves(panels: dict[str, dict[str, dict[int, float]]]) -> str:
    """Side by side, on the same axes. Each curve is thinner than the one before, so that equal ones all show."""
    styles = [("#b6d4fe", 8), ("#1f6feb", 4), ("#d1242f", 1.3)]
    points = [point for curves in panels.values() for curve in curves.values() for point in curve.items()]
    last, low, high = max(points)[0], min(y for _, y in points), max(y for _, y in points)
    span, top, bottom = WIDTH // len(panels), 30, 230
    shapes = []
    for place, (title, curves) in enumerate(panels.items()):
        left, right = place * span + 45, (place + 1) * span - 15
        shapes += [
            text(left, top - 12, title, 'font-weight="bold"'),
            f'<path d="M{left} {top}V{bottom}H{right}" fill="none" stroke="{OTHER_COLOUR}"/>',
            text(left - 6, top + 4, f"{high:.2f}", 'text-anchor="end"'),
            text(left - 6, bottom, f"{low:.2f}", 'text-anchor="end"'),
            text(left, bottom + 16, "0"),
            text(right, bottom + 16, f"iteration {last}", 'text-anchor="end"'),
        ]
        for row, ((name, curve), (colour, width)) in enumerate(zip(curves.items(), styles, strict=True)):
            pen = f'fill="none" stroke="{colour}" stroke-width="{width}" stroke-linejoin="round"'
            line = " ".join(
                f"{left + (right - left) * x / last:.1f},{bottom - (bottom - top) * (y - low) / (high - low):.1f}"
                for x, y in curve.items()
            )
            shapes += [
                f'<polyline points="{line}" {pen}/>',
                f'<path d="M{right - 80} {top + 16 * row + 6}h24" {pen}/>',
                text(right - 50, top + 16 * row + 10, name),
            ]
    return document(bottom + 26, shapes)
