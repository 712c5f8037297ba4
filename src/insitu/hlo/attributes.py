"""The attributes of instructions, and their types."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple, TypedDict

from insitu.hlo.groups import Groups
from insitu.hlo.shape import Array, Dims, Shape, ShapeIndex

if TYPE_CHECKING:
    from insitu.hlo.ir import Computation

Aliasing = tuple[tuple[ShapeIndex, tuple[int, ShapeIndex]], ...]
Direction = Literal["EQ", "NE", "GE", "GT", "LE", "LT"]
FusionKind = Literal["kLoop", "kUpdate", "kOutput", "kCustom"]
IN_A_FOLD = 0


class Range(NamedTuple):
    """One dimension of a `slice`."""

    start: int
    limit: int
    stride: int = 1


class Padding(NamedTuple):
    """One dimension of a `pad`."""

    low: int
    high: int
    interior: int = 0


class WindowDim(NamedTuple):
    """One dimension of a sliding window."""

    size: int
    stride: int = 1
    low: int = 0
    high: int = 0
    base_dilation: int = 1
    window_dilation: int = 1
    reversed: bool = False


class ConvDims(NamedTuple):
    """The axes of a convolution's arrays: the two named ones, then the spatial ones in order."""

    lhs: Dims  # batch, feature
    rhs: Dims  # output feature, input feature
    out: Dims  # batch, feature


class Notes(TypedDict, total=False):
    """What passes note for each other. The input's word for these is not taken."""

    # Of a product that may be contracted into a sum. Where that is a fold's, this is IN_A_FOLD,
    # the fold's addition has it too, and the order of the terms decides.
    contraction: int
    in_bounds_dims: Dims  # along which a start needs no clamp
    in_order: bool  # a scatter that stands for writes which the program orders
    consumed_operands: Dims  # that a case's branches may overwrite
    # A case for a select's sides, or with a second for rare inputs. A loop over blocks of steps.
    made_for: Literal["choice", "fallback", "blocks"]
    independent_steps: bool  # of a loop: each writes its own part of every result, reads no other
    in_registers: bool  # a callout on small arrays
    declared_shapes: tuple[tuple[Shape, ...], tuple[Shape, ...]]  # of a callout, as it was written
    wanted_ranks: tuple[int, int]  # the part of a sorted row that is read
    step: object  # of a transform on the CPU
    library_call: object  # on a GPU


class Callees(TypedDict, total=False):
    to_apply: Computation
    calls: Computation
    condition: Computation
    body: Computation
    select: Computation
    scatter: Computation
    true_computation: Computation
    false_computation: Computation
    branch_computations: tuple[Computation, ...]
    called_computations: tuple[Computation, ...]


CALLING = frozenset(Callees.__annotations__)


class Attributes(Notes, Callees, total=False):
    """Under their names in HLO text. The opcode table says which an opcode must have.

    The type also settles how one is parsed and printed. Any that is not listed stays as its text.
    """

    literal: Array
    number: int
    index: int
    dimensions: Dims

    # Elements
    direction: Direction
    type: str
    order: str
    exponent_bits: int
    mantissa_bits: int
    signs: Dims  # of a multiply-add's product and addend

    # Moves and lookups
    iota_dimension: int
    slice: tuple[Range, ...]
    padding: tuple[Padding, ...]
    dynamic_slice_sizes: Dims
    index_vector_dim: int
    indices_are_sorted: bool
    unique_indices: bool
    slice_sizes: Dims
    offset_dims: Dims
    collapsed_slice_dims: Dims
    start_index_map: Dims
    operand_batching_dims: Dims
    start_indices_batching_dims: Dims
    update_window_dims: Dims
    inserted_window_dims: Dims
    scatter_dims_to_operand_dims: Dims
    input_batching_dims: Dims
    scatter_indices_batching_dims: Dims

    # Products and windows
    lhs_batch_dims: Dims
    rhs_batch_dims: Dims
    lhs_contracting_dims: Dims
    rhs_contracting_dims: Dims
    lhs_ragged_dims: Dims
    rhs_group_dims: Dims
    operand_precision: str
    algorithm: str
    window: tuple[WindowDim, ...]
    dim_labels: ConvDims
    feature_group_count: int
    batch_group_count: int

    # Routines
    k: int
    largest: bool
    is_stable: bool
    is_reverse: bool
    num_carries: int
    fft_type: Literal["FFT", "IFFT", "RFFT", "IRFFT"]
    fft_length: Dims
    lower: bool
    left_side: bool
    unit_diagonal: bool
    transpose_a: Literal["NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"]
    epsilon: float
    feature_index: int
    distribution: str
    delta: int

    # Calls
    kind: FusionKind
    custom_call_target: str
    custom_call_has_side_effect: bool
    api_version: str
    backend_config: str
    frontend_attributes: str
    operand_layout_constraints: str
    output_to_operand_aliasing: Aliasing
    stored_transposed: bool  # a LAPACK call's matrices

    # Among devices
    replica_groups: Groups
    source_target_pairs: Groups
    channel_id: int
    use_global_device_ids: bool
    is_host_transfer: str
    tag: int  # that a posted transfer and its peer share
