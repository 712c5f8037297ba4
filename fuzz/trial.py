"""Compiles and runs one program, and compares the result with the reference interpreter's."""

import math
import traceback
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from random import Random
from unittest import mock

import numpy as np

from fuzz.hostile import HostileBackend, fenced, fenced_arena
from fuzz.judge import judge
from fuzz.numerical import hard_values, is_numerical, numerical_program
from fuzz.programs import random_program
from fuzz.spellings import is_spelling, spelling_arguments, spelling_program
from insitu.analysis import remaking
from insitu.analysis.loops import has_bodies
from insitu.cpu import (
    concurrency,
    effort,
    loops,
    pairs,
    recorder,
    row_groups,
    scatters,
    sweeps,
    transposes,
)
from insitu.cpu.backend import CpuBackend
from insitu.cpu.native import host_target
from insitu.executable import Executable
from insitu.hlo import parse, verify
from insitu.machine import Caches
from insitu.passes import tables, tiling
from insitu.passes.tiling import masks, sizes
from insitu.reference import interpret, interpreter

EXACT_UP_TO = 2**20  # leaves room below 2**24 for sums taken in another order
TRACED_TOLERANCE = 1e-3  # relative to an array's largest element
LARGER_TABLE = 64
BEFORE_OWN_BODIES = {"verify", "normalise_collectives"}  # Later passes edit bodies in place.
# With these, small programs get the threads, the loops and the arena that huge ones do.
LOW_THRESHOLDS = {
    loops: {"MIN_WINDOW_PART_BYTES": 1, "MIN_CHAIN": 1, "MIN_HOT_CYCLES": 0},
    concurrency: {"MIN_BYTES": 0},
    row_groups: {"TERMS": range(2, 257)},
    pairs: {"MIN_REPEATS": 1},
    scatters: {"DELAY": 0.1},
    sweeps: {"MIN_ROW_BYTES": 1, "MIN_ROWS": 2, "MIN_CACHEFULS": 0, "TOTALS_BYTES": 128},
    transposes: {"STAGED_RUN_BYTES": (64, 32)},
    tables: {"MIN_TRIPS": 1, "MIN_ELEMENTS": 2},
    remaking: {"MIN_ELEMENTS": 1},
    effort: {"CALL_ALLOWANCE": -math.inf, "QUICK_SHARE": 0},
    recorder: {"STACK_ARENA_BYTES": 0},
}


class InexactError(Exception):
    """A float grew so large that the order of operations could matter."""


def some_cpu(rng):
    """This machine, planned for vectors of any width. LLVM splits those that are too wide."""
    width, registers = rng.choice([(16, 32), (32, 16), (32, 16), (64, 32), (64, 32)])
    caches = rng.choice([Caches(), Caches(), Caches(16 * 1024, 64 * 1024, 1)])
    target = replace(host_target(), vector_bytes=width, vector_registers=registers, caches=caches)
    return CpuBackend(replace(target, task_cycles=20) if rng.random() < 1 / 3 else target)


def arguments_for(module, seed):
    """Small integers, some of which are bad indices. Some seeds add an infinity or a NaN."""
    rng = np.random.default_rng(seed)
    if is_spelling(module):
        return spelling_arguments(module, rng)
    if is_numerical(module):
        return [
            hard_values(p.name.partition(".")[0], p.shape, rng) for p in module.entry.parameters
        ]
    arguments = [
        np.asarray(rng.integers(-3, 9, shape.dims)).astype(shape.dtype.numpy)
        for shape in module.argument_shapes
    ]
    if rng.random() < 0.12 and not is_traced(module):
        for array in arguments:
            if array.dtype.kind == "f" and array.size:
                array.flat[rng.integers(array.size)] = rng.choice([np.inf, -np.inf, np.nan, 0])
    return arguments


def is_traced(module):
    """Whether JAX made the program, in which case its floats round."""
    return module.name.startswith("jit_")


@contextmanager
def _refusing_inexact_floats():
    evaluate = interpreter.evaluate

    def watched(inst, operands):
        result = evaluate(inst, operands)
        if inst.opcode in ("multiply", "dot") and _may_mask_a_nan(*operands):
            raise InexactError(inst.name)
        if inst.shape.dtype.is_float and inst.shape.size and inst.opcode in _GROWING:
            if float(np.abs(result).max(initial=0, where=np.isfinite(result))) > EXACT_UP_TO:
                raise InexactError(inst.name)
        return result

    with mock.patch.object(interpreter, "evaluate", watched):
        yield


_GROWING = {"add", "subtract", "multiply", "dot", "convolution", "convert"}


def _may_mask_a_nan(x, y):
    """A product with a converted predicate is a select, which the interpreter cannot see."""
    pairs = ((x, y), (y, x)) if x.dtype.kind == y.dtype.kind == "f" else ()
    return any(
        not np.isfinite(other).all() and np.isin(mask, (0, 1)).all() for mask, other in pairs
    )


def expected_results(hlo, seed):
    """Nothing is expected of a numerical program in advance."""
    if is_numerical(module := parse(hlo)):
        return ()
    with nullcontext() if is_spelling(module) else _refusing_inexact_floats():
        return interpret(module, *arguments_for(module, seed))


