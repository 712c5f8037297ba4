"""A script that reads StableHLO on standard input and writes it as HLO text.

It runs in its own process because jaxlib crashes on some input, such as a recursive function.
"""

import math
import re
import sys
from contextlib import suppress

from insitu.jax_internals import hlo_text

_DYNAMIC = re.compile(r"\w\[[\d,]*\?")
_BLOB = re.compile(r'^\s*(.+): "0x[0-9A-F]{8}([0-9A-F]*)",?$', re.MULTILINE)  # after an alignment
_RESOURCE = re.compile(
    r'dense_resource<("[^"]*"|[^>]*)> : (tensor<((?:\d+x)*)(complex<)?[a-z]+(\d+)\w*>+)'
)


def _convert(source: bytes) -> str:
    """Most modules convert as they are, which saves importing JAX."""
    with suppress(RuntimeError, ValueError):
        if not _DYNAMIC.search(text := hlo_text(source)):
            return text
    return hlo_text(_prepared(source))


def _prepared(source: bytes) -> bytes:
    """With its weights in its constants, and the sizes that follow from those of its arguments."""
    from jax.extend.mlir import deserialize_portable_artifact, ir, refine_polymorphic_shapes
    from jax.interpreters import mlir

    with mlir.make_ir_context():
        try:
            module = ir.Module.parse(source)
        except ir.MLIRError:
            return source  # The conversion says what is wrong with it.
        if any(each.operation.name.startswith("vhlo.") for each in module.body):
            module = deserialize_portable_artifact(source)
        text = str(module.operation.get_asm(enable_debug_info=True))
        if _RESOURCE.search(text):
            module = ir.Module.parse(_inline_resources(text))
        source = mlir.module_to_bytecode(module)
    with suppress(RuntimeError):  # Then it stays dynamic, and is refused as that.
        source = refine_polymorphic_shapes(source, enable_shardy=True)
    return source


def _inline_resources(text: str) -> str:
    """MLIR's Python interface gives a resource's bytes only as part of a module's text."""
    code, _, resources = text.partition("\n{-#")
    blobs = dict(_BLOB.findall(resources))
    return _RESOURCE.sub(lambda use: _dense(use, blobs), code)


def _dense(use: re.Match[str], blobs: dict[str, str]) -> str:
    name, type, sizes, is_complex, bits = use.groups()
    if name not in blobs:
        raise ValueError(f"the weights are missing: dense_resource<{name}> has no data")
    digits, dims = blobs[name], [int(size) for size in sizes.split("x")[:-1]]
    found, wanted = len(digits) // 2, math.prod(dims) * -(-int(bits) // 8) * (1 + bool(is_complex))
    if found != wanted:
        raise ValueError(f"dense_resource<{name}> has {found} bytes, but {type} takes {wanted}")
    if bits != "1":
        return f'dense<"0x{digits}"> : {type}'
    import numpy as np

    # Versions of MLIR differ in whether digits hold a boolean in a bit or in a byte.
    flags = np.frombuffer(bytes.fromhex(digits), np.uint8).reshape(dims) != 0
    return f"dense<{str(flags.tolist()).lower()}> : {type}"


if __name__ == "__main__":
    try:
        sys.stdout.buffer.write(_convert(sys.stdin.buffer.read()).encode())
    except (RuntimeError, ValueError) as error:
        sys.exit(str(error))
