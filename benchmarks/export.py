"""Exports programs, calls them from C, and checks them against jax.jit.

python -m benchmarks.export [NAME | GROUP]... [--no-timing]

Each runs on this machine, where it is timed beside insitu.jit on one thread, and on AArch64 under
qemu. The ratio is insitu.jit's time over the export's, so above 1 the export is faster.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import jax

import insitu
from benchmarks.from_c import AARCH64, NATIVE, Caller
from benchmarks.programs import WORKLOADS
from benchmarks.rivals import check, finished
from insitu.cli.timing import ROUND_SECONDS, ROUNDS, SETTLE_SECONDS, best_times

DEFAULT_GROUPS = ["loops", "inplace"]


def checked(workload, fn, arguments, want, machine, folder):
    """The export, and the C program that calls it."""
    export = insitu.export(fn, *arguments, name="program", output=folder, target=machine.triple)
    caller = Caller([export], machine)
    check(caller(export, jax.tree.leaves(arguments)), want, workload)
    return export, caller


def times(fn, arguments, export, caller):
    """Of insitu.jit and of the export, which take turns."""
    jitted, leaves, rounds = finished(insitu.jit(fn), arguments), jax.tree.leaves(arguments), []
    jitted()
    for _ in range(ROUNDS):
        (ours,) = best_times(jitted, rounds=1)
        time.sleep(SETTLE_SECONDS)
        rounds.append((ours, caller.least_seconds(export, leaves, ROUND_SECONDS)))
    return [min(seconds) for seconds in zip(*rounds, strict=True)]


def measure(workload, is_timed):
    """The bytes of the object, and perhaps the two times."""
    jax.config.update("jax_enable_x64", workload.x64)
    fn, arguments = workload.build(1)
    arguments = jax.device_put(arguments)
    want = jax.jit(fn)(*arguments)
    with tempfile.TemporaryDirectory() as folder:
        checked(workload, fn, arguments, want, AARCH64, Path(folder, "aarch64"))
        export, caller = checked(workload, fn, arguments, want, NATIVE, Path(folder, "native"))
        return export.object.stat().st_size, is_timed and times(fn, arguments, export, caller)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=DEFAULT_GROUPS, help="programs or groups")
    parser.add_argument("--no-timing", action="store_true", help="only check the results")
    options = parser.parse_args()
    wanted = set(options.names)
    if unknown := wanted - WORKLOADS.keys() - {w.group for w in WORKLOADS.values()}:
        parser.error(f"no such program or group: {', '.join(sorted(unknown))}")
    if missing := NATIVE.missing_tools + AARCH64.missing_tools:
        parser.error(f"this needs {' and '.join(missing)}")
    os.environ["INSITU_THREADS"] = "1"
    print("| Program | Object KiB | insitu.jit ms | Export ms | Ratio |\n|---|--:|--:|--:|--:|")
    chosen, ratios = [w for w in WORKLOADS.values() if wanted & {w.name, w.group}], []
    for workload in chosen:
        size, seconds = measure(workload, not options.no_timing)
        figures = "| |"
        if seconds:
            ratios.append(seconds[0] / seconds[1])
            figures = f"{1e3 * seconds[0]:.3f} | {1e3 * seconds[1]:.3f} | {ratios[-1]:.2f}"
        print(f"| `{workload.name}` | {size / 1024:.0f} | {figures} |", flush=True)
    print(f"\nAll {len(chosen)} match jax.jit, here and on AArch64.")
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"The ratios are {min(ratios):.2f} to {max(ratios):.2f}, geometric mean {mean:.2f}.")


if __name__ == "__main__":
    main()
