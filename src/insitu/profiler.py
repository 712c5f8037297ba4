"""Where the time of one call went, thunk by thunk."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from insitu.codegen.timings import Timings
from insitu.hlo.shape import Array
from insitu.runtime.summaries import summarise

TABLE_ROWS = 30


@dataclass(frozen=True)
class Step:
    name: str
    source: str | None
    calls: int
    seconds: float  # not counting the steps inside it


@dataclass(frozen=True)
class Profile:
    steps: list[Step]
    _events: Array = field(repr=False)

    def __str__(self) -> str:
        total = sum(step.seconds for step in self.steps)
        ranked = sorted((step for step in self.steps if step.calls), key=lambda s: -s.seconds)
        lines = [f"{'ms':>10} {'share':>6} {'calls':>10}  step"]
        for step in ranked[:TABLE_ROWS]:
            figures = f"{step.seconds * 1e3:10.3f} {step.seconds / (total or 1):6.1%}"
            where = f"  at {step.source}" if step.source else ""
            lines.append(f"{figures} {step.calls:10,}  {step.name}{where}")
        return "\n".join([*lines, f"{total * 1e3:10.3f} in all {len(ranked)} steps"])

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
        steps.append(Step(*summarise(thunk), calls, own / 1e9))
    return Profile(steps, timings.events)
