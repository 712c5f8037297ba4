"""Compiles and runs very large modules, each in a fresh process, at a tenth and at full size.

python -m benchmarks.large [SHAPE...] [--instructions 200000] [--megabytes 100]
"""

import argparse
import multiprocessing
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import insitu

OPCODES = {"add": np.add, "multiply": np.multiply, "xor": np.bitwise_xor, "subtract": np.subtract}


def module(lines, *computations):
    return "\n".join([*computations, "ENTRY main {", *lines, "}"])


def chain(count, dims):
    """Each value comes from the last and from an argument, in an order that never repeats."""
    shape, rng = f"u32{list(dims)}", np.random.default_rng(0)
    x, a, b = (rng.integers(0, 2**32, dims, np.uint32) | 1 for _ in range(3))
    lines = [f"{name} = {shape} parameter({n})" for n, name in enumerate(["v0", "a", "b"])]
    want = x
    for n, opcode in enumerate(rng.choice(list(OPCODES), count)):
        lines.append(f"v{n + 1} = {shape} {opcode}(v{n}, {'ab'[n % 2]})")
        want = OPCODES[opcode](want, (a, b)[n % 2])
    return module(lines), (x, a, b), [want]


def scalars(count):
    return chain(count, ())


def arrays(count):
    return chain(count, (4096,))


def kernels(count):
    """Each step needs a sum over the last, so none can be fused with the next."""
    add = "add { a = u32[] parameter(0)  b = u32[] parameter(1)  ROOT c = u32[] add(a, b) }"
    lines = ["zero = u32[] constant(0)", "v0 = u32[1000] parameter(0)"]
    x = want = np.arange(1000, dtype=np.uint32)
    for n in range(count // 4):
        lines += [
            f"s{n} = u32[] reduce(v{n}, zero), dimensions={{0}}, to_apply=add",
            f"b{n} = u32[1000] broadcast(s{n}), dimensions={{}}",
            f"m{n} = u32[1000] xor(b{n}, v0)",
            f"v{n + 1} = u32[1000] add(v{n}, m{n})",
        ]
        want = want + (want.sum(dtype=np.uint32) ^ x)
    return module(lines, add), (x,), [want]


def updates(count):
    """Follows links, and turns each around."""
    lines = ["v0 = s32[1000] parameter(0)", "i0 = s32[] parameter(1)", "i1 = s32[] parameter(2)"]
    x = np.random.default_rng(0).permutation(1000).astype(np.int32)
    want, last, at = x.copy(), 0, 1
    for n in range(count // 4):
        lines += [
            f"old{n} = s32[1] dynamic-slice(v{n}, i{n + 1}), dynamic_slice_sizes={{1}}",
            f"i{n + 2} = s32[] reshape(old{n})",
            f"new{n} = s32[1] reshape(i{n})",
            f"v{n + 1} = s32[1000] dynamic-update-slice(v{n}, new{n}, i{n + 1})",
        ]
        want[at], last, at = last, at, want[at]
    return module(lines), (x, np.int32(0), np.int32(1)), [want]


def loops(count):
    """Each has a body and a condition of its own."""
    lines, computations, want = ["v0 = u32[] parameter(0)"], [], 0
    for n in range(count // 7):
        computations += [
            f"test{n} {{ x = u32[] parameter(0)  end = u32[] constant({10 * n + 10})"
            "  ROOT less = pred[] compare(x, end), direction=LT }",
            f"step{n} {{ x = u32[] parameter(0)  by = u32[] constant({n % 5 + 1})"
            "  ROOT y = u32[] add(x, by) }",
        ]
        lines.append(f"v{n + 1} = u32[] while(v{n}), condition=test{n}, body=step{n}")
        while want < 10 * n + 10:
            want += n % 5 + 1
    return module(lines, *computations), (np.uint32(0),), [np.uint32(want)]


def wide_tuple(count):
    """An argument and a result for every two instructions."""
    numbers, lines = range(count // 2), []
    for n in numbers:
        lines += [f"x{n} = s32[100] parameter({n})", f"y{n} = s32[100] negate(x{n})"]
    shapes, names = ", ".join("s32[100]" for _ in numbers), ", ".join(f"y{n}" for n in numbers)
    given = np.arange(100 * len(numbers), dtype=np.int32).reshape(-1, 100)
    return module([*lines, f"ROOT all = ({shapes}) tuple({names})"]), given, -given


def constant(size):
    table = np.random.default_rng(0).standard_normal(size // 4, np.float32).round(4)
    parts = np.array_split(table, 100)
    numbers = ", ".join(", ".join(map("{:.4f}".format, part.tolist())) for part in parts)
    shape = f"f32[{table.size}]"
    lines = [f"table = {shape} constant({{{numbers}}})", f"x = {shape} parameter(0)"]
    return module([*lines, f"ROOT y = {shape} add(table, x)"]), (table,), [2 * table]


SHAPES = {x.__name__: x for x in (scalars, arrays, kernels, updates, loops, wide_tuple, constant)}


def measure(name, size):
    """The compile's CPU seconds over all threads, and the process's peak in megabytes."""
    os.environ["INSITU_CACHE"] = "off"
    insitu.compile(kernels(4)[0])
    with np.errstate(over="ignore"):
        text, arguments, want = SHAPES[name](size)
    start = time.process_time()
    executable = insitu.compile(text)
    seconds = time.process_time() - start
    assert all(map(np.array_equal, executable(*arguments), want))
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=f"of {', '.join(SHAPES)}")
    parser.add_argument("--instructions", type=int, default=200_000)
    parser.add_argument("--megabytes", type=int, default=100, help="of the constant")
    options = parser.parse_args()
    if unknown := set(options.shapes) - SHAPES.keys():
        parser.error(f"no such shape: {', '.join(unknown)}")
    print("| Module | CPU seconds | Growth | Peak MB |\n|---|--:|--:|--:|")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name in options.shapes or SHAPES:
            size = options.megabytes * 10**6 if name == "constant" else options.instructions
            small, large = pool.map(measure, [name] * 2, [size // 10, size])
            print(
                f"| {name.replace('_', ' ')} | {small[0]:.1f} → {large[0]:.1f}"
                f" | {large[0] / small[0]:.1f} | {small[1]:.0f} → {large[1]:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
