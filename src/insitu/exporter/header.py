"""The text of an export's header, which is valid C and C++."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterator, Sequence

from insitu.codegen.target import Target
from insitu.cpu.support import LINE
from insitu.exporter.code import BAD_SCRATCH, WRONG_CPU, Code
from insitu.exporter.names import identifiers
from insitu.exporter.parameters import Leaf, Parameter
from insitu.exporter.x86 import features_of
from insitu.hlo import DType
from insitu.hlo.shape import F32, F64, PRED

FIRST_WORDS = "/* Written by insitu export."
COLUMNS = 100

_OWN_TYPES = {PRED: "bool", F32: "float", F64: "double"}
# The second character of each pair that would open or close a comment, or start a trigraph.
_ACTIVE_IN_A_COMMENT = re.compile(r"(?<=\*)/|(?<=/)\*|(?<=\?)\?")

_TEMPLATE = """\
{first_words} It belongs with {name}.o.
 *
{needs}
 */
#ifndef INSITU_{name}_H
#define INSITU_{name}_H

#include <stdbool.h>
#include <stdint.h>

#define {prefix}_SCRATCH_BYTES {scratch_bytes}

/* What {name} returns in place of 0 if it cannot run. It has then written nothing. */
#define {prefix}_WRONG_CPU {wrong_cpu}
#define {prefix}_BAD_SCRATCH {bad_scratch}

#ifdef __cplusplus
extern "C" {{
#endif

/* Arrays are dense and row-major. One that is written must overlap no other. */
int {name}(
{parameters}
);

#ifdef __cplusplus
}}
#endif

#endif
"""


def header_text(name: str, parameters: Sequence[Parameter], code: Code, target: Target) -> str:
    prefix = name.upper()
    declarations = [
        f"{'' if p.result else 'const '}{_c_type(p.first.shape.dtype)} *{identifier},"
        for p, identifier in zip(
            parameters, identifiers((p.first.name for p in parameters), ["scratch"]), strict=True
        )
    ]
    rows = dict(zip(declarations, map(_describe, parameters), strict=True))
    rows["void *scratch"] = f"{prefix}_SCRATCH_BYTES bytes, aligned to {LINE}"
    width = max(map(len, rows))
    return _TEMPLATE.format(
        first_words=FIRST_WORDS,
        name=name,
        prefix=prefix,
        needs="\n".join(_paragraph(*need) for need in _needs(code, target)),
        scratch_bytes=code.scratch_bytes,
        wrong_cpu=WRONG_CPU,
        bad_scratch=BAD_SCRATCH,
        parameters="\n".join(f"    {left:{width}}  /* {right} */" for left, right in rows.items()),
    )


def _needs(code: Code, target: Target) -> Iterator[tuple[str, str]]:
    yield "Target", target.triple
    if not target.is_x86:
        extras = "".join(f" +{feature}" for feature in re.findall(r"\+([^,]+)", target.features))
        yield "CPU", f"{target.cpu}{extras}, or one with all of its features. This is not checked."
    elif features := features_of(target):
        yield "CPU", f"{target.cpu}, or any other with {', '.join(features)}"
    else:
        yield "CPU", f"{target.cpu}, or any other x86-64"
    yield "Link with", " ".join(code.libraries)
    if code.lapack:
        yield "LAPACK", f"{', '.join(code.lapack)}, with 32-bit integers"
    workers = f" and {code.workers} more, which stay once started" * bool(code.workers)
    yield "Threads", f"the caller's{workers}"
    yield "Stack", f"{code.stack_bytes:,} bytes of arrays, beside spilled registers"


def _paragraph(label: str, text: str) -> str:
    first = f" * {label + ':':11}"
    return textwrap.fill(
        text,
        COLUMNS,
        initial_indent=first,
        subsequent_indent=" *".ljust(len(first)),
        break_on_hyphens=False,
    )


def _c_type(dtype: DType) -> str:
    is_signed = dtype.kind == "signed" and dtype.bits >= 8
    return _OWN_TYPES.get(dtype.real) or f"{'' if is_signed else 'u'}int{8 * dtype.bytes}_t"


def _describe(parameter: Parameter) -> str:
    sides = {"in": parameter.argument, "out": parameter.result}
    return "; ".join(f"{side} {_describe_leaf(leaf)}" for side, leaf in sides.items() if leaf)


def _describe_leaf(leaf: Leaf) -> str:
    dtype = leaf.shape.dtype
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in leaf.name)
    text = _ACTIVE_IN_A_COMMENT.sub(r" \g<0>", f"{shown}: {leaf.shape}")
    if dtype.kind == "complex":
        return f"{text}, as pairs of real and imaginary parts"
    if dtype in _OWN_TYPES or (dtype.is_integer and dtype.bits >= 8):
        return text
    return f"{text}, as its {'low ' * (dtype.bits < 8)}bits"
