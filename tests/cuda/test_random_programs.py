"""Random programs match the interpreter, whichever way their work is shared out."""

from random import Random

import pytest
from on_device import AssemblingBackend

from fuzz.trial import check_program, exact_program
from insitu.cuda import blocks, fusions, placement, recorder, reductions, sorting
from insitu.cuda.libraries import dots

# Small programs reach the paths of large ones if the thresholds are low.
THRESHOLDS = [
    (blocks, "NODE_WORK", [-1, 3000, blocks.NODE_WORK]),
    (recorder, "MIN_DRIVER_COPY_BYTES", [1, recorder.MIN_DRIVER_COPY_BYTES]),
    (recorder, "MAX_UNROLLED_STEPS", [0, recorder.MAX_UNROLLED_STEPS]),
    (reductions, "MIN_TERMS_PER_THREAD", [1, reductions.MIN_TERMS_PER_THREAD]),
    (reductions, "MIN_PARTS", [2]),
    (fusions, "MANY_ELEMENTS", [1, fusions.MANY_ELEMENTS]),
    (fusions, "MIN_TILED_ELEMENTS", [1]),
    (fusions, "MIN_TILED_SIDE", [2]),
    (sorting, "MAX_ONE_PASS", [3, sorting.MAX_ONE_PASS]),
    (sorting, "FIRST_RUN", [3]),
    (dots, "MIN_MULTIPLY_ADDS", [0, dots.MIN_MULTIPLY_ADDS]),
    (dots, "MIN_MULTIPLY_ADDS_EACH", [0]),
    (placement, "MIN_SWITCHED_BYTES", [1, placement.MIN_SWITCHED_BYTES]),
]


@pytest.fixture
def seed(request, monkeypatch):
    rng = Random(request.param)
    for module, name, values in THRESHOLDS:
        monkeypatch.setattr(module, name, rng.choice(values))
    return request.param


@pytest.mark.parametrize("seed", range(16), indirect=True)
def test_random_program(device, seed):
    check_program(*exact_program(seed), seed, lambda _: AssemblingBackend(device))
