"""Matrix products and convolutions beside OpenBLAS and XLA.

    python -m benchmarks.products [--threads N] [--dtype float64] [CASE ...]

A case is MxKxN, then optionally nn, nt, tn or tt for the operands that are stored transposed,
or the name of a convolution. Small ones repeat inside one call, so that calls cost nothing.
"""

import argparse
import os
from functools import partial

from insitu.cli.timing import best_times

SQUARES = [f"{n}x{n}x{n}" for n in (16, 32, 64, 128, 256, 512, 1024, 2048)]
TRANSPOSED = [f"{n}x{n}x{n}{form}" for n in (64, 512) for form in ("nt", "tn", "tt")]
SKINNY = """
    4x32x128 4x128x32nt 32x4x128tn 128x128x1 1x128x128 2048x2048x1 1x2048x2048 8x1024x1024
    8x1024x1024nt 4096x256x10 1024x16x1024 16x65536x16tn 100x100x100 333x777x555
"""
# The image, the kernel, the layouts, the stride and the groups.
CONVOLUTIONS = {
    "first": ((8, 64, 64, 3), (3, 3, 3, 32), ("NHWC", "HWIO", "NHWC"), 1, 1),
    "middle": ((8, 28, 28, 64), (3, 3, 64, 64), ("NHWC", "HWIO", "NHWC"), 1, 1),
    "last": ((8, 7, 7, 256), (3, 3, 256, 256), ("NHWC", "HWIO", "NHWC"), 1, 1),
    "strided": ((8, 32, 32, 32), (3, 3, 32, 64), ("NHWC", "HWIO", "NHWC"), 2, 1),
    "planar": ((8, 32, 32, 32), (32, 32, 3, 3), ("NCHW", "OIHW", "NCHW"), 1, 1),
    "depthwise": ((8, 32, 32, 64), (3, 3, 1, 64), ("NHWC", "HWIO", "NHWC"), 1, 64),
    "blur": ((1, 1, 512, 512), (1, 1, 5, 5), ("NCHW", "OIHW", "NCHW"), 1, 1),
}
CASES = [*SQUARES, *TRANSPOSED, *SKINNY.split(), *CONVOLUTIONS]
CASES += [f"{name}-gradient" for name in ("middle", "strided", "planar")]
FLOPS_PER_CALL = 10**8
SETTLING_SECONDS = 0.12  # for OpenBLAS's threads to stop spinning


def compiled(fn, *arrays):
    """Runs under insitu, then under XLA."""
    import jax

    import insitu
    from benchmarks.rivals import finished

    arrays = [jax.numpy.array(x) for x in arrays]
    rivals = (jit(fn) for jit in (insitu.jit, jax.jit))
    return [finished(run, arrays) for run in rivals]


def product_runs(case, random):
    import numpy as np
    from jax import lax

    sizes = case.rstrip("nt")
    (m, k, n), form = map(int, sizes.split("x")), case[len(sizes) :] or "nn"
    a, b = (
        random((k, m) if form[0] == "t" else (m, k)),
        random((n, k) if form[1] == "t" else (k, n)),
    )
    repeats = max(1, min(FLOPS_PER_CALL // (2 * m * k * n), 2000)) if a.size + b.size < 2**18 else 1

    def oriented(a, b):
        return (x.T if letter == "t" else x for x, letter in zip((a, b), form, strict=True))

    def once(a, b):
        return lax.dot(*oriented(a, b))

    def step(_, state):
        """Each product changes both operands, so that nothing can leave the loop."""
        a, b, c = state
        a, b = (x.at[0, -1].set(c[0, 0] * 1e-3) for x in (a, b))
        return a, b, once(a, b)

    def repeated(a, b):
        return lax.fori_loop(0, repeats, step, (a, b, lax.full((m, n), 0, a.dtype)))[2]

    x, y = (np.broadcast_to(x, (repeats, *x.shape)) for x in oriented(a, b))
    out = np.lib.stride_tricks.as_strided(c := random((m, n)), (repeats, m, n), (0, *c.strides))
    runs = compiled(repeated if repeats > 1 else once, a, b)
    return 2 * m * k * n * repeats, [*runs, partial(np.matmul, x, y, out=out)]


def convolution_runs(case, random):
    import jax

    name, _, gradient = case.partition("-")
    image, kernel, layouts, stride, groups = CONVOLUTIONS[name]
    convolve = partial(
        jax.lax.conv_general_dilated,
        window_strides=(stride, stride),
        padding="SAME",
        dimension_numbers=layouts,
        feature_group_count=groups,
    )
    x, w = random(image), random(kernel)
    result = jax.eval_shape(convolve, x, w)
    flops = 2 * result.size * w.size // kernel[layouts[1].index("O")]
    if not gradient:
        return flops, compiled(convolve, x, w)
    runs = compiled(lambda x, w, g: jax.vjp(convolve, x, w)[1](g), x, w, random(result.shape))
    return 2 * flops, runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    options = parser.parse_args()
    if options.threads:  # Each library counts the CPUs when it is imported.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    import jax
    import numpy as np

    jax.config.update("jax_enable_x64", True)
    random = partial(np.random.default_rng(0).standard_normal, dtype=options.dtype)
    print(f"{'GFLOP/s':<18}{'insitu':>9}{'XLA':>9}{'OpenBLAS':>9}{'ratio':>8}")
    for case in options.cases:
        flops, runs = (product_runs if case[0].isdigit() else convolution_runs)(case, random)
        times = best_times(*runs, settle=SETTLING_SECONDS if options.threads != 1 else 0)
        rates = "".join(f"{flops / seconds / 1e9:9.1f}" for seconds in times)
        print(f"{case:<18}{rates:<27}{min(times[1:]) / times[0]:8.2f}", flush=True)


if __name__ == "__main__":
    main()
