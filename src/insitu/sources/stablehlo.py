"""StableHLO, alone or in a serialised `jax.export`.

jaxlib's converter turns it into HLO text, and neither optimises nor compiles.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from insitu import jax_internals
from insitu.errors import Error, how_to_install
from insitu.hlo import Builder, Module, parse
from insitu.hlo.collectives import SEVERAL_DEVICES
from insitu.hlo.shape import DTYPE_OF_NUMPY, array_shape

_CONVERTER = Path(__file__).with_name("converter.py")
_LEFT_OUT = {
    "dynamic shapes": re.compile(rb"tensor<(?:\d+x)*+[?*]x"),
    "quantised types": re.compile(rb"!quant\."),
}
_DEVICE_COUNT = re.compile(rb"mhlo\.num_(replicas|partitions) = ([2-9]|\d\d+) ")
_HEADER_NAMES = {b"replicas": "replica_count", b"partitions": "num_partitions"}
_QUOTED_CHARACTERS = 500


def _require_jax(name: str) -> None:
    if not find_spec("jaxlib"):
        raise Error(f"{name} is StableHLO, which needs JAX: {how_to_install('jax')}")


def from_stablehlo(source: bytes, name: str) -> Module:
    _require_jax(name)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", str(_CONVERTER)]
    run = subprocess.run(command, input=source, capture_output=True, env=environment)
    if not run.returncode:
        module = parse(run.stdout.decode(), f"{name} (as HLO)")
        for kind, count in _DEVICE_COUNT.findall(source):  # The conversion drops these.
            module.attrs[_HEADER_NAMES[kind]] = count.decode()
        return module
    for what, spelling in _LEFT_OUT.items():
        if found := spelling.search(source):
            line = source.count(b"\n", 0, found.start()) + 1
            raise Error(f"{name}:{line}: {what} are not supported")
    said = run.stderr.decode(errors="replace")[:_QUOTED_CHARACTERS].strip()
    reason = said if run.returncode > 0 else "jaxlib's converter crashed on it"
    raise Error(f"{name}: cannot convert this StableHLO to HLO: {reason}")


def from_export(data: bytes, name: str) -> Module:
    _require_jax(name)
    from jax.export import deserialize

    try:
        exported = deserialize(bytearray(data))
    except Exception as error:  # Flatbuffers does not validate, so damage can raise anything.
        raise Error(f"{name}: cannot read it as a serialised jax.export: {error}") from None
    if not all(isinstance(size, int) for aval in exported.in_avals for size in aval.shape):
        raise Error(
            f"{name}: dynamic shapes are not supported: give the export's `call` to insitu.jit,"
            " which compiles it for the shapes of each call"
        )
    if exported.nr_devices > 1:
        raise Error(f"{name}: {SEVERAL_DEVICES}")
    return _with_exported_signature(from_stablehlo(exported.mlir_module_serialized, name), exported)


def _with_exported_signature(module: Module, exported: Any) -> Module:
    """The module leaves out unused arguments, and one for several platforms first takes which."""
    entry, platforms = module.entry, exported.platforms
    b = Builder(entry.root.origin)
    given = []
    if len(platforms) > 1:
        given.append(
            b.constant(np.array(platforms.index("cpu") if "cpu" in platforms else 0, "i4"))
        )
    inner = iter(entry.parameters[len(given) :])
    tokens = len(exported.ordered_effects)
    given += [b.parameter(next(inner).shape) for _ in range(tokens)]
    for number, aval in enumerate(exported.in_avals):
        if number in exported.module_kept_var_idx:
            old = next(inner)
            given.append(b.parameter(old.shape, old.name))
        else:
            physical = jax_internals.physical_aval(aval)  # A typed key is an array of words.
            b.parameter(array_shape(DTYPE_OF_NUMPY[physical.dtype], physical.shape), "unused")
    aliases = {at: (given[n].attrs["number"], part) for at, (n, part) in module.aliases.items()}
    root = b.op("call", *given, to_apply=entry)
    return Module(module.name, b.finish(root, "exported"), aliases, module.attrs)
