"""The arguments of a native custom call, laid out as xla/ffi/api/c_api.h has them.

They are a block of 64-bit words, which each call makes afresh from a template: word `n` is
`values[n] + bases[sources[n]]`, and the bases are zero, the block's own address, and then the
address of each operand and result, and on a GPU the stream.
So whoever calls needs to know neither convention.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from insitu.callouts import ffi_api
from insitu.callouts.callout import (
    Callout,
    NativeTarget,
    elements_per_byte,
    storage_order,
    stored_shape,
)
from insitu.callouts.config import unquote
from insitu.errors import Error
from insitu.hlo.shape import DTYPE_OF_NUMPY, Array, Shape

ARGUMENTS = 5  # The block starts with the function's arguments,
STATUS = ARGUMENTS  # and then the status object of the older convention, which starts as zeros.
ZERO, BLOCK, FIRST_BUFFER = range(3)

_STATUS_WORDS = 8
_TYPE_NAMES = """
    invalid pred s8 s16 s32 s64 u8 u16 u32 u64 f16 f32 f64 tuple opaque c64 bf16 token c128 f8e5m2
    f8e4m3fn s4 u4 f8e4m3b11fnuz f8e5m2fnuz f8e4m3fnuz s2 u2 f8e4m3 f8e3m4 s1 u1 f4e2m1fn f8e8m0fnu
    buffer f6e3m2fn f6e2m3fn f8e5m3fnu
"""
_TYPE_CODES = {name: code for code, name in enumerate(_TYPE_NAMES.split())} | {"f8e5m3fnu": 37}
_ARRAY, _DICTIONARY, _SCALAR, _STRING = range(1, 5)
_IS_BUFFER, _EXECUTE = 1, 3
_METADATA, _METADATA_WORDS, _TRAITS = 1, 5, 4  # the extension's type, its answer's size, a word
_FRAME_WORDS = 18  # after the API's table. Its size leaves out the future that follows.

_Function = ctypes.CFUNCTYPE(ctypes.c_uint64, *[ctypes.c_uint64] * ARGUMENTS)


class _Word(NamedTuple):
    value: int
    source: int = ZERO


class NativeCall:
    def __init__(self, callout: Callout, target: NativeTarget) -> None:
        self.callout, self.target = callout, target
        self.address = ffi_api.invoke_address() if callout.is_typed else target.address
        for shape in (*callout.operands, *callout.results):
            if shape.dtype.name not in _TYPE_CODES:
                raise Error(f"{callout.description}: native code cannot take or give {shape}")
        self._kept: list[Array] = []
        self._words = [_Word(0)] * (ARGUMENTS + _STATUS_WORDS)
        arguments = self._typed_arguments() if callout.is_typed else self._plain_arguments()
        self._words[: len(arguments)] = arguments
        self.values, self.sources = np.array(self._words, np.uint64).T.copy()

    def fail(self, outcome: int) -> None:
        """`outcome` is what a handler returned, or the first word of the older status."""
        reason = f": {ffi_api.take_message(outcome)}" if self.callout.is_typed else ""
        raise Error(f"{self.callout.description} failed{reason}")

    def __call__(self, operands: list[Array]) -> list[Array]:
        """Call it from Python, as the interpreter does."""
        given = list(map(_stored, self.callout.operands, operands))
        made = [np.zeros(x.dims, x.dtype.numpy) for x in map(stored_shape, self.callout.results)]
        self.on_pointers([x.ctypes.data for x in (*given, *made)])
        return list(map(_restored, self.callout.results, made))

    def on_pointers(self, addresses: Sequence[int], stream: int = 0) -> None:
        block = np.empty_like(self.values)
        bases = np.array([0, block.ctypes.data, *addresses, stream], np.uint64)
        block[:] = self.values + bases[self.sources]
        returned = _Function(self.address)(*block[:ARGUMENTS].tolist())
        if outcome := returned if self.callout.is_typed else int(block[STATUS]):
            self.fail(outcome)

    def _place(self, words: Sequence[_Word | int]) -> _Word:
        """Put words in the block, and give a pointer to them."""
        start = len(self._words)
        self._words += [word if isinstance(word, _Word) else _Word(word) for word in words]
        return _Word(8 * start, BLOCK)

    def _keep(self, values: Any, dtype: Any = np.uint64) -> int:
        """The address of data that is the same for every call."""
        self._kept.append(np.array(values, dtype))
        return int(self._kept[-1].ctypes.data)

    def _span(self, data: bytes) -> list[int]:
        return [self._keep(list(data + b"\0"), np.uint8), len(data)]

    def _pointers(self) -> tuple[list[_Word], list[_Word]]:
        count = len(self.callout.operands)
        every = [_Word(0, FIRST_BUFFER + n) for n in range(count + len(self.callout.results))]
        return every[:count], every[count:]

    def _stream(self) -> _Word:
        """It also serves as the FFI's context."""
        count = len(self.callout.operands) + len(self.callout.results)
        return _Word(0, FIRST_BUFFER + count if self.target.takes_stream else ZERO)

    def _plain_arguments(self) -> list[_Word]:
        """`(out, in, opaque, length, status)`, where only the newest takes `opaque`."""
        operands, results = self._pointers()
        if self.target.takes_stream:
            opaque, status = self._span(unquote(self.callout.config)), _Word(8 * STATUS, BLOCK)
            return [self._stream(), self._place(operands + results), *map(_Word, opaque), status]
        out = results[0] if len(results) == 1 else self._place(results)
        opaque = self._span(unquote(self.callout.config)) if self.callout.takes_config else []
        return [out, self._place(operands), *map(_Word, opaque), _Word(8 * STATUS, BLOCK)]

    def _typed_arguments(self) -> list[_Word]:
        operands, results = self._pointers()
        frame = [
            *(0, ffi_api.table_address(), self._stream(), _EXECUTE),
            *self._buffers(self.callout.operands, operands),
            *self._buffers(self.callout.results, results),
            *self._dictionary(self.callout.attributes),
        ]
        return [self._place([*_sized(frame), 0]), _Word(self.target.address)]

    def _buffers(self, shapes: list[Shape], pointers: list[_Word]) -> list[Any]:
        buffers = [
            self._place(_sized([0, _TYPE_CODES[x.dtype.name], at, x.rank, self._keep(x.dims)]))
            for x, at in zip(shapes, pointers, strict=True)
        ]
        kinds = self._keep([_IS_BUFFER] * len(shapes), np.int32)
        return _sized([0, len(shapes), kinds, self._place(buffers)])

    def _dictionary(self, attributes: dict[str, Any]) -> list[Any]:
        names = sorted(attributes)
        entries = [self._attribute(attributes[name]) for name in names]
        kinds = self._keep([kind for kind, _ in entries], np.int32)
        spans = self._keep([self._keep(self._span(name.encode())) for name in names])
        values = self._keep([self._keep(fields) for _, fields in entries])
        return _sized([0, len(names), kinds, spans, values])

    def _attribute(self, value: Any) -> tuple[int, list[int]]:
        if isinstance(value, dict):
            return _DICTIONARY, self._dictionary(value)
        if isinstance(value, str | bytes):
            return _STRING, self._span(value.encode() if isinstance(value, str) else value)
        code, data = _TYPE_CODES[DTYPE_OF_NUMPY[value.dtype].name], self._keep(value, value.dtype)
        return (_ARRAY, [code, value.size, data]) if value.ndim else (_SCALAR, [code, data])


