"""Whole scripts, from start to exit: python -m benchmarks.scripts SCRIPT.py..."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from insitu.cli.timing import timed


def row(source):
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, source.name)

        def seconds(*runner, **variables):
            command, environment = [sys.executable, *runner, script], os.environ | variables
            run = partial(subprocess.run, command, env=environment, capture_output=True, check=True)
            return timed(run)[0]

        on_insitu = partial(seconds, "-m", "insitu", "run", INSITU_CACHE=f"{folder}/ours")
        with_jax_s_cache = partial(
            seconds,
            JAX_COMPILATION_CACHE_DIR=f"{folder}/theirs",
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        )
        script.write_text(source.read_text())
        with_jax_s_cache()
        first = seconds(), on_insitu()
        script.write_text(f"# Every line has moved.\n{source.read_text()}")
        second = with_jax_s_cache(), on_insitu()
    cells = (f"{theirs:.1f} | {ours:.1f} | {theirs / ours:.2f}" for theirs, ours in (first, second))
    return f"| `{source.name}` | {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| Script | First: JAX, s | insitu, s | Ratio | Second: JAX, s | insitu, s | Ratio |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in sys.argv[1:]:
        print(row(Path(name)), flush=True)
