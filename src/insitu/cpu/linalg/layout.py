"""Chooses between generated loops and LAPACK, and puts each call in the form that they take.

For LAPACK that is column-major, in place and on finite numbers.
"""

from __future__ import annotations

from insitu.cpu.linalg.batches import runs_across_lanes
from insitu.cpu.linalg.workspace import fits_32_bits
from insitu.hlo import Builder, HloError, Instruction, Module, Shape
from insitu.hlo.attributes import Attributes
from insitu.hlo.builder import Values
from insitu.hlo.lapack import TARGETS, LapackCall, format_options
from insitu.hlo.shape import tuple_shape
from insitu.passes.expand.linear_algebra import solve_from_the_left
from insitu.passes.expand.linear_algebra.matrices import COLUMNS, ROWS, Matrix, swap_last
from insitu.passes.rewrite import Rewriter, merge_rules, rewrite
from insitu.passes.simplify import movement

MAX_ORDER_ON_STACK = {"potrf": 96, "getrf": 64}
MAX_ORDER = {"potrf": 4096, "getrf": 4096, "trsm": 1000}  # Beyond it LAPACK is faster.
_MIRRORED = {"L": "U", "U": "L"}, {"L": "R", "R": "L"}
_SVDS = ("gesdd", "gesvd")
_NEED_FINITE_NUMBERS = ("geev", "gees", *_SVDS)  # Otherwise they print errors, or hang.
_NOT_FINITE = -4  # JAX turns the results into NaN for any `info` but 0.


def lay_out_calls(module: Module) -> None:
    instructions = (inst for each in module.computations for inst in each.instructions)
    if any(inst.attrs.get("custom_call_target") in TARGETS for inst in instructions):
        rewrite(module, merge_rules(movement.RULES, {"custom-call": [_lay_out]}))


def is_blocked(inst: Instruction, call: LapackCall) -> bool:
    order = max(inst.operands[0].shape.dims[-2:])
    return not call.is_transposed and order > MAX_ORDER_ON_STACK.get(call.routine, order)


def _has_loops(inst: Instruction, call: LapackCall) -> bool:
    dims = inst.operands[0].shape.dims[-2:]
    if is_blocked(inst, call) and (dims[0] != dims[1] or call.letters.get("uplo") == "U"):
        return False
    return call.dtype.is_float and max(dims) <= MAX_ORDER.get(call.routine, 0)


def _lay_out(b: Rewriter, inst: Instruction) -> Instruction | None:
    call = LapackCall.of(inst)
    if call is None or call.is_transposed:
        return None
    if not (_has_loops(inst, call) or runs_across_lanes(inst, call)):
        results = _for_library(b, inst, call)
        return b.op("tuple", *results) if inst.shape.is_tuple else results[0]
    if call.letters.get("side") == "R":
        return solve_from_the_left(b, call, *inst.operands)
    attrs = inst.attrs.copy()
    if not attrs.pop("output_to_operand_aliasing", None):  # The loops need not overwrite anything.
        return None
    return b.op(inst.opcode, *inst.operands, shape=inst.shape, **attrs)


def _for_library(b: Builder, inst: Instruction, call: LapackCall) -> Values:
    if not fits_32_bits(call):
        raise HloError(
            inst, "the matrix is too large for LAPACK, whose workspace has a 32-bit length"
        )
    operands, shapes = list(inst.operands), [leaf for _, leaf in inst.shape.leaves()]
    if call.routine in ("potrf", "trsm"):  # The transposed problem is one of the same kind.
        pairs = zip(("uplo", "side"), _MIRRORED, strict=True)
        mirrored = {key: other[call.letters[key]] for key, other in pairs if key in call.letters}
        return _emit(b, inst, call, operands, shapes, format_options({**call.letters, **mirrored}))
    is_finite = None
    if call.routine in _NEED_FINITE_NUMBERS:
        operands[0], is_finite = _zeros_unless_finite(Matrix(b, operands[0]))
    has_pairs = call.routine == "geev" and call.dtype.is_float
    if has_pairs:
        shapes[2:4] = [operands[0].shape] * 2
    rank = len(call.batch) + 2
    # JAX declares singular vectors that it does not want, which may be far larger than the matrix.
    unwanted = shapes[2:4] if call.routine in _SVDS and call.letters["mode"] == "N" else []
    if unwanted:
        shapes[2:4] = unwanted[0].resized(rank - 1, 1), unwanted[1].resized(rank - 2, 1)

    def turned(x: Instruction) -> Instruction:
        return swap_last(b, x) if x.shape.rank == rank else x

    shapes = [x.with_dims((*x.dims[:-2], *x.dims[:-3:-1])) if x.rank == rank else x for x in shapes]
    config = inst.attrs.get("backend_config", "{}")
    results = list(map(turned, _emit(b, inst, call, list(map(turned, operands)), shapes, config)))
    if has_pairs:
        results[2:4] = (_unpacked(Matrix(b, vectors), results[1]) for vectors in results[2:4])
    if unwanted:
        results[2:4] = (b.full(shape, 0) for shape in unwanted)
    if is_finite:
        results[-1] = Matrix.of_scalars(b, results[-1]).where(is_finite, _NOT_FINITE).as_scalars()
    return results


def _zeros_unless_finite(a: Matrix) -> tuple[Instruction, Matrix]:
    parts = [a] if a.inst.shape.dtype.is_float else [a.apply("real"), a.apply("imag")]
    each = parts[0].apply("is-finite").apply("and", parts[-1].apply("is-finite"))
    is_finite = each.reduce("and", COLUMNS, True).reduce("and", ROWS, True)
    first, *rest = (part.where(is_finite, 0) for part in parts)
    return (first.apply("complex", *rest) if rest else first).inst, is_finite


def _emit(
    b: Builder,
    inst: Instruction,
    call: LapackCall,
    operands: Values,
    shapes: list[Shape],
    config: str,
) -> Values:
    is_tuple, overwrites = inst.shape.is_tuple, call.signature.overwrites.items()
    attrs: Attributes = {
        "custom_call_target": inst.attrs["custom_call_target"],
        "backend_config": config,
        "output_to_operand_aliasing": tuple(((n,) * is_tuple, (x, ())) for n, x in overwrites),
        "stored_transposed": True,
    }
    shape = tuple_shape(shapes) if is_tuple else shapes[0]
    return b.elements(b.op("custom-call", *operands, shape=shape, **attrs))


def _unpacked(vectors: Matrix, imaginary_values: Instruction) -> Instruction:
    """Two conjugate eigenvectors come as two columns: the real, then the imaginary part."""
    signs = Matrix.of_columns(vectors.b, imaginary_values).transposed
    last = vectors.dims[COLUMNS] - 1
    before = Matrix.joined([vectors.column(0), vectors.part(COLUMNS, 0, last)], COLUMNS)
    after = Matrix.joined([vectors.part(COLUMNS, 1), vectors.column(last)], COLUMNS)
    is_first, is_second = signs > 0, -signs > 0
    imaginary = after.where(is_first, (-vectors).where(is_second, 0))
    return before.where(is_second, vectors).apply("complex", imaginary).inst
