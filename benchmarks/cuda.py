"""Times `insitu.jit` beside `jax.jit` on a GPU: python -m benchmarks.cuda [NAME | GROUP]...

XLA runs twice: with its defaults, and with its while loops in command buffers. A time is the least
of several calls, each from dispatch until the results are ready, with the arguments on the GPU.
Results are checked against `jax.jit` on the CPU, because XLA's GPU products round to TF32.
"""

import argparse
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax

import insitu
from benchmarks.programs import CORE, WORKLOADS
from benchmarks.rivals import check, finished
from insitu.cli.timing import best_times

LOOPS_IN_GRAPHS = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE",
    "xla_gpu_graph_min_graph_size": 1,
}


@dataclass
class Prepared:
    arguments: tuple
    expected: object
    sides: list  # compiled by XLA, by XLA with loops in graphs, and by insitu


def prepare(workload):
    with jax.enable_x64(workload.x64):
        fn, host_arguments = workload.build(1)
        expected = jax.jit(fn)(*jax.device_put(host_arguments, jax.devices("cpu")[0]))
        arguments = jax.device_put(host_arguments, jax.devices("cuda")[0])
        sides = [jax.jit(fn), jax.jit(fn, compiler_options=LOOPS_IN_GRAPHS), insitu.jit(fn)]
        for side in sides:
            side.lower(*arguments).compile()
        return Prepared(arguments, expected, sides)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="workloads or groups; by default the core ones")
    parser.add_argument("--rounds", type=int, default=3, help="how often each side takes a turn")
    options = parser.parse_args()
    names = set(options.names or CORE)
    if unknown := names - {name for w in WORKLOADS.values() for name in (w.name, w.group)}:
        parser.error(f"no such workload or group: {', '.join(sorted(unknown))}")
    if jax.default_backend() != "gpu":
        parser.error("JAX sees no GPU")
    chosen = [
        w for w in WORKLOADS.values() if w.name in names or (w.name in CORE and w.group in names)
    ]
    with ThreadPoolExecutor(8) as pool:
        everything = list(pool.map(prepare, chosen))
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}\n")
    print("| Workload | XLA ms | XLA with graphs ms | insitu ms | Speed | Beside graphs |")
    print("|---|--:|--:|--:|--:|--:|")
    speeds, wrong = {}, []
    for workload, prepared in zip(chosen, everything, strict=True):
        runs = [finished(side, prepared.arguments) for side in prepared.sides]
        with jax.enable_x64(workload.x64):
            try:
                check([run() for run in runs][-1], prepared.expected, workload)
            except AssertionError as error:
                wrong.append(f"{workload.name} is wrong: {error}")
            times = best_times(*runs, rounds=options.rounds)
        ratios = times[0] / times[2], times[1] / times[2]
        speeds.setdefault(workload.group, []).append(ratios)
        cells = [*(f"{1e3 * each:.3f}" for each in times), *(f"{each:.2f}" for each in ratios)]
        print(f"| `{workload.name}` | {' | '.join(cells)} |", flush=True)
    for group, ratios in speeds.items():
        means = (statistics.geometric_mean(column) for column in zip(*ratios, strict=True))
        print(f"| **{group}**, geometric mean | | | | {' | '.join(f'{x:.2f}' for x in means)} |")
    if wrong:
        sys.exit("\n".join(wrong))


if __name__ == "__main__":
    main()
