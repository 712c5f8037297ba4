"""The arena and the execution graph as SVG."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath
from xml.etree.ElementTree import Element

from insitu.report.facts import Layout, Step

PLOT_WIDTH, PLOT_HEIGHT, LEFT, TOP, BOTTOM = 860, 320, 90, 24, 40
BOX_WIDTH, BOX_HEIGHT, GAP_X, GAP_Y = 222, 40, 24, 24
LETTER_WIDTH, LINE_HEIGHT = 7, 15
TICKS, SHADES, COLUMNS = 4, 6, 4


def node(tag: str, *content: Element | str, **attributes: object) -> Element:
    """An element with text or children. The serialiser escapes both text and attributes."""
    names = {name: name.strip("_").replace("_", "-") for name in attributes}
    element = Element(tag, {names[name]: _number(value) for name, value in attributes.items()})
    element.text = "".join(part for part in content if isinstance(part, str))
    element.extend(part for part in content if isinstance(part, Element))
    return element


def _number(value: object) -> str:
    return f"{value:.1f}" if isinstance(value, float) else str(value)


def _fitted(text: str, width: float) -> str:
    room = int(width // LETTER_WIDTH) - 1
    return text if len(text) <= room else text[: room - 1] + "\N{HORIZONTAL ELLIPSIS}"


def arena_drawing(layout: Layout) -> Element:
    """Time runs to the right, and addresses upwards."""
    duration = max(block.alive.stop for block in layout.blocks)
    across, up = PLOT_WIDTH / duration, PLOT_HEIGHT / layout.arena_bytes
    parts = list(_axes(duration, layout.arena_bytes))
    for n, block in enumerate(layout.blocks):
        width, height = len(block.alive) * across, max(block.size * up, 1.5)
        x, y = LEFT + block.alive.start * across, TOP + PLOT_HEIGHT - block.offset * up - height
        about = node(
            "title",
            f"{block}: {block.size:,} bytes at {block.offset:,},"
            f" thunks {block.alive.start} to {block.alive[-1]}",
        )
        box = {"x": x, "y": y, "width": width, "height": height}
        parts.append(node("rect", about, class_=f"block shade{n % SHADES}", **box))
        if height >= LINE_HEIGHT and width >= 5 * LETTER_WIDTH:
            label = f"{block.contents} {PurePath(block.place).name}"
            parts.append(node("text", _fitted(label, width), x=x + 4, y=y + height / 2 + 4))
    size = f"0 0 {LEFT + PLOT_WIDTH + 20} {TOP + PLOT_HEIGHT + BOTTOM}"
    return node("svg", *parts, viewBox=size, role="img", aria_label="Address against time")


def _axes(duration: int, size: int) -> Iterator[Element]:
    floor = TOP + PLOT_HEIGHT
    yield node("rect", x=LEFT, y=TOP, width=PLOT_WIDTH, height=PLOT_HEIGHT, class_="plot")
    yield node("text", "address", x=LEFT - 6, y=TOP - 12, text_anchor="end")
    yield node(
        "text", "time, in thunks", x=LEFT + PLOT_WIDTH / 2, y=floor + 34, text_anchor="middle"
    )
    for tick in range(TICKS + 1):
        y = floor - PLOT_HEIGHT * tick / TICKS + 4
        yield node("text", f"{size * tick // TICKS:,}", x=LEFT - 6, y=y, text_anchor="end")
    for time in range(0, duration + 1, -(-duration // (2 * TICKS))):
        x = LEFT + PLOT_WIDTH * time / duration
        yield node("text", str(time), x=x, y=floor + 16, text_anchor="middle")


def graph_drawing(steps: list[Step], anchor: str) -> Element:
    """Each thunk lies in the first row that has room, below those that it waits for."""
    rows: list[int] = []
    corners: list[tuple[int, int]] = []
    filled: Counter[int] = Counter()
    for step in steps:
        row = max((rows[n] + 1 for n in step.after), default=0)
        while filled[row] == COLUMNS:
            row += 1
        rows.append(row)
        corners.append((filled[row] * (BOX_WIDTH + GAP_X) + 1, row * (BOX_HEIGHT + GAP_Y) + 1))
        filled[row] += 1
    edges = [
        _arrow(corners[earlier], corners[n], rows[n] - rows[earlier])
        for n, step in enumerate(steps)
        for earlier in step.after
    ]
    boxes = [_box(step, n, *corners[n], anchor) for n, step in enumerate(steps)]
    width, height = (max(each) for each in zip(*corners, strict=True))
    return node(
        "svg", *edges, *boxes, width=width + BOX_WIDTH + GAP_X, height=height + BOX_HEIGHT + 2
    )


def _arrow(start: tuple[int, int], end: tuple[int, int], rows: int) -> Element:
    """One that skips rows runs down the gap beside its source, so that no box hides it."""
    x0 = start[0] + BOX_WIDTH // 2
    y0 = start[1] + BOX_HEIGHT
    x1 = end[0] + BOX_WIDTH // 2
    y1 = end[1]
    gap = start[0] + BOX_WIDTH + GAP_X // 2
    detour = f"L{gap} {y0 + GAP_Y // 2} V{y1 - GAP_Y * 3 // 4}" if rows > 1 else ""
    path = f"M{x0} {y0} v3 {detour} L{x1} {y1 - 7} v6 m-4 -5 l4 5 l4 -5"
    return node("path", d=path, class_="edge")


def _box(step: Step, number: int, x: int, y: int, anchor: str) -> Element:
    head, (file, colon, line) = f"{number} {step.kind} ", (step.source or "").rpartition(":")
    room = BOX_WIDTH - 6 - LETTER_WIDTH * len(head + colon + line)
    lines = [head + _fitted(PurePath(file).name, room) + colon + line, step.label]
    parts = [
        node("title", f"{step.kind}: {step.label}\n{step.source or ''}"),
        node("rect", x=x, y=y, width=BOX_WIDTH, height=BOX_HEIGHT, rx=5, class_=f"box {step.kind}"),
        *(
            node("text", _fitted(line, BOX_WIDTH - 6), x=x + 7, y=y + 2 + LINE_HEIGHT * row)
            for row, line in enumerate(lines, 1)
        ),
    ]
    return node("a", *parts, href=f"#{anchor}-{number}-0") if step.bodies else node("g", *parts)