def says_it_can_be_captured(handler: int) -> bool:
    """Whether an FFI handler has the trait COMMAND_BUFFER_COMPATIBLE, as its metadata tells."""
    metadata = np.array(_sized([0] * _METADATA_WORDS), np.uint64)
    question = np.array(_sized([_METADATA, 0, metadata.ctypes.data]), np.uint64)
    fields = [question.ctypes.data, ffi_api.table_address(), *[0] * _FRAME_WORDS]
    frame = np.array([*_sized(fields), 0], np.uint64)
    if error := _Function(handler)(frame.ctypes.data, 0, 0, 0, 0):
        ffi_api.take_message(error)
    return bool(metadata[_TRAITS] & 1)


def _stored(shape: Shape, array: Array) -> Array:
    stored, count = array.transpose(storage_order(shape)).copy(), elements_per_byte(shape)
    if count == 1:
        return stored
    codes = np.pad(stored.reshape(-1).view(np.uint8), (0, -shape.size % count))
    shifted = (codes.reshape(-1, count) & (1 << shape.dtype.bits) - 1) << _shifts(shape)
    packed: Array = shifted.sum(axis=1, dtype=np.uint8)
    return packed


def _restored(shape: Shape, stored: Array) -> Array:
    order = storage_order(shape)
    if elements_per_byte(shape) > 1:
        codes = stored[:, None] >> _shifts(shape) & (1 << shape.dtype.bits) - 1
        stored = codes.reshape(-1)[: shape.size].view(shape.dtype.numpy)
    return stored.reshape([shape.dims[axis] for axis in order]).transpose(
        np.argsort(order).tolist()
    )


def _shifts(shape: Shape) -> Array:
    return np.arange(0, 8, shape.dtype.bits, dtype=np.uint8)


def _sized(fields: list[Any]) -> list[Any]:
    """Every struct opens with its own size."""
    return [8 * (1 + len(fields)), *fields]
