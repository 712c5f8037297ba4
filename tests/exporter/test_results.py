"""Exports give the right results when C calls them, here and on AArch64 under qemu."""

from contextlib import ExitStack
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from opcode_examples import EXAMPLES
from support import assert_same

import insitu
from benchmarks.from_c import Caller
from fuzz.trial import LOW_THRESHOLDS, arguments_for, exact_program
from insitu import exporter
from insitu.cpu.native import host_target
from insitu.hlo import parse

RANDOM_PROGRAMS_IN_A_GROUP = 50


def assert_exports_match_jax(machine, cases, tolerance=None, **options):
    """Each case is a function and its arguments. All are linked into one program."""
    exports = [
        insitu.export(fn, *arguments, name=f"f{n}", target=machine.triple, **options)
        for n, (fn, *arguments) in enumerate(cases)
    ]
    call = Caller(exports, machine)
    for export, (fn, *arguments) in zip(exports, cases, strict=True):
        got = call(export, jax.tree.leaves(arguments))
        assert_same(got, jax.tree.leaves(jax.jit(fn)(*arguments)), tolerance)
    return exports


def normal(*dims):
    return np.random.default_rng(0).standard_normal(dims, np.float32)


@pytest.mark.parametrize("group", range(4))
def test_random_programs_on_aarch64(group, aarch64):
    """Odd groups get the threads, the loops and the arena that huge programs do."""
    seeds = range(group * RANDOM_PROGRAMS_IN_A_GROUP, (group + 1) * RANDOM_PROGRAMS_IN_A_GROUP)
    programs = {seed: exact_program(seed) for seed in seeds}
    cpu, threads = ("neoverse-n1", 3) if group % 2 else (None, 1)
    with ExitStack() as patches:
        for owner, thresholds in LOW_THRESHOLDS.items() if group % 2 else ():
            patches.enter_context(mock.patch.multiple(owner, **thresholds))
        exports = [
            insitu.export(hlo, name=f"f{seed}", target=aarch64.triple, cpu=cpu, threads=threads)
            for seed, (hlo, _) in programs.items()
        ]
    call = Caller(exports, aarch64)
    for export, (seed, (hlo, expected)) in zip(exports, programs.items(), strict=True):
        assert_same(call(export, arguments_for(parse(hlo), seed)), expected, tolerance=0)


def test_every_opcode_needs_only_the_libraries_in_the_header(machine):
    """For the oldest CPU of each kind, where LLVM calls the most functions."""
    triple, exports = machine.triple or host_target().triple, {}
    for name, example in EXAMPLES.items():
        try:
            exports[name] = insitu.export(example.hlo, name=f"f_{name}", target=triple)
        except insitu.Error as error:
            assert "cannot export" in str(error)
    assert len(exports) > 0.9 * len(EXAMPLES)
    call = Caller(list(exports.values()), machine)
    for name, export in exports.items():
        expected = [x for x in map(np.asarray, EXAMPLES[name].results) if x.itemsize]
        assert_same(call(export, EXAMPLES[name].arguments), expected)


@pytest.mark.parametrize("threads", [1, 3])
def test_routines_and_math(threads, machine):
    def math(x):
        return [f(x) for f in (jnp.tanh, jnp.exp, jnp.sin, jnp.cbrt, jax.scipy.special.erf)]

    def steps(x):
        return lax.fori_loop(0, 50, lambda _, x: jnp.roll(x, 1) * 0.5 + x.mean(), x)

    x = normal(200, 160)
    cases = [
        (lambda x: x @ x.T, x),
        (jnp.fft.rfft2, x),
        (jnp.sort, x),
        (lambda x: lax.conv(x, x[..., :3, :3], (1, 1), "SAME"), normal(4, 8, 24, 24)),
        (lambda x: [x.astype(t) for t in (jnp.float16, jnp.bfloat16, jnp.int4, bool)], x),
        (math, x),
        (steps, normal(100_000)),
    ]
    exports = assert_exports_match_jax(machine, cases, threads=threads)
    assert ("-pthread" in exports[0].libraries) == (threads > 1)


