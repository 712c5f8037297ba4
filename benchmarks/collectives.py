"""Sharded programs on MPI ranks, beside JAX on as many CPU devices of one process.

python -m benchmarks.collectives [RANKS [programs] [windows] [model]]

It prints the tables of docs/collectives.md.
"""

import sys
import time
from dataclasses import replace
from itertools import count
from pathlib import Path

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import insitu
from examples import data_parallel, halo_exchange, tensor_parallel
from insitu.collectives.launch import as_rank, launch
from insitu.collectives.world import is_launched, join
from insitu.cpu.collectives import NETWORK

ROUNDS, TRIPS = 7, 1000
ROWS, INNER, COLUMNS = 8192, 1024, 256  # of the gathered product; the columns are each rank's


def small_all_reduces(mesh):
    def average(x):
        return lax.fori_loop(0, TRIPS, lambda _, v: lax.pmean(v, "ranks") + x, x)

    specs = {"in_specs": P("ranks"), "out_specs": P("ranks"), "check_vma": False}
    return jax.shard_map(average, mesh=mesh, **specs), (np.ones(16 * mesh.size, np.float32),)


def gathered_product(mesh):
    specs = {"in_specs": (P("ranks"), P(None, "ranks")), "out_specs": P(None, "ranks")}
    fn = jax.shard_map(lambda x, w: lax.all_gather(x, "ranks", tiled=True) @ w, mesh=mesh, **specs)
    return fn, (
        np.ones((ROWS, INNER), np.float32),
        np.ones((INNER, COLUMNS * mesh.size), np.float32),
    )


def ring(mesh, elements, trips):
    pairs = [(n, (n + 1) % mesh.size) for n in range(mesh.size)]

    def circle(x):
        return lax.fori_loop(0, trips, lambda _, v: lax.ppermute(v, "ranks", pairs), x)

    fn = jax.shard_map(circle, mesh=mesh, in_specs=P("ranks"), out_specs=P("ranks"))
    return fn, (np.ones(elements * mesh.size, np.float32),)


def say(text):
    if join().rank == 0:
        print(text, flush=True)


def row(*cells):
    say(f"| {' | '.join(map(str, cells))} |")


def heading(*names):
    say("")
    row(*names)
    say("|---|" + "--:|" * (len(names) - 1))


def best_times(*runs):
    """In turn. Ranks that have finished sleep, so that a run on rank 0 alone has every core."""

    def once(run):
        time.sleep(0.01)
        join().communicator.Barrier()
        start = time.perf_counter()
        run()
        seconds, everyone = time.perf_counter() - start, join().communicator.Ibarrier()
        while not everyone.Test():
            time.sleep(0.02)
        return seconds

    return np.min([[once(run) for run in runs] for _ in range(ROUNDS)], axis=0)


def on_ranks(fn, arguments, **options):
    """A call on arrays that are already sharded, as those that JAX's is given."""
    shardings = jax.jit(fn).lower(*arguments).compile().input_shardings[0]

    def shard(x, sharding):
        index = insitu.distributed.Shard(x, sharding, x.shape).index
        return insitu.distributed.Shard(np.ascontiguousarray(x[index]), sharding, x.shape)

    jitted, mine = insitu.jit(fn, **options), jax.tree.map(shard, arguments, shardings)
    return lambda: jitted(*mine)


def on_xla(fn, arguments):
    """On rank 0."""
    compiled = jax.jit(fn).lower(*arguments).compile()
    given = jax.device_put(arguments, compiled.input_shardings[0])
    return lambda: join().rank or jax.block_until_ready(compiled(*given))


def programs(mesh):
    builders = {f"{TRIPS:,} all-reduces of 64 bytes in a loop": small_all_reduces}
    for example in (data_parallel, tensor_parallel, halo_exchange):
        builders[f"`{Path(example.__file__).name}`"] = example.program
    heading("Program", "insitu, ms", "JAX, ms", "Ratio")
    for name, build in builders.items():
        theirs, ours = best_times(on_xla(*build(mesh)), on_ranks(*build(mesh))) * 1e3
        row(name, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.1f}")


def windows(mesh):
    (fn, arguments), modes = gathered_product(mesh), ("off", "on")
    times = best_times(*(on_ranks(fn, arguments, collective_matmul=mode) for mode in modes))
    reports = (insitu.explain(insitu.jit(fn, collective_matmul=x), *arguments) for x in modes)
    scratch = [report.temp_bytes / 2**20 for report in reports]
    heading("Ranks", "Plain, ms", "Windowed, ms", "Plain scratch, MiB", "Windowed, MiB", "Share")
    figures = (f"{x:.1f}" for x in (*times * 1e3, *scratch))
    row(mesh.size, *figures, f"{scratch[1] / scratch[0]:.2f}")


def measured_network(mesh):
    one_rank = insitu.jit(lambda x, w: x @ w)
    x, w = (jax.numpy.ones(shape) for shape in ((1024, INNER), (INNER, COLUMNS)))
    rings = [on_ranks(*ring(mesh, *sizes)) for sizes in ((1, TRIPS), (2**20, 20))]
    short, long, product = best_times(*rings, lambda: one_rank(x, w).block_until_ready())
    figures = {"latency": short / TRIPS, "bandwidth": 20 * 2**22 / long}
    return replace(NETWORK, **figures, flops=2 * x.size * COLUMNS / product)


def saving(network, rows, ranks):
    """The share of a gathered product's time that windows would save."""
    work, moved = 2 * rows * INNER * COLUMNS, 4 * rows * INNER * (ranks - 1) / ranks
    plain = work / network.flops + moved / network.bandwidth + np.log2(ranks) * network.latency
    return network.windowing_gain(ranks, moved, work, repeated=4 * INNER * COLUMNS) / plain


def model(mesh):
    network, counts = measured_network(mesh), (8, 32, 128, 1024)
    heading("Latency, µs", "Between ranks, GB/s", "Product on one rank, GFLOP/s")
    figures = network.latency * 1e6, network.bandwidth / 1e9, network.flops / 1e9
    row(*(f"{x:.1f}" for x in figures))
    heading("Rows gathered", *(f"{ranks:,} ranks" for ranks in counts))
    for rows in (2**10, 2**13, 2**16, 2**19):
        row(f"{rows:,}", *(f"{saving(network, rows, ranks):.0%}" for ranks in counts))
    least = (
        next(n for n in count(ranks, ranks) if saving(network, n, ranks) > 0) for ranks in counts
    )
    row("Windows pay from", *(f"{rows:,} rows" for rows in least))


PARTS = {"programs": programs, "windows": windows, "model": model}

if __name__ == "__main__":
    if not is_launched():
        ranks = int(sys.argv[1]) if sys.argv[1:] else 2
        sys.exit(launch(ranks, [sys.executable, "-m", "benchmarks.collectives", *sys.argv[1:]]))
    insitu.distributed.initialize()
    with as_rank(join().rank):
        for part in sys.argv[2:] or PARTS:
            PARTS[part](Mesh(jax.devices(), "ranks"))
