"""Where the time of one call went, thunk by thunk."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from insitu.cpu.backend import CpuCommandBuffer
from insitu.cpu.timing import Timings
from insitu.hlo import Instruction, Kind, kind_of
from insitu.hlo.shape import Array
from insitu.runtime.thunks import RegionThunk, Thunk

TABLE_ROWS = 30
NAMED_OPCODES = 4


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


def profile_of(commands: CpuCommandBuffer) -> Profile:
    """Of the calls that a timed program has had since the last profile was taken."""
    found = (x for x in commands.image.externals if isinstance(x, Timings))
    timings = next(found, Timings())
    totals = dict(zip(timings.thunks, timings.totals.tolist(), strict=True))
    steps = []
    for thunk, (calls, nanoseconds) in totals.items():
        own = nanoseconds - sum(totals[inner][1] for inner in thunk.inner() if inner in totals)
        steps.append(Step(*_describe(thunk), calls, own / 1e9))
    profile = Profile(steps, timings.events.copy())
    timings.words[:] = 0
    return profile


def _describe(thunk: Thunk) -> tuple[str, str | None]:
    """Its kind, result and commonest operations, and the line that most of them came from."""
    kind = type(thunk).__name__.removesuffix("Thunk").lower()
    inst = getattr(thunk, "instruction", None)
    if inst and thunk.sequences:
        return kind, inst.source
    top = thunk.instructions if isinstance(thunk, RegionThunk) else [inst] if inst else []
    work = [each for each in _with_bodies(top) if kind_of(each) is not Kind.STRUCTURE]
    names = Counter(x.attrs.get("custom_call_target", x.opcode) for x in work)
    names.pop("fusion", None)
    summary = ", ".join(name for name, _ in names.most_common(NAMED_OPCODES))
    loops = [each for each in work if each.opcode == "loop"]
    sources = Counter(each.source for each in loops[:1] or work if each.source)
    head = f"{kind} {inst.shape}" if inst else kind + " with a loop" * bool(loops)
    source = max(sources, key=sources.__getitem__, default=None)
    return f"{head}: {summary}" if summary else head, source


def _with_bodies(instructions: list[Instruction]) -> list[Instruction]:
    found = list(instructions)
    for inst in found:
        if kind_of(inst) is Kind.CONTROL:
            found += [inner for callee in inst.called for inner in callee.instructions]
    return found
