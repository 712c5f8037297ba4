"""What insitu costs a process, apart from the work of its programs.

python -m benchmarks.process [call] [start] [cache] [interrupt] [memory] [--scale 0.1]
"""

import argparse
import gc
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import insitu
from benchmarks.programs import WORKLOADS
from insitu.cli.timing import best_times, timed

CALLS_PER_TIMING = 100
COMPILES, CALLS = 2_000, 1_000_000


def call(_):
    x = jnp.ones(3)

    def calls(jit):
        fn = jit(lambda x: x + 1)
        fn(x)
        return lambda: [fn(x).block_until_ready() for _ in range(CALLS_PER_TIMING)]

    xla, ours = (t / CALLS_PER_TIMING * 1e6 for t in best_times(calls(jax.jit), calls(insitu.jit)))
    print(f"a trivial call: jax.jit {xla:.1f} us, insitu.jit {ours:.1f} us, {ours / xla:.2f} times")


def start(_):
    for arguments in (["-c", "import insitu"], ["-m", "insitu", "--help"]):
        command = [sys.executable, *arguments]
        seconds = min(timed(subprocess.check_output, command)[0] for _ in range(5))
        print(f"python {' '.join(arguments)}: {seconds:.3f} s")


def cache(_):
    workload = WORKLOADS["mlp_train_step"]
    fn, arguments = workload.build(1)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["INSITU_CACHE"] = folder
        cold, warm = (timed(insitu.jit(lambda *a: fn(*a)), *arguments)[0] for _ in range(2))
    os.environ["INSITU_CACHE"] = "off"
    print(f"first call of {workload.name}: {cold:.3f} s cold, {warm:.3f} s from the cache")


def interrupt(_):
    endless = insitu.jit(lambda x: jax.lax.while_loop(lambda x: x == x, jnp.sin, x))
    endless(np.float32("nan"))
    delays, sent = [], []

    def press():
        sent.append(time.perf_counter())
        os.kill(os.getpid(), signal.SIGINT)

    for wait in np.linspace(0.05, 0.25, 10):
        threading.Timer(wait, press).start()
        try:
            endless(np.float32(1))
        except KeyboardInterrupt:
            delays.append(time.perf_counter() - sent[-1])
    print(f"Ctrl-C stops an endless loop after {max(delays):.2f} s at most")


def memory(scale):
    def resident():
        gc.collect()
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    def growth(step, count):
        """Over `count` steps, after a tenth as many to fill the caches."""
        for n in range(count // 10):
            step(n)
        before = resident()
        for n in range(count):
            step(n)
        return (resident() - before) / 2**20

    x, compiles, calls = jnp.ones(100), int(COMPILES * scale), int(CALLS * scale)
    for name, jit in (("jax.jit", jax.jit), ("insitu.jit", insitu.jit)):
        fn = jit(lambda x: x + 1)
        compiling = growth(lambda n, jit=jit: jit(lambda x: x * n)(x), compiles)
        calling = growth(lambda _, fn=fn: fn(x), calls)
        print(
            f"{name} grows by {compiling:.1f} MiB over {compiles:,} compiles"
            f" and by {calling:.1f} MiB over {calls:,} calls"
        )


PARTS = {part.__name__: part for part in (call, start, cache, interrupt, memory)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--scale", type=float, default=1, help="of the counts for `memory`")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"no such part: {', '.join(unknown)}")
    os.environ["INSITU_CACHE"] = "off"
    insitu.jit(lambda x: x + 1)(1.0)
    for name in options.parts or PARTS:
        PARTS[name](options.scale)


if __name__ == "__main__":
    main()
