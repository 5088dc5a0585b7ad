"""Times as an SVG of bars, on a linear scale."""

from collections.abc import Sequence
from html import escape

from bench.report import Row

LABELS, BARS, LINE = 190, 470, 30


def bars(rows: Sequence[Row]) -> str:
    longest, height = max(row.value for row in rows), LINE * (len(rows) + 1) + 16
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 760 {height}" font-family="sans-serif" font-size="14">',
        f'<rect width="760" height="{height}" fill="#fff"/>',
        '<text x="12" y="24" font-weight="bold">Median time from request to result. Shorter is better.</text>',
    ]
    for index, row in enumerate(rows, 1):
        top, width = LINE * index + 10, BARS * row.value / longest
        colour = "#1f6f54" if row.measure.startswith("Pinfold") else "#9aa3ab"
        parts += [
            f'<text x="{LABELS - 10}" y="{top + 15}" text-anchor="end">{escape(row.measure)}</text>',
            f'<rect x="{LABELS}" y="{top}" width="{width:.1f}" height="20" fill="{colour}"/>',
            f'<text x="{LABELS + width + 6:.1f}" y="{top + 15}">{row.value:.1f} {row.unit}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
