"""A report as one HTML page. It has no scripts, and names enter it only as text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from importlib import resources
from xml.etree.ElementTree import Element, tostring

from insitu.hlo.frames import shortened
from insitu.report.drawings import arena_drawing, graph_drawing, node
from insitu.report.facts import Copy, Finding, Layout, Step


def document(title: str, sections: Iterable[Element]) -> str:
    head = node(
        "head",
        node("meta", charset="utf-8"),
        node("meta", name="viewport", content="width=device-width, initial-scale=1"),
        node("title", f"{title} - insitu"),
        node("style", resources.files(__package__).joinpath("page.css").read_text("utf-8")),
    )
    page = node("html", head, node("body", *sections), lang="en")
    return "<!doctype html>\n" + tostring(page, "unicode", method="html") + "\n"


def section(
    number: int, title: str, summary: str, findings: Sequence[Finding], layout: Layout
) -> Element:
    copies = [_card(finding) for finding in findings if isinstance(finding, Copy)]
    passes = [_card(finding) for finding in findings if not isinstance(finding, Copy)]
    arena = f"{layout.arena_bytes:,} bytes. Point at a block for its shape, line and size."
    graph = "An arrow means that a thunk must wait. Thunks side by side are independent."
    return node(
        "section",
        node("h1", title),
        node("p", summary, class_="summary"),
        node("h2", "Copies"),
        *(copies or [node("p", "No array is copied.")]),
        *([node("h2", "Other work on whole arrays"), *passes] if passes else []),
        node("h2", "Arena"),
        node("p", arena if layout.blocks else "The program needs none."),
        *([arena_drawing(layout)] if layout.blocks else []),
        node("h2", "Thunks"),
        node("p", graph),
        *_graphs(layout.steps, "Entry", f"program{number}"),
    )


def _card(finding: Finding) -> Element:
    rows = [
        node(
            "li",
            node("span", line.event, class_="event"),
            node("span", shortened(line.place, line.library), class_="place"),
            *([node("pre", line.code)] if line.code else []),
        )
        for line in finding.lines
    ]
    return node(
        "article",
        node("h3", finding.headline),
        node("p", f"Why: {finding.reason}."),
        node("ol", *rows),
        node("p", f"To avoid it: {finding.advice}."),
        class_="hot" if finding.in_loop else "cold",
    )


def _graphs(steps: list[Step], title: str, anchor: str) -> Iterator[Element]:
    """The graph of a sequence, then those of the sequences inside it."""
    yield node("h3", title, id=anchor)
    yield node("div", graph_drawing(steps, anchor) if steps else "Nothing runs.", class_="scroll")
    for n, step in enumerate(steps):
        for m, (name, body) in enumerate(step.bodies.items()):
            yield from _graphs(body, f"{title} / {step.kind} {n} / {name}", f"{anchor}-{n}-{m}")
