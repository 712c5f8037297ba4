"""One program under both compilers."""

from dataclasses import dataclass

import jax
import numpy as np

import insitu
from benchmarks.programs import WORKLOADS
from insitu.cli.timing import best_times, timed

# It cures some of XLA's copies in loops, so the faster of the two settings is the one to beat.
REGION_ANALYSIS = {"xla_cpu_copy_insertion_use_region_analysis": True}
NEGLIGIBLE_BYTES = 64 * 1024


@dataclass(frozen=True)
class Measurement:
    """Each pair is XLA's figure, then insitu's."""

    run: tuple[float, float]
    compile: tuple[float, float]
    scratch: tuple[int, int]
    loop_copies: int

    @property
    def ratios(self):
        scratch = [max(size, NEGLIGIBLE_BYTES) for size in self.scratch]
        return tuple(theirs / ours for theirs, ours in (self.run, self.compile, scratch))


def check(got, want, workload):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        if np.issubdtype(theirs.dtype, np.inexact):
            np.testing.assert_allclose(ours, theirs, workload.rtol, workload.atol)
        else:
            np.testing.assert_array_equal(ours, theirs)


def finished(function, arguments):
    """A call that returns once the results are ready."""
    return lambda: jax.block_until_ready(function(*arguments))


def measure(name, scale):
    workload = WORKLOADS[name]
    jax.config.update("jax_enable_x64", workload.x64)
    fn, arguments = workload.build(scale)
    arguments = jax.device_put(arguments)
    for jit in (jax.jit, insitu.jit):  # Neither start-up nor a library's first trace is compiling.
        jit(lambda x: x + 1)(np.ones(3, np.float32))
    jax.jit(lambda *xs: fn(*xs)).lower(*arguments)
    xla, ours = jax.jit(lambda *xs: fn(*xs)), insitu.jit(lambda *xs: fn(*xs))
    tuned = jax.jit(lambda *xs: fn(*xs), compiler_options=REGION_ANALYSIS)
    runs = [finished(function, arguments) for function in (xla, tuned, ours)]
    (xla_first, want), _, (our_first, got) = map(timed, runs)
    check(got, want, workload)
    xla_run, tuned_run, our_run = best_times(*runs)
    report, analysis = (
        insitu.explain(fn, *arguments),
        xla.lower(*arguments).compile().memory_analysis(),
    )
    return Measurement(
        (min(xla_run, tuned_run), our_run),
        (xla_first - xla_run, our_first - our_run),
        (analysis.temp_size_in_bytes, report.temp_bytes),
        sum(copy.in_loop for copy in report.copies),
    )
