"""What most tests need: HLO text in, a checked result or a plan out."""

import numpy as np

from insitu.codegen.unit import Unit
from insitu.cpu import native
from insitu.cpu.backend import CpuBackend
from insitu.cpu.recorder import Recording
from insitu.executable import Executable
from insitu.hlo import parse, verify
from insitu.pipeline import plan
from insitu.reference import interpret


def plan_of(hlo, backend=None):
    """The planned program, with the module verified after every pass."""
    return plan(parse(hlo), backend or CpuBackend(), lambda _, module: verify(module))


def assembly_of(hlo, target):
    recording = Recording(plan_of(hlo, CpuBackend(target)), Unit(target))
    return native.assembly(recording.unit.text(), target)


def random_array(shape, rng):
    """Floats near 1 in size, and small integers, some of which are bad indices."""
    dtype = shape.dtype
    if dtype.kind == "pred":
        values = rng.random(shape.dims) < 0.5
    elif dtype.is_integer:
        values = rng.integers(max(dtype.limits[0], -3), min(dtype.limits[1], 40), shape.dims)
    else:
        values = rng.standard_normal(shape.dims)
        if dtype.kind == "complex":
            values = values + 1j * rng.standard_normal(shape.dims)
    return np.asarray(values).astype(dtype.numpy)


def random_arguments(hlo, seed=0):
    rng = np.random.default_rng(seed)
    leaves = (leaf for p in parse(hlo).entry.parameters for _, leaf in p.shape.leaves())
    return [random_array(leaf, rng) for leaf in leaves]


def assert_same(got, want, tolerance=None):
    """Integers must be equal. Floats may differ by rounding, relative to the largest of them."""
    for ours, theirs in zip(got, want, strict=True):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if not theirs.nbytes:  # NumPy would read past a token to convert it.
            continue
        if theirs.dtype.name.startswith(("bool", "int", "uint")):
            np.testing.assert_array_equal(ours, theirs)
            continue
        is_double = theirs.dtype in (np.float64, np.complex128)
        rtol = tolerance if tolerance is not None else 1e-12 if is_double else 2e-5
        ours, theirs = ours.astype(np.complex128), theirs.astype(np.complex128)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=rtol * scale)


def assert_matches_interpreter(hlo, *arguments, tolerance=None, backend=None):
    """Compile and run, on random arguments if none are given. Returns the executable."""
    arguments = arguments or random_arguments(hlo)
    backend = backend or CpuBackend()
    plan_of(hlo, backend)
    executable = Executable(parse(hlo), backend)
    got = executable(*(np.array(argument) for argument in arguments))
    assert_same(got, interpret(parse(hlo), *arguments), tolerance)
    return executable


def hlo_of(fn, *arguments, **options):
    import jax

    return jax.jit(fn, keep_unused=True, **options).lower(*arguments).as_text("hlo")


def assert_matches_jax(fn, *arguments, tolerance=None):
    """Compile what JAX emits for `fn`, and compare with `jax.jit`. Returns the executable."""
    import jax

    hlo = hlo_of(fn, *arguments)
    plan_of(hlo)
    executable = Executable(parse(hlo), CpuBackend())
    got = executable(*(np.asarray(jax.numpy.asarray(x)) for x in jax.tree.leaves(arguments)))
    assert_same(got, jax.tree.leaves(jax.jit(fn)(*arguments)), tolerance)
    return executable
