"""The computation that is being generated, and the ways to get an operand in it.

Programs grow from the result down, so little of them is dead. Every array stays on offer once it
is made, which is how old values come to be read after they have been overwritten.
"""

import math
from dataclasses import dataclass
from random import Random

import numpy as np

from insitu.hlo import Builder, DType
from insitu.hlo.builder import build
from insitu.hlo.shape import PRED, S32, array_shape


@dataclass
class Theme:
    """What the computations of one program share. Few lengths and types make shapes meet often."""

    rng: Random
    lengths: list[int]
    dtypes: list
    index_type: DType
    max_elements: int
    makers: dict  # the weight of each rule (scope, shape) -> an array of that shape, or None
    changers: dict  # the weight of each rule (scope, array) -> a new version of it, or None


class Scope(Builder):
    def __init__(self, theme, budget, outer=None, trips=1):
        super().__init__()
        self.theme, self.rng, self.budget = theme, theme.rng, budget
        self.depth = outer.depth + 1 if outer else 0
        self.runs = trips * (outer.runs if outer else 1)  # how often it can run, at most
        self.arrays, self.indices, self.counters = [], [], []
        self.lookups = 6  # how many more indices may be read from arrays, which takes indices

    def chance(self, probability):
        return self.rng.random() < probability

    def index(self, value):
        return self.constant(np.array(value).astype(self.theme.index_type.numpy))

    def selector(self, branches):
        return self.convert(self.position(branches), S32)

    def offer(self, array):
        self.arrays.append(array)
        return array

    def recent(self, arrays):
        return arrays[-1 - int(self.rng.random() ** 2 * len(arrays))]

    def length(self):
        return self.rng.choice(self.theme.lengths)

    def fits(self, dims):
        return len(dims) <= 4 and math.prod(dims) <= self.theme.max_elements

    def shape(self):
        """The shape of an array on offer, or a new one."""
        if self.arrays and self.chance(0.6):
            return max(self.rng.choices(self.arrays, k=2), key=lambda x: x.shape.size).shape
        dims = [self.length() for _ in range(self.rng.choice([0, 1, 1, 1, 2, 2, 2, 2, 3, 3]))]
        if self.chance(0.15):  # Many short rows, such as the positions of particles.
            dims = [
                max(self.theme.lengths[1:3]),
                *[self.theme.lengths[0]] * self.rng.choice([1, 1, 2]),
            ]
        while not self.fits(dims):
            dims.pop()
        return array_shape(self.rng.choice(self.theme.dtypes), tuple(dims))

    def array(self, shape):
        """An array of this shape, old or new."""
        matching = [x for x in self.arrays if x.shape == shape]
        if matching and (self.budget <= 0 or self.chance(0.45)):
            return self.recent(matching)
        if shape.dtype is PRED:
            return self.offer(self.mask(shape.dims))
        if self.budget <= 0:
            return self.offer(self.source(shape))
        return self.apply(self.theme.makers, shape)

    def other_than(self, x):
        """An array of the same shape, and seldom the same array: x - x would test little."""
        y = self.array(x.shape)
        if y is not x or self.chance(0.1):
            return y
        others = [other for other in self.arrays if other.shape == x.shape and other is not x]
        return self.recent(others) if others else self.source(x.shape)

    def changed(self, array):
        """A new version of an array, mostly of a kind that can be made in place."""
        if self.budget < -4:
            return array
        if array.shape.dtype is PRED:
            return self.offer(self.op("xor", array, self.mask(array.shape.dims)))
        return self.apply(self.theme.changers, array)

    def apply(self, rules, argument):
        self.budget -= 1
        while True:
            (rule,) = self.rng.choices(list(rules), rules.values())
            if result := rule(self, argument):
                return self.offer(result)

    def source(self, shape):
        """An array that takes no further operands: a parameter, or a piece of another array."""
        if not self.depth and self.chance(0.6):
            return self.parameter(shape)
        if piece := self.piece(shape):
            return piece
        if not shape.rank:
            return self.literal(shape)
        axis = self.rng.randrange(shape.rank)
        others = [n for n in range(shape.rank) if n != axis]
        thinner = self.source(shape.with_dims(shape.dims[n] for n in others))
        places = self.iota(shape.with_dtype(S32), axis)
        ramp = self.op("and", places, self.full(places.shape, 11))
        spread = self.broadcast(thinner, shape.dims, others)
        return self.op("add", spread, self.convert(ramp, shape.dtype))

    def piece(self, shape):
        """A dynamic slice of an array on offer, if one is large enough."""
        for _ in range(6 if self.arrays else 0):
            whole = self.recent(self.arrays)
            if whole.shape.rank >= shape.rank:
                sizes = list(shape.dims)
                while len(sizes) < whole.shape.rank:
                    sizes.insert(0 if self.chance(0.7) else self.rng.randint(0, len(sizes)), 1)
                if all(map(int.__le__, sizes, whole.shape.dims)):
                    return self.cast(self.reshape(self.read(whole, sizes), shape.dims), shape.dtype)
        return None

    def read(self, array, sizes):
        if not sizes:
            return array
        return self.dynamic_slice(array, self.starts(array.shape.dims, sizes), sizes)

    def cast(self, array, dtype):
        """A conversion that leaves floats small."""
        if dtype.is_float and array.shape.dtype.is_integer:
            array = self.op("and", array, self.full(array.shape, 7))
        return self.convert(array, dtype)

    def literal(self, shape):
        rng = np.random.default_rng(self.rng.getrandbits(32))
        return self.constant(np.asarray(rng.integers(-2, 5, shape.dims)).astype(shape.dtype.numpy))

    def mask(self, dims=()):
        """Predicates: a comparison of arrays, or one broadcast over some axes."""
        direction = self.rng.choice(["LT", "LE", "GT", "GE", "EQ", "NE"])
        if dims and self.chance(0.4):
            axes = range(self.rng.randrange(len(dims)))
            return self.broadcast(self.mask(dims[: len(axes)]), dims, axes)
        if self.chance(0.08):
            return self.op("not", self.mask(dims))
        if self.chance(0.1):
            return self.op(self.rng.choice(["and", "or", "xor"]), self.mask(dims), self.mask(dims))
        if self.chance(0.4):
            shape = array_shape(self.theme.index_type, tuple(dims))
            x = self.iota(shape, self.rng.randrange(len(dims))) if dims else self.position(6)
            return self.compare(direction, x, self.broadcast(self.position(6), dims))
        shape = array_shape(self.rng.choice(self.theme.dtypes), tuple(dims))
        x = self.array(shape)
        return self.compare(
            direction, x, self.other_than(x) if self.chance(0.4) else self.full(shape, 1)
        )

    def position(self, limit):
        """An index that is usually below `limit`, and now and then out of bounds."""
        if self.indices and self.chance(0.3):
            return self.recent(self.indices)
        if self.counters and self.chance(0.7):
            index = self.derived(self.recent(self.counters), limit)
        elif self.chance(0.4) or not self.lookups:
            index = self.index(self.rng.randint(-1, limit))
        else:
            self.lookups -= 1
            index = self.source(array_shape(self.theme.index_type))
            index = self.derived(index, limit) if self.chance(0.5) else index
        self.indices.append(index)
        return index

    def derived(self, i, limit):
        match self.rng.randrange(12):
            case 0 | 1:
                return self.op("add", i, self.index(self.rng.choice([-2, -1, -1, 1, 1, 3])))
            case 2:
                return self.op("subtract", self.index(limit - 1), i)
            case 3:
                return self.op(self.rng.choice(["remainder", "and"]), i, self.index(limit))
            case 4:
                return self.op(self.rng.choice(["multiply", "divide"]), i, self.index(2))
            case 5:
                return self.wrapped(i, limit)
            case 6:  # Python's remainder.
                limit = self.rng.choice([limit, 4])
                return self.wrapped(self.op("remainder", i, self.index(limit)), limit)
            case 7:
                return self.op("clamp", self.index(0), i, self.index(limit - self.chance(0.7)))
            case 8:
                return self.floored(self.op("add", i, self.index(-3)), self.rng.choice([2, 3, 4]))
        return i

    def floored(self, i, divisor):
        """As JAX spells Python's quotient."""
        quotient, rest = (self.op(name, i, self.index(divisor)) for name in ("divide", "remainder"))
        signs = self.compare("NE", self.op("sign", i), self.index(1))
        is_high = self.op("and", signs, self.compare("NE", rest, self.index(0)))
        return self.select(is_high, self.op("subtract", quotient, self.index(1)), quotient)

    def wrapped(self, i, limit):
        """As JAX counts negative indices from the end."""
        from_end = self.op("add", i, self.index(limit))
        return self.select(self.compare("LT", i, self.index(0)), from_end, i)

    def starts(self, dims, sizes):
        return [
            self.index(0) if size == limit and self.chance(0.9) else self.position(limit - size + 1)
            for limit, size in zip(dims, sizes, strict=True)
        ]

    def window(self, dims):
        """The sizes of a part of an array: often a row or an element."""
        if self.chance(0.45):
            cut = self.rng.randint(min(1, len(dims)), len(dims))
            return [1] * cut + list(dims[cut:])
        choices = (
            [1, n, n, self.rng.randint(1, n), max(n - 1, 1), min(n, self.length())] for n in dims
        )
        return [self.rng.choice(sizes) for sizes in choices]

    def shuffled(self, items):
        return self.rng.sample(list(items), len(items))

    def subset(self, count, size=None):
        size = self.rng.randint(0, count) if size is None else size
        return tuple(sorted(self.rng.sample(range(count), size)))

    def combiner(self, opcode, *dtypes):
        """Applies the opcode to old and new scalars of each type, or keeps the new for "set"."""

        def body(b, xs):
            pairs = zip(xs[: len(dtypes)], xs[len(dtypes) :], strict=True)
            results = [y if opcode == "set" else b.op(opcode, x, y) for x, y in pairs]
            return results[0] if len(results) == 1 else b.op("tuple", *results)

        return build([array_shape(dtype) for dtype in dtypes] * 2, body, opcode)
