"""Compare random programs with the reference interpreter, and shrink those that fail."""

import argparse
import os
import pkgutil
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from fuzz.isolation import CrashError, isolated
from fuzz.shrink import shrink
from fuzz.trial import (
    InexactError,
    check_program,
    exact_program,
    expected_results,
    fault_of,
    jax_program,
    rounding_program,
    sparse_program,
)
from insitu.errors import Error

BATCH = 20  # programs in one child process
CPU_SECONDS = 20  # for one program


def _faults_in(seeds, options):
    faults = {seed: fault_of(*options.program(seed), seed, options.backend) for seed in seeds}
    return {seed: fault for seed, fault in faults.items() if fault}


def _run_batch(seeds, options):
    try:
        return isolated(_faults_in, seeds, options, cpu_seconds=CPU_SECONDS + 3 * len(seeds))
    except CrashError as crash:
        if len(seeds) == 1:
            return {seeds[0]: str(crash)}
        each = (_run_batch([seed], options) for seed in seeds)
        faults = {seed: fault for found in each for seed, fault in found.items()}
        return faults or {seeds[0]: f"{crash}, in a batch from here whose programs pass alone"}


def _kind(fault):
    return fault and fault.partition(":")[0]


def _expected_or_none(hlo, seed):
    try:
        results = expected_results(hlo, seed)
    except (InexactError, Error):
        return None
    floats = [x[np.isfinite(x)] for x in results if x.dtype.kind == "f"]
    has_rounded = "HloModule jit_" not in hlo and any((x * 1024 % 1).any() for x in floats)
    return None if has_rounded else results  # An edit can lay a `tanh` bare.


def _shrunk(seed, options):
    def fault_in(hlo):
        try:  # An edit can make a loop endless.
            expected = isolated(_expected_or_none, hlo, seed, cpu_seconds=1)
        except CrashError:
            return None
        try:
            return expected is not None and isolated(
                fault_of, hlo, expected, seed, options.backend, cpu_seconds=5
            )
        except CrashError as crash:
            return str(crash)

    hlo, _ = isolated(options.program, seed, cpu_seconds=CPU_SECONDS)
    if fault := fault_in(hlo):
        hlo = shrink(hlo, lambda text: _kind(fault_in(text)) == _kind(fault))
    return hlo, fault_in(hlo)


def _options():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="how many programs")
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument(
        "--backend",
        type=pkgutil.resolve_name,
        default="fuzz.trial:some_cpu",
        metavar="MODULE:FUNCTION",
        help="makes a back end, given a random.Random",
    )
    parser.add_argument(
        "--jax",
        dest="program",
        action="store_const",
        const=jax_program,
        default=exact_program,
        help="trace random JAX functions, with gradients and vmap",
    )
    parser.add_argument(
        "--numerical",
        dest="program",
        action="store_const",
        const=rounding_program,
        help="floats that round, judged by their error against float64",
    )
    parser.add_argument(
        "--spellings",
        dest="program",
        action="store_const",
        const=sparse_program,
        help="sparse steps in many spellings, which must also run in place",
    )
    parser.add_argument("--shrink", type=int, metavar="SEED", help="print its program, reduced")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run this HLO, with --seed")
    return parser.parse_args()


def _search(options):
    seeds = range(options.seed, options.seed + options.count)
    batches = [seeds[n : n + BATCH] for n in range(0, len(seeds), BATCH)]
    began, done, kinds = time.monotonic(), 0, Counter()
    with ProcessPoolExecutor(options.jobs) as pool:
        outcomes = pool.map(partial(_run_batch, options=options), batches)
        for batch, faults in zip(batches, outcomes, strict=True):
            done += len(batch)
            for seed, fault in faults.items():
                kinds[_kind(fault)] += 1
                print(f"seed {seed}: {fault.splitlines()[0][:200]}", flush=True)
            if time.monotonic() - began > options.seconds:
                pool.shutdown(cancel_futures=True)
                break
    for kind, count in kinds.most_common():
        print(f"{count:6} {kind}")
    print(f"{done} programs from seed {options.seed} in {time.monotonic() - began:.0f} s")
    print(f"{done - kinds.total()} passed, {kinds.total()} failed")
    return bool(kinds)


def main():
    os.environ["INSITU_CACHE"] = "off"
    os.environ.setdefault("INSITU_THREADS", "3")
    options = _options()
    if options.replay:
        hlo = options.replay.read_text()
        return check_program(
            hlo, expected_results(hlo, options.seed), options.seed, options.backend
        )
    if options.shrink is not None:
        hlo, fault = _shrunk(options.shrink, options)
        print(hlo)
        print(fault or "The program does not fail.", file=sys.stderr)
        return bool(fault)
    return _search(options)


if __name__ == "__main__":
    sys.exit(main())
