"""How attributes are spelt in HLO text."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, get_type_hints

from insitu.hlo.attributes import Aliasing, Attributes, ConvDims, Padding, Range, WindowDim
from insitu.hlo.groups import Groups, format_groups, parse_groups
from insitu.hlo.ir import Computation
from insitu.hlo.shape import Dims


@dataclass(frozen=True)
class Spelling:
    """`parse` raises ValueError for text that is not of this kind."""

    parse: Callable[[str], Any]
    format: Callable[[Any], str]


def _inside_braces(text: str) -> str:
    if not (text.startswith("{") and text.endswith("}")):
        raise ValueError("expected {...}")
    return text[1:-1].strip()


def parse_ints(text: str) -> Dims:
    inside = _inside_braces(text)
    return tuple(map(int, inside.split(","))) if inside else ()


def format_ints(values: Iterable[int]) -> str:
    return "{" + ",".join(map(str, values)) + "}"


def _parse_bool(text: str) -> bool:
    if text not in ("true", "false"):
        raise ValueError("expected true or false")
    return text == "true"


def _fields(text: str, separator: str, least: int, most: int) -> list[int]:
    fields = [int(part) for part in text.split(separator)]
    if not least <= len(fields) <= most:
        raise ValueError(f"{text!r} has {len(fields)} fields")
    return fields


def _parse_ranges(text: str) -> tuple[Range, ...]:
    parts = filter(None, (part.strip(" \t\r\n[]") for part in _inside_braces(text).split(",")))
    return tuple(Range(*_fields(part, ":", 2, 3)) for part in parts)


def _format_ranges(ranges: tuple[Range, ...]) -> str:
    return "{" + ", ".join(f"[{r.start}:{r.limit}:{r.stride}]" for r in ranges) + "}"


def _parse_padding(text: str) -> tuple[Padding, ...]:
    return tuple(Padding(*_fields(part, "_", 2, 3)) for part in text.split("x") if part)


_WINDOW_FIELDS = {
    "size": ("size",),
    "stride": ("stride",),
    "pad": ("low", "high"),
    "lhs_dilate": ("base_dilation",),
    "rhs_dilate": ("window_dilation",),
    "rhs_reversal": ("reversed",),
}


def _parse_window(text: str) -> tuple[WindowDim, ...]:
    given = dict(part.split("=") for part in _inside_braces(text).split())
    dims: list[dict[str, Any]] = [{} for _ in given["size"].split("x")] if "size" in given else []
    for key, values in given.items():
        if key not in _WINDOW_FIELDS:
            raise ValueError(f"a window has no {key}")
        for dim, value in zip(dims, values.split("x"), strict=True):
            dim.update(zip(_WINDOW_FIELDS[key], map(int, value.split("_")), strict=True))
    return tuple(WindowDim(**dim) for dim in dims)


def _format_window(window: tuple[WindowDim, ...]) -> str:
    parts = (
        key + "=" + "x".join("_".join(str(int(getattr(d, n))) for n in names) for d in window)
        for key, names in _WINDOW_FIELDS.items()
    )
    return "{" + " ".join(parts) + "}" if window else "{}"


_CONV_LETTERS = ("bf", "oi", "bf")


def _parse_conv_dims(text: str) -> ConvDims:
    def axes(labels: str, letters: str) -> Dims:
        return tuple(labels.index(c) for c in (*letters, *map(str, range(len(labels) - 2))))

    parts = zip(re.split("_|->", text), _CONV_LETTERS, strict=True)
    return ConvDims(*(axes(labels, letters) for labels, letters in parts))


def _format_conv_dims(dims: ConvDims) -> str:
    def labels(axes: Dims, letters: str) -> str:
        return "".join((letters + "0123456789")[axes.index(axis)] for axis in range(len(axes)))

    return "{}_{}->{}".format(*map(labels, dims, _CONV_LETTERS))


_ALIAS = re.compile(r"(\{[\d, ]*\})\s*:\s*\(\s*(\d+)\s*,\s*(\{[\d, ]*\})[^)]*\)")


def parse_aliasing(text: str) -> Aliasing:
    """Pairs of an output's index and the operand, and index in it, whose memory it takes."""
    if _ALIAS.sub("", _inside_braces(text)).strip(", \t\r\n"):
        raise ValueError("expected {output index}: (operand, {index})")
    found = _ALIAS.findall(text)
    return tuple((parse_ints(out), (int(n), parse_ints(index))) for out, n, index in found)


def format_aliasing(aliasing: Aliasing) -> str:
    pairs = (f"{format_ints(out)}: ({n}, {format_ints(index)})" for out, (n, index) in aliasing)
    return "{" + ", ".join(pairs) + "}"


def _format_padding(padding: tuple[Padding, ...]) -> str:
    return "x".join("_".join(map(str, dim)) for dim in padding)


_BY_TYPE: dict[object, Spelling] = {
    int: Spelling(int, str),
    float: Spelling(float, repr),
    bool: Spelling(_parse_bool, lambda flag: str(flag).lower()),
    Dims: Spelling(parse_ints, format_ints),
    Groups: Spelling(parse_groups, format_groups),
    tuple[Range, ...]: Spelling(_parse_ranges, _format_ranges),
    tuple[Padding, ...]: Spelling(_parse_padding, _format_padding),
    tuple[WindowDim, ...]: Spelling(_parse_window, _format_window),
    ConvDims: Spelling(_parse_conv_dims, _format_conv_dims),
    Aliasing: Spelling(parse_aliasing, format_aliasing),
}
_TYPES = get_type_hints(Attributes, localns={"Computation": Computation})

SPELLINGS = {key: _BY_TYPE[kind] for key, kind in _TYPES.items() if kind in _BY_TYPE}
SPELLINGS["custom_call_target"] = Spelling(lambda text: text.strip('"'), '"{}"'.format)
del SPELLINGS["tag"]  # Only a pass can make a valid one.
COMPUTATION_ATTRIBUTES = frozenset(key for key, kind in _TYPES.items() if kind is Computation)
COMPUTATION_LIST_ATTRIBUTES = frozenset(
    key for key, kind in _TYPES.items() if kind == tuple[Computation, ...]
)
