"""Checks and times insitu.jit beside jax.jit: python -m benchmarks [NAME | GROUP]...

Every ratio is XLA's figure over insitu's, so above 1 is better. Each program runs in a process of
its own, with the compile cache off.
"""

import argparse
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from benchmarks.chart import speed_chart
from benchmarks.programs import CORE, WORKLOADS
from benchmarks.rivals import Measurement, measure


@dataclass(frozen=True)
class Row:
    name: str
    group: str
    measured: Measurement


def summary(rows):
    for group in dict.fromkeys(row.group for row in rows):
        ratios = [row.measured.ratios for row in rows if row.group == group]
        speed, compiling, memory = map(statistics.geometric_mean, zip(*ratios, strict=True))
        median, worst = statistics.median(x[0] for x in ratios), min(ratios)[0]
        figures = " | ".join(f"{x:.2f}" for x in (speed, median, worst, compiling, memory))
        yield f"| {group} | {len(ratios)} | {figures} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="programs or groups; all by default")
    parser.add_argument("--core", action="store_true", help="only the 24 core programs")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the necessary work")
    parser.add_argument("--chart", type=Path, help="also draw the speeds in this SVG file")
    options = parser.parse_args()
    table, wanted = CORE if options.core else WORKLOADS, set(options.names)
    if unknown := wanted - table.keys() - {w.group for w in table.values()}:
        parser.error(f"no such program or group: {', '.join(sorted(unknown))}")
    os.environ["INSITU_CACHE"] = "off"
    print("| Group | Program | XLA ms | insitu ms | Speed | Compile | Memory | Loop copies |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    chosen = [w for w in table.values() if not wanted or wanted & {w.name, w.group}]
    rows = []
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        results = pool.map(partial(measure, scale=options.scale), [w.name for w in chosen])
        for w, m in zip(chosen, results, strict=True):
            rows.append(Row(w.name, w.group, m))
            figures = [f"{1e3 * seconds:.3f}" for seconds in m.run]
            figures += [f"{ratio:.2f}" for ratio in m.ratios]
            print(
                f"| {w.group} | `{w.name}` | {' | '.join(figures)} | {m.loop_copies} |", flush=True
            )
    print("\n| Group | Programs | Speed | Median | Worst | Compile | Memory |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    print("\n".join(summary(rows)))
    if options.chart:
        options.chart.write_text(
            speed_chart([(r.group, r.name, r.measured.ratios[0]) for r in rows])
        )


if __name__ == "__main__":
    main()
