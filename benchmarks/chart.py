"""Draws speeds as bars on a logarithmic axis."""

import math
from html import escape

ROW, LABELS, DECADE, TOP = 18, 230, 210, 34
TICKS = (0.5, 1, 2, 5, 10, 20, 50, 100)
COLOURS = {"loops": "#3b6fb6", "inplace": "#2f8f6b", "libraries": "#8a5cb8", "dense": "#c7791f"}
COLOURS |= {"applications": "#3b6fb6", "models": "#c7791f"}


def speed_chart(rows):
    """`rows` holds a group, a name and a speed for each program."""

    def x_of(speed):
        return LABELS + DECADE * math.log10(speed / TICKS[0])

    width = x_of(max(TICKS[-1], *(speed for _, _, speed in rows))) + 50
    bottom = TOP + ROW * len(rows)
    parts = [f'<rect width="{width:.0f}" height="{bottom + 8}" fill="white"/>']
    parts.append(f'<text x="{LABELS}" y="12">XLA\'s time over insitu\'s</text>')
    for tick in TICKS:
        x, stroke = x_of(tick), "#333" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{x:.0f} {TOP}V{bottom}" stroke="{stroke}"/>')
        parts.append(f'<text x="{x:.0f}" y="{TOP - 5}" text-anchor="middle">{tick}</text>')
    for n, (group, name, speed) in enumerate(rows):
        y, (left, right), colour = TOP + ROW * n, sorted([x_of(1), x_of(speed)]), COLOURS[group]
        if n == 0 or rows[n - 1][0] != group:
            parts.append(f'<text x="4" y="{y + 13}" fill="{colour}">{group}</text>')
        parts.append(f'<text x="{LABELS - 8}" y="{y + 13}" text-anchor="end">{escape(name)}</text>')
        parts.append(
            f'<path d="M{left:.0f} {y + 9}H{right:.0f}" stroke="{colour}" stroke-width="12"/>'
        )
        parts.append(f'<text x="{right + 4:.0f}" y="{y + 13}">{speed:.1f}</text>')
    head = f'viewBox="0 0 {width:.0f} {bottom + 8}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {head}>', *parts, "</svg>\n"])
