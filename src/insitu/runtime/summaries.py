"""What a thunk does and where it came from, for people to read."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from insitu.hlo import Instruction, Kind, kind_of
from insitu.runtime.thunks import RegionThunk, Thunk

NAMED_OPCODES = 4


@dataclass(eq=False)
class Named(Thunk):
    """A step of a back end's own, which may do the work of several thunks, or part of one's."""

    name: str
    source: str | None = field(default=None, kw_only=True)


def commonest(sources: Iterable[str | None]) -> str | None:
    counts = Counter(filter(None, sources))
    return max(counts, key=counts.__getitem__, default=None)


def summarise(thunk: Thunk) -> tuple[str, str | None]:
    """Its kind, result and commonest operations, and the line that most of them came from."""
    if isinstance(thunk, Named):
        return thunk.name, thunk.source
    kind = type(thunk).__name__.removesuffix("Thunk").lower()
    inst = getattr(thunk, "instruction", None)
    if inst and thunk.sequences:
        return kind, inst.source
    work = work_of(thunk)
    names = Counter(x.attrs.get("custom_call_target", x.opcode) for x in work)
    names.pop("fusion", None)
    summary = ", ".join(name for name, _ in names.most_common(NAMED_OPCODES))
    loops = [each for each in work if each.opcode == "loop"]
    head = f"{kind} {inst.shape}" if inst else kind + " with a loop" * bool(loops)
    source = commonest(each.source for each in loops[:1] or work)
    return f"{head}: {summary}" if summary else head, source


def work_of(thunk: Thunk) -> list[Instruction]:
    """Its own instructions, and those that they run."""
    own = None if thunk.sequences else getattr(thunk, "instruction", None)
    found = [*thunk.instructions] if isinstance(thunk, RegionThunk) else [own] if own else []
    for inst in found:
        if kind_of(inst) is Kind.CONTROL:
            found += [inner for callee in inst.called for inner in callee.instructions]
    return [inst for inst in found if kind_of(inst) is not Kind.STRUCTURE]
