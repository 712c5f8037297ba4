"""A view's strides lead to the elements that its moves give."""

import math
from random import Random

import numpy as np

from insitu.analysis.views import view_of
from insitu.hlo import Builder, Module
from insitu.hlo.attributes import Range
from insitu.hlo.shape import S32, array_shape
from insitu.reference import interpret

DIMS = (4, 6, 10)


def moved(b, x, rng):
    dims, axis = x.shape.dims, rng.randrange(x.shape.rank)
    match rng.randrange(5):
        case 0:
            return b.transpose(x, rng.sample(range(len(dims)), len(dims)))
        case 1:
            return b.op("reverse", x, dimensions=(axis,))
        case 2:
            return b.reshape(x, (math.prod(dims[:axis]), math.prod(dims[axis:])))
        case 3:
            return b.broadcast(x, (*dims, 2), range(len(dims)))
    ranges = (Range(rng.randrange(min(n, 2)), n, rng.choice([1, 1, 2])) for n in dims)
    return b.op("slice", x, slice=tuple(ranges))


def test_views_of_random_moves():
    rng, positions = Random(0), np.arange(math.prod(DIMS), dtype=np.int32).reshape(DIMS)
    seen_through = 0
    for _ in range(200):
        b = Builder()
        x = base = b.parameter(array_shape(S32, DIMS))
        for _ in range(3):
            x = moved(b, x, rng)
        if (view := view_of(x)).base is base:
            seen_through += 1
            places = np.array(view.offset)
            for run in (run for axis in view.axes for run in axis):
                places = np.add.outer(places, run.stride * np.arange(run.size))
            (want,) = interpret(Module("moves", b.finish(x, "main")), positions)
            np.testing.assert_array_equal(places.ravel(), want.ravel())
    assert seen_through > 150
