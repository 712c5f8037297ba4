"""Element types and shapes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import ml_dtypes
import numpy as np

Array = np.ndarray[Any, Any]
Dims = tuple[int, ...]
ShapeIndex = tuple[int, ...]

_SMALL_FLOATS = {
    4: "e2m1fn",
    6: "e2m3fn e3m2fn",
    8: "e3m4 e4m3 e4m3fn e4m3fnuz e4m3b11fnuz e5m2 e5m2fnuz e5m3fnu e8m0fnu",
}


@dataclass(frozen=True, eq=False)
class DType:
    """An element type. Types narrower than a byte take a whole byte in memory."""

    name: str
    kind: str  # pred, signed, unsigned, float, complex, token or tuple
    bits: int
    numpy: np.dtype[Any]

    @property
    def bytes(self) -> int:
        return (self.bits + 7) // 8

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer or predicate type."""
        if self.kind == "signed":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, (1 << self.bits) - 1

    @property
    def real(self) -> DType:
        """The type of a complex number's parts; any other type is its own."""
        return DTYPES[f"f{self.bits // 2}"] if self.kind == "complex" else self

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _dtype_named, (self.name,)  # Types are compared by identity.


def _dtype_named(name: str) -> DType:
    return DTYPES.get(name, TUPLE)


def _all_dtypes() -> Iterator[DType]:
    def named(name: str) -> np.dtype[Any]:
        return np.dtype(getattr(ml_dtypes, name, name))

    yield DType("pred", "pred", 1, named("bool"))
    for bits in (2, 4, 8, 16, 32, 64):
        yield DType(f"s{bits}", "signed", bits, named(f"int{bits}"))
        yield DType(f"u{bits}", "unsigned", bits, named(f"uint{bits}"))
    for bits in (16, 32, 64):
        yield DType(f"f{bits}", "float", bits, named(f"float{bits}"))
    yield DType("bf16", "float", 16, named("bfloat16"))
    for bits, formats in _SMALL_FLOATS.items():
        for fields in formats.split():
            yield DType(f"f{bits}{fields}", "float", bits, named(f"float{bits}_{fields}"))
    for bits in (64, 128):
        yield DType(f"c{bits}", "complex", bits, named(f"complex{bits}"))
    yield DType("token", "token", 0, named("V0"))


DTYPES = {dtype.name: dtype for dtype in _all_dtypes()}
PRED, TOKEN = DTYPES["pred"], DTYPES["token"]
S8, S16, S32, S64 = (DTYPES[f"s{bits}"] for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (DTYPES[f"u{bits}"] for bits in (8, 16, 32, 64))
F32, F64 = DTYPES["f32"], DTYPES["f64"]
TUPLE = DType("tuple", "tuple", 0, np.dtype(object))
DTYPE_OF_NUMPY = {dtype.numpy: dtype for dtype in DTYPES.values()}


@dataclass(frozen=True)
class Shape:
    """An array's type and dimensions, or a tuple of shapes.

    The layout is what the text said. It takes no part in equality, because insitu stores every
    array row-major; only `bitcast` and custom calls give it a meaning.
    """

    dtype: DType
    dims: Dims = ()
    elements: tuple[Shape, ...] = ()
    layout: Dims | None = field(default=None, compare=False)

    @property
    def is_tuple(self) -> bool:
        return self.dtype is TUPLE

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def memory_order(self) -> Dims:
        """The axes as the layout nests them, outermost first."""
        return tuple(range(self.rank)) if self.layout is None else self.layout[::-1]

    @cached_property
    def size(self) -> int:
        """The number of elements of an array."""
        return math.prod(self.dims)

    @cached_property
    def parts(self) -> int:
        """The number of arrays and tuples in it, with itself."""
        return 1 + sum(element.parts for element in self.elements)

    @cached_property
    def depth(self) -> int:
        """How deeply its tuples nest."""
        return self.is_tuple + max((element.depth for element in self.elements), default=0)

    @cached_property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes

    def with_dims(self, dims: Iterable[int]) -> Shape:
        return array_shape(self.dtype, tuple(dims))

    def with_dtype(self, dtype: DType) -> Shape:
        return array_shape(dtype, self.dims)

    def resized(self, axis: int, size: int) -> Shape:
        return self.with_dims((*self.dims[:axis], size, *self.dims[axis + 1 :]))

    def without_axis(self, axis: int) -> Shape:
        return self.with_dims(self.dims[:axis] + self.dims[axis + 1 :])

    def leaves(self, prefix: ShapeIndex = ()) -> list[tuple[ShapeIndex, Shape]]:
        """Every array in the shape, depth first, with the path to it."""
        if not self.is_tuple:
            return [(prefix, self)]
        return [leaf for i, part in enumerate(self.elements) for leaf in part.leaves((*prefix, i))]

    def __repr__(self) -> str:
        if self.is_tuple:
            return f"({', '.join(map(str, self.elements))})"
        return f"{self.dtype.name}[{','.join(map(str, self.dims))}]"


@lru_cache(maxsize=4096)
def array_shape(dtype: DType, dims: Dims = ()) -> Shape:
    return Shape(dtype, dims)


def tuple_shape(elements: Iterable[Shape]) -> Shape:
    return Shape(TUPLE, elements=tuple(elements))


def row_major_strides(dims: Dims) -> Dims:
    """The distance, in elements, between neighbours along each dimension."""
    return tuple(math.prod(dims[axis + 1 :]) for axis in range(len(dims)))


def other_axes(rank: int, *excluded: Iterable[int]) -> Dims:
    taken = {axis for axes in excluded for axis in axes}
    return tuple(axis for axis in range(rank) if axis not in taken)
