"""The attributes of gather, scatter, folds and others, in the form that their users need."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from insitu.hlo.attributes import Attributes
from insitu.hlo.ir import Computation, Instruction
from insitu.hlo.shape import Dims, other_axes


@dataclass(frozen=True)
class Windows:
    """How a gather's result, or a scatter's updates, map to windows of the operand.

    That array is the *windowed* one. Its `window_axes` run within a window; the others, its batch
    axes, choose an index vector, which says where the window starts.
    """

    window_axes: Dims  # of the windowed array
    dropped_axes: Dims  # of the operand: a window has size 1 there, and no axis for it
    start_axes: Dims  # of the operand: where each component of an index vector applies
    operand_batching: Dims  # axes of the operand that run in step with ...
    indices_batching: Dims  # ... these axes of the indices
    vector_axis: int  # of the indices; their rank if each vector is a scalar
    operand_rank: int
    indices_rank: int

    @property
    def spanned_axes(self) -> Dims:
        """The operand's axis for each of `window_axes`."""
        return other_axes(self.operand_rank, self.dropped_axes, self.operand_batching)

    @property
    def indices_axes(self) -> Dims:
        """The indices' axis for each of `batch_axes`."""
        return other_axes(self.indices_rank, [self.vector_axis])

    @property
    def batch_axes(self) -> Dims:
        return other_axes(len(self.window_axes) + len(self.indices_axes), self.window_axes)

    @property
    def stepping_first(self) -> Dims:
        """`indices_axes`, led by those that run in step with the operand, in its order."""
        pairs = sorted(zip(self.operand_batching, self.indices_batching, strict=True))
        return tuple(dict.fromkeys([*(axis for _, axis in pairs), *self.indices_axes]))

    @property
    def batch_first(self) -> Dims:
        """The windowed array's axes for `stepping_first`, and then its `window_axes`."""
        batch = (self.batch_axes[self.indices_axes.index(axis)] for axis in self.stepping_first)
        return *batch, *self.window_axes

    def attributes(self, opcode: str) -> Attributes:
        """Those of a gather or a scatter with these windows."""
        names = _GATHER_NAMES if opcode == "gather" else _SCATTER_NAMES
        return cast(Attributes, dict(zip(names, vars(self).values(), strict=False)))

    def sizes(self, windowed_dims: Dims) -> Dims:
        """The size of one window along each axis of the operand."""
        spanned = dict(zip(self.spanned_axes, self.window_axes, strict=True))
        return tuple(
            windowed_dims[spanned[axis]] if axis in spanned else 1
            for axis in range(self.operand_rank)
        )


_GATHER_NAMES = (
    *("offset_dims", "collapsed_slice_dims", "start_index_map"),
    *("operand_batching_dims", "start_indices_batching_dims", "index_vector_dim"),
)
_SCATTER_NAMES = (
    *("update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims"),
    *("input_batching_dims", "scatter_indices_batching_dims", "index_vector_dim"),
)


def windows_of(inst: Instruction) -> Windows:
    names = _GATHER_NAMES if inst.opcode == "gather" else _SCATTER_NAMES
    indices = inst.operands[len(inst.operands) // 2]
    numbers: list[Any] = [inst.attrs.get(name) for name in names]
    numbers += inst.operands[0].shape.rank, indices.shape.rank
    return Windows(*numbers)


def fold_operands(inst: Instruction) -> tuple[list[Instruction], list[Instruction]]:
    """A reduction's inputs, and its initial values."""
    count = len(inst.operands) // 2
    return inst.operands[:count], inst.operands[count:]


def scatter_operands(inst: Instruction) -> tuple[list[Instruction], Instruction, list[Instruction]]:
    """A scatter's targets, its indices and its updates."""
    count = len(inst.operands) // 2
    return inst.operands[:count], inst.operands[count], inst.operands[count + 1 :]


@dataclass(frozen=True)
class DotSide:
    """The axes of one operand of a dot. The result has batch, left free, then right free axes."""

    batch: Dims
    contracting: Dims
    free: Dims

    def moved(self, to: Callable[[int], int]) -> DotSide:
        return DotSide(*(tuple(map(to, axes)) for axes in vars(self).values()))


def dot_sides(inst: Instruction) -> tuple[DotSide, DotSide]:
    def side(x: Instruction, batch: Dims, summed: Dims) -> DotSide:
        return DotSide(batch, summed, other_axes(x.shape.rank, batch, summed))

    attrs = inst.attrs
    return (
        side(inst.operands[0], attrs["lhs_batch_dims"], attrs["lhs_contracting_dims"]),
        side(inst.operands[1], attrs["rhs_batch_dims"], attrs["rhs_contracting_dims"]),
    )


def dot_attributes(like: Instruction, left: DotSide, right: DotSide) -> Attributes:
    return like.attrs | Attributes(
        lhs_batch_dims=left.batch,
        lhs_contracting_dims=left.contracting,
        rhs_batch_dims=right.batch,
        rhs_contracting_dims=right.contracting,
    )


def group_size_axes(inst: Instruction) -> Dims:
    """The left operand's axes along which a `ragged-dot` has separate lists of group sizes."""
    if inst.operands[2].shape.rank == 1:
        return ()
    (ragged,), left = inst.attrs["lhs_ragged_dims"], dot_sides(inst)[0]
    axes = left.batch + (left.contracting if ragged in left.contracting else left.free)
    return axes[: axes.index(ragged)]


def is_total_order(compare: Instruction) -> bool:
    return compare.attrs.get("type") == "TOTALORDER" or compare.attrs.get("order") == "TOTAL"


def branches_of(inst: Instruction) -> tuple[Computation, ...]:
    """The branches of a `conditional` or `case`. A predicate picks the first of two when true."""
    if "branch_computations" in inst.attrs:
        return tuple(inst.attrs["branch_computations"])
    return inst.attrs["true_computation"], inst.attrs["false_computation"]
