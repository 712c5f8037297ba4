"""Times rivals in turn, so that all meet the same machine. The benchmarks use this too."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

ROUNDS, ROUND_SECONDS = 5, 0.05
SETTLE_SECONDS = 0.01  # lets the last rival's spinning threads sleep


def timed(run: Callable[..., T], *arguments: Any) -> tuple[float, T]:
    start = time.perf_counter()
    result = run(*arguments)
    return time.perf_counter() - start, result


def best_times(
    *runs: Callable[[], object], settle: float = SETTLE_SECONDS, rounds: int = ROUNDS
) -> list[float]:
    """The least time that each takes, in seconds."""

    def best_of_round(run: Callable[[], object]) -> float:
        time.sleep(settle)
        deadline, best = time.perf_counter() + ROUND_SECONDS, timed(run)[0]
        while time.perf_counter() < deadline:
            best = min(best, timed(run)[0])
        return best

    results = [[best_of_round(run) for run in runs] for _ in range(rounds)]
    return [min(times) for times in zip(*results, strict=True)]
