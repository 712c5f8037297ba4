"""The stacked outputs of scans: arrays of which a loop writes each row once, and reads none."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from insitu.analysis.loops import progressions, trip_count
from insitu.analysis.registers import is_large
from insitu.hlo import Instruction
from insitu.hlo.ops import writes_slice


@dataclass(frozen=True)
class Output:
    """An element of a loop's state, and the update that writes its rows along an axis."""

    index: int
    update: Instruction
    axis: int
    rises: bool  # The first step writes the first row.


def stacked_outputs(loop: Instruction) -> Iterator[Output]:
    body, condition = loop.attrs["body"], loop.attrs["condition"]
    results = enumerate(body.root.operands)
    updates = {n: x for n, x in results if writes_slice(x) and is_large(x.shape)}
    trips = trip_count(loop) if updates else None
    if not trips:
        return
    users, starts = body.users() | condition.users(), progressions(loop, trips)
    for index, update in updates.items():
        is_private = users[body.parameters[index]] == [update] and users[update] == [body.root]
        dims, sizes = update.shape.dims, update.operands[1].shape.dims
        partial = [axis for axis in range(len(dims)) if sizes[axis] != dims[axis]]
        if not is_private or users[condition.parameters[index]] or len(partial) != 1:
            continue
        size, start = sizes[partial[0]], starts.get(update.operands[2 + partial[0]])
        tilings = (0, size), (size * (trips - 1), -size)
        if start and size * trips == dims[partial[0]] and (start.first, start.step) in tilings:
            yield Output(index, update, partial[0], start.step > 0)
