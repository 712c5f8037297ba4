"""`insitu run -n`: the command that starts the ranks, and what each does differently."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from insitu.collectives.launch import as_rank, launch
from insitu.collectives.world import abort, is_launched, join, world_of
from insitu.errors import Error
from insitu.hlo import Shape
from insitu.hlo.collectives import grid_of
from insitu.hlo.shape import TOKEN, Array
from insitu.sources import read_module

_PLACEHOLDER = "{rank}"


def run_on_ranks(options: Namespace, run: Callable[[Namespace], int]) -> int:
    count = options.ranks
    if count < 1:
        raise Error(f"-n must be 1 or more, not {count}")
    if count > 1 and is_launched():
        return _as_rank(options, run)
    wanted = count if options.file.suffix == ".py" else grid_of(read_module(options.file)).size
    if wanted != count:
        raise Error(f"{options.file} is for {wanted} devices, so it cannot run with -n {count}")
    if count == 1:
        return run(options)
    return launch(count, [sys.executable, "-m", "insitu", *options.words])


def _as_rank(options: Namespace, run: Callable[[Namespace], int]) -> int:
    rank = world_of(options.ranks).rank
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", str(options.ranks))
    with as_rank(rank):
        try:
            status = run(options)
        except Error as error:
            print(f"insitu: rank {rank}: {error}", file=sys.stderr)
            status = 1
        if status:
            abort(status)
    return 0


def is_own(path: Path | None) -> bool:
    return _PLACEHOLDER in str(path)


def own_path(path: Path) -> Path:
    return Path(str(path).replace(_PLACEHOLDER, str(join().rank))) if is_own(path) else path


def own_rows(arrays: Sequence[Array], shapes: Sequence[Shape], count: int) -> list[Array]:
    """An array with a further first axis holds one argument for each rank."""
    world = world_of(count)
    dims = [shape.dims for shape in shapes if shape.dtype is not TOKEN]
    return [
        x[world.rank, ...] if n < len(dims) and x.shape == (world.size, *dims[n]) else x
        for n, x in enumerate(arrays)
    ]


def stacked(results: Sequence[Array]) -> list[Array] | None:
    """On rank 0, each result with a further first axis for the ranks. Elsewhere, nothing."""
    everyone = join().communicator.gather(list(results))
    return [np.stack(each) for each in zip(*everyone, strict=True)] if everyone else None
