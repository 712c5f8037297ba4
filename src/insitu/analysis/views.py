"""An array as strides into another that exists, found by composing the index rules between them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from insitu.analysis.loops import integer_value
from insitu.analysis.reads import as_slice, clamp_in
from insitu.hlo import OPS, Instruction
from insitu.hlo.algebra import Expr, Index, any_index, flattened, number, quotient, variable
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

    def merged_stride(self, which: Iterable[int]) -> int | None:
        """Of some axes taken as one, the first slowest, if they can be."""
        runs = joined(run for axis in which for run in self.axes[axis])
        return stride_of(runs) if len(runs) < 2 else None

    @property
    def is_contiguous(self) -> bool:
        return joined(run for axis in self.axes for run in axis)[:1] == joined([Run(self.size, 1)])

    @property
    def size(self) -> int:
        return math.prod(map(size_of, self.axes))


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


def is_strided(inst: Instruction) -> bool:
    """Whether each element is its first operand's, from a place that is linear in its index."""
    return OPS[inst.opcode].is_strided


def view_of(inst: Instruction, sees_through: Callable[[Instruction], bool] = is_strided) -> View:
    """Looks through as many instructions as strides can express."""
    view, index = whole(inst), any_index(inst.shape.dims)
    at = index
    while sees_through(step := view.base) and (rule := OPS[step.opcode].reads):
        base, at = step.operands[0], rule(step, at, _start)[0].at
        if not (deeper := _with_strides(base, flattened(at, base.shape.dims), index)):
            break
        view = deeper
    return view


def written_view(update: Instruction) -> View:
    """What a `dynamic-update-slice` replaces."""
    return view_of(as_slice(update))


def _start(x: Instruction, _: Index) -> Expr:
    value = integer_value(x)
    return variable(x, *x.shape.dtype.limits) if value is None else number(value)


def _with_strides(base: Instruction, place: Expr, index: Index) -> View | None:
    steps: dict[Expr, dict[int, int]] = {x: {1: 0} for x in index}  # by the divisor of each axis
    starts = []
    for atom, k in place.terms.items():
        x, divisor = atom.args if atom.build is quotient else (atom, 1)
        if x in steps:
            steps[x][divisor] = k
        elif len(atom.variables) > 1 or not atom.variables.isdisjoint(index) or divisor > 1:
            return None
        else:
            start, greatest, sign = clamp_in(atom)
            starts.append(Start(start, greatest, k * sign))
    axes = []
    for x in index:
        runs, stride, units = list[Run](), 0, sorted(steps[x])
        for unit, following in zip(units, [*units[1:], x.count], strict=True):
            if following % unit:
                return None
            stride += steps[x][unit]
            runs.append(Run(following // unit, stride))
            stride *= following // unit
        axes.append(joined(reversed(runs)))
    return View(base, tuple(axes), place.offset, tuple(starts))
