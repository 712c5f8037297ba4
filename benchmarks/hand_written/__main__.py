"""The core loops, written by hand in Numba: python -m benchmarks.hand_written

They allocate nothing inside their loops, and may fuse and reassociate as insitu does. Each is
checked against JAX. The ratio is Numba's time over insitu's.
"""

import statistics

import jax
import numpy as np

import insitu
from benchmarks.hand_written import in_place, loops
from benchmarks.programs import CORE
from benchmarks.rivals import check, finished
from insitu.cli.timing import best_times


def compare(workload):
    with jax.enable_x64(workload.x64):
        fn, arguments = workload.build(1)
        by_hand = getattr(loops if workload.group == "loops" else in_place, workload.name)
        leaves = [np.asarray(x) for x in jax.tree.leaves(arguments)]
        check(by_hand(*leaves), jax.jit(fn)(*arguments), workload)
        ours = finished(insitu.jit(fn), jax.device_put(arguments))
        ours()
        numba_time, our_time = best_times(lambda: by_hand(*leaves), ours)
    ratio = numba_time / our_time
    print(f"| `{workload.name}` | {1e3 * numba_time:.3f} | {1e3 * our_time:.3f} | {ratio:.2f} |")
    return ratio


if __name__ == "__main__":
    print("| Program | Numba ms | insitu ms | Ratio |\n|---|--:|--:|--:|")
    ratios = [compare(w) for w in CORE.values() if w.group in ("loops", "inplace")]
    print(f"| geometric mean | | | {statistics.geometric_mean(ratios):.2f} |")
