"""What a compiled program copies and why, and how it uses its scratch memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from insitu.errors import Error
from insitu.report import page
from insitu.report.copies import find_copies, settled_bytes
from insitu.report.facts import Argument, Block, Copy, Finding, Layout, Work, counted
from insitu.report.layout import layout_of
from insitu.report.work import find_whole_array_work
from insitu.runtime.program import Program

NOTABLE_BYTES, LISTED_BLOCKS = 1024**2, 5


@dataclass(frozen=True)
class Report:
    """Plain data, with no reference to the program, so that a cache can store it."""

    copies: list[Copy]  # those in loops first, then the largest
    temp_bytes: int
    whole_array_work: list[Work]
    settled_bytes: int  # of results that rotation may leave in another buffer
    layout: Layout = field(repr=False)

    @property
    def summary(self) -> str:
        copies = counted(len(self.copies), "copy", "copies")
        in_loops = counted(sum(copy.in_loop for copy in self.copies), "in a loop", "in loops")
        text = f"{copies} ({in_loops})" if self.copies else "No copies"
        text += f", {self.temp_bytes:,} bytes of scratch memory."
        if self.settled_bytes:
            text += (
                f" Buffers trade places, so up to {self.settled_bytes:,} bytes of results"
                " may be moved once, at the end."
            )
        return text

    def __str__(self) -> str:
        parts = [self.summary, *_grouped([*self.copies, *self.whole_array_work])]
        if self.layout.arena_bytes >= NOTABLE_BYTES:
            parts.append(_account_of(self.layout.peak))
        return "\n\n".join(parts)

    def html(self, title: str | None = None) -> str:
        """One self-contained page with the copies, the arena and the thunk graph."""
        return html_page({title or self.layout.name: self})


def _account_of(peak: list[Block]) -> str:
    rows = [(block.size, str(block)) for block in peak[:LISTED_BLOCKS]]
    if rest := peak[LISTED_BLOCKS:]:
        rows.append((sum(block.size for block in rest), counted(len(rest), "other", "others")))
    lines = (f"{size:15,} bytes  {text}" for size, text in rows)
    return "\n".join(["The scratch memory, when it is fullest:", *lines])


def html_page(reports: Mapping[str, Report]) -> str:
    """One page for several programs, each under its title."""
    sections = [
        page.section(n, title, r.summary, [*r.copies, *r.whole_array_work], r.layout)
        for n, (title, r) in enumerate(reports.items())
    ]
    return page.document(", ".join(reports), sections)


def report_on(program: Program, stack_bytes: int, arguments: Sequence[Argument] = ()) -> Report:
    return Report(
        find_copies(program, arguments),
        program.arena.size + stack_bytes,
        find_whole_array_work(program),
        settled_bytes(program),
        layout_of(program),
    )


def refuse(report: Report, copies: str) -> None:
    """What `copies="error"` and `copies="strict"` do."""
    if in_loops := [x for x in report.copies if x.in_loop and not x.frequency.in_fallback]:
        raise Error("\n\n".join(["a loop has to copy an array", *_grouped(in_loops)]))
    if copies == "strict" and (work := report.whole_array_work):
        message = "a loop's step does work the size of an array that it carries"
        raise Error("\n\n".join([message, *_grouped(work)]))


def _grouped(findings: Sequence[Finding]) -> list[str]:
    """Those that read the same are told once."""
    counts = Counter(map(str, findings))
    return [text + f"\n  There are {n} like this." * (n > 1) for text, n in counts.items()]
