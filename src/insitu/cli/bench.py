"""`insitu bench`: the same program under both compilers, in one process."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np

from insitu.backends import backend_named
from insitu.cli.files import as_arguments, load_arrays
from insitu.cli.scripts import function_named_by, load_function
from insitu.cli.timing import best_times, timed
from insitu.executable import Executable
from insitu.frontend.jit import explain, jit
from insitu.frontend.xla import compile_with_xla
from insitu.hlo import Shape, format_module
from insitu.hlo.shape import Array
from insitu.sources import read_module


class _Side(NamedTuple):
    run: Callable[[], Any]
    compile_seconds: float
    temp_bytes: int

    def finish(self) -> Any:
        return jax.block_until_ready(self.run())


def compare(options: Namespace) -> int:
    os.environ["INSITU_CACHE"] = "off"
    for start_up in (jax.jit, jit):  # which is not compile time
        start_up(lambda x: x + 1)(np.ones(3, np.float32))
    named, arrays = function_named_by(options.file), load_arrays(options.input)
    if named:
        sides = _sides_of_function(*load_function(*named, arrays))
    else:
        sides = _sides_of_file(options.file, arrays, options.backend)
    want, got = ([np.array(x) for x in _plain_leaves(side.run())] for side in sides)
    rows = {
        "run (ms)": [seconds * 1e3 for seconds in best_times(*(side.finish for side in sides))],
        "compile (ms)": [side.compile_seconds * 1e3 for side in sides],
        "scratch (KiB)": [side.temp_bytes / 1024 for side in sides],
    }
    print(f"{'':14}{'XLA':>12}{'insitu':>12}{'XLA / insitu':>14}")
    for label, (theirs, ours) in rows.items():
        print(f"{label:14}{theirs:12.3f}{ours:12.3f}" + (f"{theirs / ours:14.2f}" if ours else ""))
    faults = [fault for n in range(len(want)) if (fault := _difference(n, got[n], want[n]))]
    print("\n".join(faults) or "the results agree")
    return int(bool(faults))


def _sides_of_function(fn: Any, arguments: Any) -> tuple[_Side, _Side]:
    given = jax.device_put(tuple(arguments))
    jax.jit(lambda *xs: fn(*xs)).lower(*given)  # Libraries' first imports and traces are slow.
    fresh = [jax.jit(lambda *xs: fn(*xs)), jit(lambda *xs: fn(*xs))]
    xla_seconds, xla = timed(lambda: fresh[0].lower(*given).compile())
    our_seconds, _ = timed(lambda: fresh[1].lower(*given).compile())
    analysis: Any = xla.memory_analysis()
    return (
        _Side(lambda: fresh[0](*given), xla_seconds, analysis.temp_size_in_bytes),
        _Side(lambda: fresh[1](*given), our_seconds, explain(fresh[1], *given).temp_bytes),
    )


def _sides_of_file(path: Path, arrays: list[Array], backend: str) -> tuple[_Side, _Side]:
    def read() -> Any:
        module = read_module(path)
        module.aliases = {}  # Every run starts from the same arguments.
        return module

    our_seconds, ours = timed(lambda: Executable(read(), backend_named(backend)))
    rng, shapes = np.random.default_rng(0), ours.argument_shapes
    given = as_arguments(arrays, shapes) if arrays else [_random(shape, rng) for shape in shapes]
    ours(*given)
    text = format_module(read())
    xla_seconds, (run, temp_bytes) = timed(lambda: compile_with_xla(text, given, backend))
    return (
        _Side(run, xla_seconds, temp_bytes),
        _Side(lambda: ours(*given), our_seconds, ours.report.temp_bytes),
    )


def _random(shape: Shape, rng: np.random.Generator) -> Array:
    is_inexact = shape.dtype.kind in ("float", "complex")
    values = rng.random(shape.dims) if is_inexact else rng.integers(0, 8, shape.dims)
    return np.asarray(values).astype(shape.dtype.numpy)


def _plain_leaves(results: Any) -> list[Any]:
    def is_key(x: Any) -> bool:
        return bool(jax.numpy.issubdtype(x.dtype, jax.dtypes.prng_key))

    return [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(results)]


def _difference(number: int, got: Array, want: Array) -> str | None:
    """Floats must agree to half of their digits, relative to the largest of them."""
    if jax.numpy.issubdtype(want.dtype, np.inexact):
        tolerance = float(ml_dtypes.finfo(want.dtype).eps) ** 0.5
        got, want = got.astype(np.complex128), want.astype(np.complex128)
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        wrong = ~np.isclose(got, want, tolerance, tolerance * scale, equal_nan=True)
    else:
        wrong = got != want
    return f"result {number} differs in {wrong.sum():,} of {wrong.size:,}" if wrong.any() else None
