"""A product's operand as strides into an array that exists, so that it need not be copied."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from insitu.hlo import Instruction
from insitu.hlo.shape import Dims, row_major_strides


class Run(NamedTuple):
    size: int
    stride: int


# An axis is several runs, major first, when a reshape has joined axes that are apart in memory.
Runs = tuple[Run, ...]


class Start(NamedTuple):
    """An offset that is known only at run time: `place`, clamped to `greatest`, times `stride`."""

    place: Instruction
    greatest: int
    stride: int


@dataclass(frozen=True)
class View:
    base: Instruction
    axes: tuple[Runs, ...]
    offset: int = 0
    starts: tuple[Start, ...] = ()

    def reversed(self, which: Iterable[int]) -> View:
        axes, offset = list(self.axes), self.offset
        for axis in which:
            offset += sum((run.size - 1) * run.stride for run in axes[axis])
            axes[axis] = tuple(Run(run.size, -run.stride) for run in axes[axis])
        return replace(self, axes=tuple(axes), offset=offset)


def whole(inst: Instruction) -> View:
    dims = inst.shape.dims
    return View(inst, tuple(joined([run]) for run in map(Run, dims, row_major_strides(dims))))


def joined(runs: Iterable[Run]) -> Runs:
    """The same elements in as few runs as possible."""
    result: list[Run] = []
    for run in runs:
        if result and result[-1].stride == run.size * run.stride:
            result[-1] = Run(result[-1].size * run.size, run.stride)
        elif run.size > 1:
            result.append(run)
    return tuple(result)


def split(runs: Iterable[Run], dims: Dims) -> tuple[Runs, ...] | None:
    """The same elements as axes of these sizes, if strides can say that."""
    rest, axes = list(joined(runs)), []
    for size in reversed(dims):
        axis: list[Run] = []
        while size > 1:
            run = rest.pop()
            taken = min(size, run.size)
            if size % taken or run.size % taken:
                return None
            axis.insert(0, Run(taken, run.stride))
            rest += joined([Run(run.size // taken, run.stride * taken)])
            size //= taken
        axes.append(tuple(axis))
    return tuple(reversed(axes))


def stride_of(axis: Runs) -> int:
    """Of an axis that has at most one run."""
    return axis[0].stride if axis else 0


def size_of(runs: Iterable[Run]) -> int:
    return math.prod(run.size for run in runs)


def view_of(inst: Instruction) -> View:
    """Looks through as many instructions as strides can express."""
    chain = [inst]
    while chain[-1].opcode in _RULES:
        chain.append(chain[-1].operands[0])
    view = whole(chain.pop())
    for step in reversed(chain):
        view = _RULES[step.opcode](step, view) or whole(step)
    return view


def _reshape(inst: Instruction, view: View) -> View | None:
    axes = split((run for axis in view.axes for run in axis), inst.shape.dims)
    return None if axes is None else replace(view, axes=axes)


def _transpose(inst: Instruction, view: View) -> View:
    return replace(view, axes=tuple(view.axes[axis] for axis in inst.attrs["dimensions"]))


def _broadcast(inst: Instruction, view: View) -> View:
    given = dict(zip(inst.attrs["dimensions"], view.axes, strict=True))
    axes = (given.get(axis) or joined([Run(n, 0)]) for axis, n in enumerate(inst.shape.dims))
    return replace(view, axes=tuple(axes))


def _narrowed(view: View, dims: Dims, steps: Sequence[int]) -> tuple[Runs, ...] | None:
    axes = []
    for axis, size, step in zip(view.axes, dims, steps, strict=True):
        if size != size_of(axis):
            if len(axis) > 1:
                return None
            axis = joined([Run(size, stride_of(axis) * step)])
        axes.append(axis)
    return tuple(axes)


def _slice(inst: Instruction, view: View) -> View | None:
    ranges = inst.attrs["slice"]
    axes = _narrowed(view, inst.shape.dims, [r.stride for r in ranges])
    skipped = sum(r.start * stride_of(axis) for r, axis in zip(ranges, view.axes, strict=True))
    return None if axes is None else replace(view, axes=axes, offset=view.offset + skipped)


def _dynamic_slice(inst: Instruction, view: View) -> View | None:
    dims = inst.shape.dims
    axes = _narrowed(view, dims, [1] * len(dims))
    starts = (
        Start(index, size_of(axis) - size, stride_of(axis))
        for index, axis, size in zip(inst.operands[1:], view.axes, dims, strict=True)
        if size < size_of(axis)
    )
    return None if axes is None else replace(view, axes=axes, starts=(*view.starts, *starts))


_RULES: dict[str, Callable[[Instruction, View], View | None]] = {
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast": _broadcast,
    "reverse": lambda inst, view: view.reversed(inst.attrs["dimensions"]),
    "slice": _slice,
    "dynamic-slice": _dynamic_slice,
}
STRIDED = _RULES.keys()