def exact_program(seed):
    """The seed's program and its results. If its floats would round, it is made of integers."""
    try:
        return (hlo := random_program(seed)), expected_results(hlo, seed)
    except InexactError:
        return (hlo := random_program(seed, floats=False)), expected_results(hlo, seed)


def jax_program(seed):
    """As `exact_program`, but traced from a random JAX function."""
    from fuzz.traced import traced_program

    module = parse(hlo := traced_program(seed))
    return hlo, interpret(module, *arguments_for(module, seed))


def rounding_program(seed):
    """As `exact_program`, but with floats that round."""
    return numerical_program(seed), ()


@contextmanager
def tiling_at_any_cost(backend, tile_bytes):
    backend.fusion_limits = replace(backend.fusion_limits, tile_bytes=tile_bytes)
    with (
        mock.patch.multiple(sizes, MAX_OVERHEAD=math.inf, MAX_KEPT=math.inf),
        mock.patch.multiple(masks, MIN_COLUMNS=4, MIN_COLUMNS_PER_ROW=0.01, LANES=2, MAX_WHOLE=9),
        mock.patch.multiple(tiling, UNCACHED_TILES=-math.inf),
    ):
        yield


def _largest_bytes(module):
    shapes = (x.shape for each in module.computations for x in each.instructions)
    return max(shape.bytes for shape in shapes if not shape.is_tuple)


def sparse_program(seed):
    """As `exact_program`, but a loop that has to run in place."""
    return (hlo := spelling_program(seed)), expected_results(hlo, seed)


def check_program(hlo, expected, seed, make_backend=some_cpu):
    """Raises if the compiled program is wrong. The seed picks the arguments and the conditions."""
    rng, module = Random(seed), parse(hlo)
    arguments = arguments_for(module, seed)
    tolerance = TRACED_TOLERANCE if is_traced(module) else 0
    backend = HostileBackend(make_backend(rng), rng)
    if is_strict := is_numerical(module) and rng.random() < 0.15:
        module.attrs["rounding"] = "strict"
    with ExitStack() as patches:
        for owner, thresholds in LOW_THRESHOLDS.items():
            if rng.random() < 1 / 3:
                patches.enter_context(mock.patch.multiple(owner, **thresholds))
        if rng.random() < 1 / 3:
            tile_bytes = max(_largest_bytes(module) // rng.choice([8, 20, 60]), 32)
            patches.enter_context(tiling_at_any_cost(backend.backend, tile_bytes))
        is_light = is_numerical(module) or is_spelling(module)  # Verifying would be a third of it.
        is_watched = not is_light or rng.random() < 0.2
        executable = Executable(module, backend, _check_pass if is_watched else None)
    if is_spelling(module):
        _require(_whole_array_work(executable.report, module) and _work_at_scale(hlo, seed))
    if rng.random() < 0.1:  # No plan should be beyond explaining.
        executable.report.html()
    given = [fenced(argument) for argument in arguments]
    with fenced_arena(executable.program.arena.size):
        results = executable(*given)
    if is_numerical(module):
        _require(judge(parse(hlo), arguments, results, is_strict))
    else:
        for number, (got, want) in enumerate(zip(results, expected, strict=True)):
            _compare(f"wrong result: output {number}", np.asarray(got), want, tolerance)
    for number in set(range(len(given))) - executable.aliases.keys():
        _compare(f"changed argument: number {number}", given[number], arguments[number])


def _whole_array_work(report, module):
    found = [*report.whole_array_work, *(x for x in report.copies if not x.frequency.in_fallback)]
    whole = [x for x in found if x.bytes * 8 > module.argument_shapes[0].bytes]
    return whole and f"whole-array work: {whole[0].headline}. {whole[0].reason}"


def _work_at_scale(hlo, seed):
    """A step with many windows may cover much of a small table, but does not grow with it."""
    is_generated = hlo == spelling_program(seed)
    module = parse(spelling_program(seed, LARGER_TABLE) if is_generated else hlo)
    return _whole_array_work(Executable(module, CpuBackend()).report, module)


def _check_pass(name, module):
    verify(module)
    controls = [inst for c in module.computations for inst in c.instructions if has_bodies(inst)]
    bodies = [body for inst in controls for body in inst.called]
    if name not in BEFORE_OWN_BODIES and len(set(bodies)) < len(bodies):
        raise AssertionError(f"{name} left a body that two loops or branches share")


def _require(fault):
    if fault:
        raise AssertionError(fault)


def _compare(what, got, want, tolerance=0):
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        raise AssertionError(f"{what} is {got.dtype}{got.shape}, not {want.dtype}{want.shape}")
    agree = (got == want) | ((got != got) & (want != want))
    if tolerance and want.dtype.kind == "f":
        agree |= np.abs(got - want) <= tolerance * np.abs(want).max(initial=0.01)
    if len(wrong := np.argwhere(~agree)):
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{what} differs in {len(wrong)} places; {at}: {got[at]}, not {want[at]}"
        )


def fault_of(hlo, expected, seed, make_backend):
    """What goes wrong, or None. The text before its first colon says which kind of fault it is."""
    try:
        check_program(hlo, expected, seed, make_backend)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        if frame.name in (_compare.__name__, _require.__name__):
            return str(error)
        return f"{type(error).__name__} in {Path(frame.filename).stem}.{frame.name}: {error}"
    return None
