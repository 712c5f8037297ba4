"""The text of constants."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from functools import cache
from itertools import chain, islice
from typing import Any

import ml_dtypes
import numpy as np

from insitu.hlo.shape import Array, Shape

COMMENT = re.compile(r"/\*[^*]*\*/")
_NAN = re.compile(r"nan(?:\(0x([0-9a-f]+)\))?", re.IGNORECASE)
_ELEMENT_SHAPE = re.compile(r"\b[a-z]\w*+\[[\d,]*\](\{[\d,]*\})?")
_PUNCTUATION = str.maketrans("{}(),", "     ")
_TRUTH = {"true": True, "false": False, "1": True, "0": False}
_PIECE = 1 << 20  # characters: a list of every word would take many times the text's memory


def parse_literal(text: str, shape: Shape) -> Any:
    """An array, or a tuple of them. Raises ValueError if the text does not fit the shape."""
    if "..." in text:
        raise ValueError(
            "its values were left out when the module was printed"
            " (XLA prints them with --xla_dump_large_constants)"
        )
    text, payloads = COMMENT.sub("", text), list[str]()
    if "nan(" in text:
        text, payloads = _NAN.sub("nan", text), _NAN.findall(text)
    if shape.is_tuple:
        text = _ELEMENT_SHAPE.sub("", text)
    words = chain.from_iterable(_pieces(text.translate(_PUNCTUATION)))
    value = _take(words, iter(payloads), shape)
    if next(words, None):
        raise ValueError(f"it has more numbers than {shape} holds")
    return value


def _pieces(text: str) -> Iterator[list[str]]:
    start = 0
    while start < len(text):
        stop = text.find(" ", start + _PIECE) % (len(text) + 1)
        yield text[start:stop].split()
        start = stop


def _take(words: Iterator[str], payloads: Iterator[str], shape: Shape) -> Any:
    """`payloads` has one for each NaN, which may be empty, or else none at all."""
    if shape.is_tuple:
        return tuple(_take(words, payloads, element) for element in shape.elements)
    dtype = shape.dtype
    if not dtype.bits:
        raise ValueError("a token has no value")
    wanted = shape.size * (2 if dtype.kind == "complex" else 1)
    mine = islice(words, min(wanted, sys.maxsize))
    numbers: Array
    try:
        if dtype.kind == "pred":
            numbers = np.fromiter(map(_TRUTH.__getitem__, mine), bool)
        elif dtype.is_integer:
            numbers = np.fromiter(map(int, mine), np.int64 if dtype.kind == "signed" else np.uint64)
            least, greatest = dtype.limits
            if numbers.min(initial=0) < least or numbers.max(initial=0) > greatest:
                raise OverflowError
        else:
            numbers = np.fromiter(map(float, mine), np.float64)
    except KeyError as word:
        raise ValueError(f"{word} is not true or false") from None
    except OverflowError:
        raise ValueError(f"a value is out of range for {dtype}") from None
    if len(numbers) != wanted:
        raise ValueError(f"found {len(numbers)} numbers where {shape} needs {wanted}")
    with np.errstate(all="ignore"):
        parts = numbers.astype(dtype.real.numpy, copy=False)
    for at, digits in zip(np.flatnonzero(numbers != numbers), payloads, strict=False):
        if digits:
            mask, bits = _payload_mask(parts.dtype), parts.view(f"u{parts.itemsize}")
            if not 0 < int(digits, 16) <= mask:
                raise ValueError(f"{dtype} has no nan(0x{digits})")
            bits[at] = int(bits[at]) & ~mask | int(digits, 16)
    return parts.view(dtype.numpy).reshape(shape.dims)


@cache
def _payload_mask(dtype: np.dtype[Any]) -> int:
    """A NaN's payload is its mantissa. Types without an infinity leave it no choice of one."""
    with np.errstate(all="ignore"):
        has_infinity = np.isinf(np.array(np.inf).astype(dtype))
    return (1 << int(ml_dtypes.finfo(dtype).nmant)) - 1 if has_infinity else 0


def format_literal(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(format_literal, value))})"
    return _format_array(value)


def _format_array(array: Array) -> str:
    if array.ndim:
        return "{" + ", ".join(_format_array(array[i, ...]) for i in range(len(array))) + "}"
    if array.dtype.kind == "c":
        return f"({_format_array(array.real)}, {_format_array(array.imag)})"
    item = array.item()
    if item != item:
        mask = _payload_mask(array.dtype)
        payload = int(array.view(f"u{array.itemsize}")) & mask
        is_usual = payload == mask + 1 >> 1
        return "-" * bool(np.signbit(array)) + ("nan" if is_usual else f"nan({payload:#x})")
    return str(item).lower()