def test_results_do_not_depend_on_the_threads(native):
    def fn(x):
        return x @ x.T, x.sum(), x.sum(0), jnp.fft.fft(x.ravel())

    x = normal(300, 400)
    exports = [insitu.export(fn, x, name=f"on{n}", threads=n) for n in (1, 5)]
    call = Caller(exports, native)
    assert_same(*(call(export, [x]) for export in exports), tolerance=0)


def test_every_thread_flushes_subnormals(machine):
    def tiny(x):
        return lax.fori_loop(0, 100, lambda i, total: total[::-1] + (x + i * 1e-30) * x, 0 * x)

    x = np.full(100_000, 1e-20, np.float32)
    export = insitu.export(tiny, x, target=machine.triple, threads=4)
    assert "-pthread" in export.libraries
    assert not Caller([export], machine)(export, [x])[0].any()


def test_trees_constants_and_unused_arguments(native):
    table = normal(3000)

    def fn(model, unused, key, empty):
        noise = jax.random.normal(jax.random.wrap_key_data(key), (3,))
        return {"y": model["w"] @ noise + table[::1000], "same": model["w"], "none": empty, "n": 7}

    arguments = {"w": normal(3, 3)}, normal(2), np.array([0, 5], np.uint32), normal(0, 2)
    assert_exports_match_jax(native, [(fn, *arguments), (lambda: jnp.arange(5),)])


def test_lapack_is_linked_by_its_own_names(native):
    if not native.can_link("-llapack", "-lblas"):
        pytest.skip("needs LAPACK, which .ci/run installs")

    def values(x):
        singular = lax.linalg.svd(x, compute_uv=False, algorithm=lax.linalg.SvdAlgorithm.QR)
        return jnp.linalg.eigvalsh(x @ x.T), singular

    (export,) = assert_exports_match_jax(native, [(values, normal(70, 70))])
    assert "-llapack" in export.header.read_text()
    assert "sgesvd_, ssyevd_" in export.header.read_text()
    with pytest.raises(insitu.Error, match="calls another"):
        insitu.export(values, normal(70, 70), name="ssyevd_")


def scale(x, n):
    return n * x[:n].sum(), x.at[0].set(n)


@pytest.mark.parametrize(
    ("wrap", "options"),
    [
        (lambda fn: fn, {"static_argnums": 1, "donate_argnames": "x"}),
        (lambda fn: jax.jit(fn, static_argnames="n", donate_argnums=0), {}),
        (lambda fn: insitu.jit(fn, static_argnames="n"), {"donate_argnums": 0}),
        (lambda fn: jax.jit(fn, static_argnums=1, donate_argnums=()), {"donate_argnames": "x"}),
    ],
)
def test_a_donated_argument_and_its_result_are_one_pointer(wrap, options, native):
    x = normal(500)
    export = insitu.export(wrap(scale), x, 3, **options)
    assert len(export.parameters) == 2
    assert "\n    float *x," in export.header.read_text()
    assert_same(Caller([export], native)(export, [x]), scale(jnp.asarray(x), 3))


def test_a_reference_is_updated_in_place(native):
    def bump(counts, at):
        counts[at] += 1

    export = insitu.export(bump, jax.new_ref(jnp.zeros(100)), 7)
    (counts,) = Caller([export], native)(export, [np.zeros(100), 7])
    assert np.flatnonzero(counts).tolist() == [7]


def test_functions_of_insitu_become_part_of_the_export(native):
    inner = insitu.jit(jnp.cumsum)
    with insitu.enabled():
        export = insitu.export(lambda x: inner(jax.jit(jnp.sin)(x)), normal(99), name="outer")
    got = Caller([export], native)(export, [normal(99)])
    assert_same(got, [np.sin(normal(99)).cumsum()])


def test_strict_rounding_reaches_the_passes_from_wherever_it_is_asked_for():
    def rounding_of(fn, **options):
        with mock.patch.object(exporter, "plan", wraps=exporter.plan) as plan:
            insitu.export(fn, 1.0, name="f", **options)
        return plan.call_args.args[0].attrs.get("rounding")

    strict = insitu.jit(lambda x: x * x + x, rounding="strict")
    assert rounding_of(jnp.square) is None
    assert rounding_of(jnp.square, rounding="strict") == "strict"
    assert rounding_of(strict) == rounding_of(lambda x: strict(x) + 1) == "strict"
