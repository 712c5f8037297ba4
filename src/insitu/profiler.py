"""Where the time of one call went, thunk by thunk."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from insitu.analysis.cost import terms_of
from insitu.analysis.registers import written_parts
from insitu.codegen.timings import MAX_EVENTS, Timings
from insitu.hlo import Instruction, Kind, kind_of
from insitu.hlo.frames import shortened
from insitu.hlo.ops import READS
from insitu.hlo.shape import Array
from insitu.runtime import thunks as t
from insitu.runtime.summaries import commonest, summarise, work_of

TABLE_ROWS = 30


@dataclass(frozen=True)
class Step:
    name: str
    source: str | None
    calls: int
    seconds: float  # not counting the steps inside it
    kind: str
    flops: int  # of a product, in all its calls
    bytes: int  # that a step on whole arrays reads and writes, in all its calls
    library: str | None = None  # file:line in the package that the user's line calls

    @property
    def place(self) -> str:
        return f"  at {shortened(self.source, self.library)}" if self.source else ""

    @property
    def rate(self) -> str:
        amount, unit = (self.flops, "GFLOP/s") if self.flops else (self.bytes, "GB/s")
        return f"{amount / self.seconds / 1e9:.1f} {unit}" if amount and self.seconds > 0 else ""


@dataclass(frozen=True)
class Profile:
    steps: list[Step]
    _events: Array = field(repr=False)
    calls: int = 1  # of the program

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    @property
    def kinds(self) -> list[Step]:
        """A total for each kind of step, the slowest first."""
        totals = []
        for kind in dict.fromkeys(step.kind for step in self.steps if step.calls):
            own = [(x.calls, x.seconds, x.flops, x.bytes) for x in self.steps if x.kind == kind]
            calls, seconds, flops, moved = map(sum, zip(*own, strict=True))
            totals.append(Step(kind, None, calls, seconds, kind, flops, moved))
        return sorted(totals, key=lambda total: -total.seconds)

    def __str__(self) -> str:
        total = self.seconds

        def table(title: str, rows: list[Step]) -> list[str]:
            return [f"{'ms':>10} {'share':>6} {'calls':>10} {'rate':>14}  {title}"] + [
                f"{x.seconds * 1e3:10.3f} {x.seconds / (total or 1):6.1%} {x.calls:10,}"
                f" {x.rate:>14}  {x.name}{x.place}"
                for x in rows
            ]

        ranked = sorted((step for step in self.steps if step.calls), key=lambda s: -s.seconds)
        ending = f"{total * 1e3:10.3f} in all {len(ranked)} steps"
        return "\n".join(
            [*table("step", ranked[:TABLE_ROWS]), "", *table("kind", self.kinds), ending]
        )

    def write_trace(self, path: str | Path) -> None:
        """In Chrome's trace format, which Perfetto opens."""
        origin = min(self._events[:, 1].tolist(), default=0)
        events = [
            {
                "name": self.steps[number].name,
                "args": {"source": self.steps[number].source},
                "ph": "X",  # a whole span, in microseconds
                "ts": (start - origin) / 1e3,
                "dur": duration / 1e3,
                "pid": 1,
                "tid": 1,
            }
            for number, start, duration in self._events.tolist()
        ]
        Path(path).write_text(json.dumps({"traceEvents": events}))


def profile_of(commands: Any) -> Profile:
    """Of the calls that a timed command buffer has had since the last profile was taken."""
    timings: Timings = commands.take_timings()
    totals = dict(zip(timings.thunks, timings.totals.tolist(), strict=True))
    steps = []
    for thunk, (calls, nanoseconds) in totals.items():
        own = nanoseconds - sum(totals[inner][1] for inner in thunk.inner() if inner in totals)
        name, source = summarise(thunk)
        kind, work = re.split("[ :]", name)[0], work_of(thunk)
        flops = (
            sum(2 * x.shape.size * terms_of(x) for x in work)
            if isinstance(thunk, t.DotThunk)
            else 0
        )
        library = commonest(x.origin.lines.library for x in work if x.origin and x.source == source)
        moved = calls * _bytes(thunk, work)
        steps.append(Step(name, source, calls, own / 1e9, kind, calls * flops, moved, library))
    return Profile(steps, timings.events, steps[-1].calls if steps else 0)


def joined(profiles: Sequence[Profile]) -> Profile:
    steps, events = list[Step](), [np.zeros((0, 3), np.int64)]
    for profile in profiles:
        events.append(profile._events + np.array([len(steps), 0, 0]))
        steps += profile.steps
    every = np.concatenate(events)
    return Profile(steps, every[np.argsort(every[:, 1])[:MAX_EVENTS]])


def _bytes(thunk: t.Thunk, work: list[Instruction]) -> int:
    """A kernel moves only the parts that it slices or updates."""
    if isinstance(thunk, t.CopyThunk | t.FillThunk):
        return thunk.target.size * (2 if isinstance(thunk, t.CopyThunk) else 1)
    if not isinstance(thunk, t.OperationThunk):
        return 0
    total = sum(buffer.size for buffer in (*thunk.operands, *thunk.results))
    parts: Counter[Instruction] = Counter()
    for inst in work:
        if kind_of(inst) is Kind.UPDATE:
            parts[inst] = parts[inst.operands[0]] = written_parts(inst)[-1].shape.bytes
        elif inst.opcode in READS and inst.operands[0].opcode == "parameter":
            parts[inst.operands[0]] += inst.shape.bytes
    return max(total - sum(max(x.shape.bytes - part, 0) for x, part in parts.items()), 0)
