"""Random programs whose floats round, on values that make rounding matter.

A parameter's name says what kind of values it gets. Every array stays on offer, so many have
several uses.
"""

from random import Random

import numpy as np

from insitu.hlo import Builder, Module, format_module
from insitu.hlo.attributes import Padding, WindowDim
from insitu.hlo.builder import build
from insitu.hlo.shape import DTYPES, S32, array_shape
from insitu.passes.expand.terms import Term

NAME = "numerical"
_FLOATS = [DTYPES[name] for name in ["f32"] * 6 + ["bf16", "bf16", "f16", "f64"]]
_KINDS = ["plain"] * 4 + ["huge", "tiny", "offset", "offset", "equal", "equal", "special"]


def is_numerical(module):
    return module.name.startswith(NAME)


def hard_values(kind, shape, rng):
    if kind == "index":  # Many repeat, and some are out of range.
        return rng.integers(-1, rng.choice([1, 3, 50]), shape.dims).astype(np.int32)
    plain, far = rng.standard_normal(shape.dims), 1e3 if shape.dtype.name == "f16" else 1e18
    is_odd = rng.random(shape.dims) < 0.1
    values = {
        "plain": plain,
        "huge": plain * far,
        "tiny": plain / far,
        "offset": rng.choice([10.1, 300, far**0.3]) + plain * rng.choice([1, 1e-2, 1e-5]),
        "equal": np.full(shape.dims, rng.random()),
        "special": np.where(is_odd, rng.choice([np.inf, -np.inf, np.nan, 0], shape.dims), plain),
    }[kind]
    return np.asarray(values).astype(shape.dtype.numpy)


def numerical_program(seed):
    rng = Random(seed)
    dims = [rng.choice([1, 2, 3, 5, 8, 19, 64, 130]) for _ in range(2)]
    steps = _STEPS
    if rng.random() < 0.08:
        steps = _STEPS | {_statistic: 15, _running_sum: 5, _dot: 5}
        dims = [rng.choice([1, 2, 3, 5, 40]), rng.choice([300, 1031, 4096, 20011, 20011, 60000])]
        dims = rng.sample([dims[0], min(dims[1], 150_000 // dims[0])], 2)
    p = _Program(rng, array_shape(rng.choice(_FLOATS), tuple(dims)))
    for _ in range(rng.choice([1, 1, 2, 2, 3, 5])):
        p.arrays.append(rng.choices(list(steps), steps.values())[0](p, p.array()))
    results = [p.arrays[-1].inst, *p.results, *(x.inst for x in p.arrays if p.chance(0.05))]
    aliases = {(results.index(x),): (n, ()) for x, n in p.donated.items()}
    module = Module(f"{NAME}{seed}", p.finish(p.op("tuple", *results), "main"), aliases)
    return format_module(module)


class _Program(Builder):
    def __init__(self, rng, shape):
        super().__init__()
        self.rng, self.shape, self.dims = rng, shape, shape.dims
        self.arrays, self.results, self.donated = [], [], {}

    def chance(self, probability):
        return self.rng.random() < probability

    def given(self, shape, kinds=_KINDS):
        name = f"{self.rng.choice(kinds)}.{len(self.parameters)}"
        return Term(self, self.parameter(shape, name))

    def indices(self, *dims):
        return self.given(array_shape(S32, dims), ["index"]).inst

    def array(self):
        if not self.arrays or self.chance(0.15):
            self.arrays.append(self.given(self.shape))
        return self.arrays[-1 - int(self.rng.random() ** 3 * len(self.arrays))]

    def operand(self):
        if self.chance(0.3):
            return self.rng.choice([0.1, 3, 48**0.5, 1e-3, -7, 2])
        axis = self.rng.randrange(2)
        row = self.shape.with_dims([self.dims[axis]])
        return self.spread(self.given(row).inst, 1 - axis) if self.chance(0.2) else self.array()

    def spread(self, x, axis):
        return Term(self, self.broadcast(x, self.dims, [1 - axis]))

    def axis(self):
        return int(self.dims[1] > self.dims[0]) if self.chance(0.6) else self.rng.randrange(2)

    def fold(self, opcode, x, axis):
        """Now and then with a batch of one in front."""
        lead = (1,) * self.chance(0.5)
        given = self.reshape(x.inst, lead + self.dims)
        total = self.reduce(opcode, given, [len(lead) + axis], _START[opcode])
        return self.spread(self.reshape(total, [self.dims[1 - axis]]), axis)

    def mask(self):
        """Now and then a whole row is false."""
        x = self.given(self.shape, ["plain", "special"])
        if self.chance(0.6):
            x = self.spread(self.given(self.shape.with_dims(self.dims[:1]), ["plain"]).inst, 1)
        return x > 0


_START = {"add": 0, "maximum": -np.inf}


def _arithmetic(p, x):
    for _ in range(p.rng.randint(1, 3)):
        opcode = p.rng.choice(["add", "subtract", "multiply", "multiply", "divide", "maximum"])
        p.arrays.append(x := x.apply(opcode, p.operand()))
    return x


def _products(p, x):
    y = p.array()
    left, right = x * p.rng.choice([x, p.operand()]), y * p.rng.choice([y, p.operand()])
    p.arrays += [term for term in (left, right) if p.chance(0.3)]
    left = left.apply("opt-barrier") if p.chance(0.2) else -left if p.chance(0.2) else left
    return left.apply(p.rng.choice(["add", "subtract"]), right)


def _function(p, x):
    if p.chance(0.25):
        return abs(x).apply("power", p.rng.choice([2, 3, -1, 0.5, -1.5]))
    if p.chance(0.3):
        return x.convert(p.rng.choice(_FLOATS)).convert(x.dtype)
    return x.apply(p.rng.choice(["tanh", "exponential", "sqrt", "log", "negate", "floor"]))


def _masked(p, x):
    """A mask hides the infinities and NaNs that another step made, or that it makes itself."""
    test = x > 0 if p.chance(0.5) else p.mask()
    hidden = p.rng.choice([x, x.like(1) / x, x.apply("log")])
    factors = p.rng.sample([test.convert(x.dtype), hidden], 2)
    return factors[0] * factors[1]


def _softmax(p, x):
    axis = 1 if p.chance(0.5) else p.axis()
    if p.chance(0.7):
        x = p.mask().select(x, -1e4 if x.dtype.name == "f16" else -1e30)
    x = x.apply(p.rng.choice(["multiply", "divide"]), p.rng.choice([48**0.5, p.operand()]))
    shifted = x - p.fold("maximum", x, axis)
    if p.chance(0.3):
        return p.fold("maximum", shifted, axis)
    powers = shifted.apply("exponential")
    return powers / p.fold("add", powers, axis)


def _statistic(p, x):
    x = p.given(p.shape, ["offset", "equal"]) if p.chance(0.3) else x
    axis = p.axis()
    if p.chance(0.2):
        return Term(p, p.broadcast(p.reduce("add", x.inst, [0, 1], 0), p.dims))
    mean = p.fold("add", x, axis) / p.dims[axis]
    if p.chance(0.5):
        return mean
    apart = x - mean
    return (p.fold("add", apart * apart, axis) / p.dims[axis]).apply("sqrt")


def _running_sum(p, x):
    axis, scalar = p.axis(), p.shape.with_dims(())
    whole = WindowDim(p.dims[axis], 1, p.dims[axis] - 1, 0)
    window = tuple(whole if n == axis else WindowDim(1) for n in range(2))
    add = build([scalar, scalar], lambda b, xs: b.op("add", *xs), "add")
    return Term(p, p.op("reduce-window", x.inst, p.full(scalar, 0), window=window, to_apply=add))


def _dot(p, x):
    """Its result is one of its own, and may be added to a larger one."""
    axis = p.axis()
    other = p.given(p.shape.with_dims([p.rng.choice([1, 2, 6]), p.dims[axis]])).inst
    sides = {"lhs_contracting_dims": (1,), "rhs_contracting_dims": (axis,)}
    result = Term(p, p.op("dot", other, x.inst, shape=p.shape, **sides))
    p.results.append(_onto_state(p, result).inst if p.chance(0.5) else result.inst)
    return x


def _onto_state(p, terms):
    state = p.given(terms.inst.shape, ["offset", "offset", "equal", "huge"])
    new = state.apply(p.rng.choice(["add", "subtract"]), terms)
    p.donated[new.inst] = state.inst.attrs["number"]
    return new


def _sparse_step(p, x):
    table = p.shape.with_dims([p.rng.choice([90, 1000, 5000]), min(p.dims[1], 8)])
    p.results.append(_onto_state(p, _terms(p, table, 2)(p, {})).inst)
    return x


def _terms(p, table, depth):
    """A function that builds a mostly zero table, given a builder and its names for arguments."""

    def local(b, names, x):
        return names[x] if b is not p else x

    def values(*dims):
        return p.given(table.with_dims(dims), ["plain", "equal", "equal", "tiny"]).inst

    choice = p.rng.randrange(8 if depth else 3)
    if choice == 0:
        count = p.rng.choice([2, 9, 20, 200, 200])
        given = p.indices(count), values(count, table.dims[1])
        return lambda b, names: scattered(b, b.full(table, 0), *(local(b, names, x) for x in given))
    if choice in (1, 2):
        height, start = p.rng.choice([1, 2]), p.rng.randrange(2)
        rows, at = values(height, table.dims[1]), p.indices()
        padding = Padding(start, table.dims[0] - height - start), Padding(0, 0)

        def box(b, names):
            new, zero = local(b, names, rows), b.full(table.with_dims(()), 0)
            if choice == 1:
                return Term(b, b.op("pad", new, zero, padding=padding))
            corner = b.op("add", local(b, names, at), names.get("step") or b.index(0)), b.index(0)
            return Term(b, b.op("dynamic-update-slice", b.full(table, 0), new, *corner))

        return box
    first = len(p.parameters)
    inner = _terms(p, table, depth - 1)
    if choice == 3:
        scale = p.rng.choice([0.1, 1e-3, -3])
        return lambda b, names: inner(b, names) * scale
    if choice in (4, 5):
        other, opcode = _terms(p, table, depth - 1), p.rng.choice(["add", "add", "subtract"])
        return lambda b, names: inner(b, names).apply(opcode, other(b, names))
    selector, trips = p.indices(), p.rng.choice([3, 10, 20])
    needed = p.parameters[first:]

    def in_loop(b, names):
        def step(c, xs):
            term = inner(
                c, dict(zip(needed, xs[2:], strict=True)) | {"step": c.op("and", xs[0], c.index(1))}
            )
            return [c.op("add", xs[0], c.index(1)), (Term(c, xs[1]) + term).inst]

        given = [local(b, names, x) for x in needed]
        return Term(b, counted_loop(b, trips, [b.full(table, 0)], given, step)[0])

    def in_branch(b, names):
        given = b.op("tuple", *(local(b, names, x) for x in needed))
        arms = [
            lambda c, xs: inner(c, dict(zip(needed, c.elements(xs[0]), strict=True))).inst,
            lambda c, _: c.full(table, 0),
        ]
        branches = tuple(build([given.shape], arm, "branch") for arm in arms)
        index = b.op("maximum", local(b, names, selector), b.index(0))
        return Term(b, b.op("conditional", index, given, given, branch_computations=branches))

    return in_loop if choice == 6 else in_branch


def scattered(b, table, rows, values):
    scalars = [table.shape.with_dims(())] * 2
    attrs = {
        "update_window_dims": (1,),
        "inserted_window_dims": (0,),
        "scatter_dims_to_operand_dims": (0,),
        "index_vector_dim": 1,
        "to_apply": build(scalars, lambda c, xs: c.op("add", *xs), "add"),
    }
    return Term(b, b.op("scatter", table, rows, values, **attrs))


def counted_loop(b, trips, state, given, step):
    """`step` gets a counter, the state and what is given. It returns the first two."""

    def body(c, xs):
        parts = c.elements(xs[0])
        return c.op("tuple", *step(c, parts), *parts[1 + len(state) :])

    start = b.op("tuple", b.index(0), *state, *given)
    test = build(
        [start.shape], lambda c, xs: c.compare("LT", c.elements(xs[0])[0], c.index(trips)), "test"
    )
    loop = b.op("while", start, condition=test, body=build([start.shape], body, "step"))
    return b.elements(loop)[1:]


def _recurrence(p, x):
    """A scan over rows, which keeps each state, and sums outer products that may nearly cancel."""
    if not 2 <= p.dims[0] <= 64 or p.dims[1] > 19:
        return _products(p, x)
    decay, sign, is_paired = p.rng.choice([0.3, 0.9, 1]), p.rng.choice([1, -1]), p.chance(0.5)
    row, square = p.shape.with_dims(p.dims[1:]), p.shape.with_dims(p.dims[1:] * 2)

    def step(b, xs):
        def outer(u, v):
            return Term(b, b.broadcast(u.inst, square.dims, [0])) * Term(
                b, b.broadcast(v.inst, square.dims, [1])
            )

        count, state, kept, total, rows = xs
        now = Term(b, b.row(rows, count))
        new = Term(b, state) * decay + now.apply("tanh") * now
        term = outer(now, now) + outer(now * sign, now + 0.01) if is_paired else outer(new, now)
        kept = b.op(
            "dynamic-update-slice", kept, b.reshape(new.inst, (1, *row.dims)), count, b.index(0)
        )
        return [b.op("add", count, b.index(1)), new.inst, kept, (Term(b, total) + term).inst]

    state = [p.given(row).inst, p.full(p.shape, 0), p.full(square, 0)]
    _, kept, total, _ = counted_loop(p, p.dims[0], state, [x.inst], step)
    p.results += [total] * p.chance(0.6)
    return Term(p, kept)


_STEPS = {
    _arithmetic: 4,
    _products: 3,
    _function: 2,
    _masked: 2,
    _softmax: 2,
    _statistic: 3,
    _running_sum: 1,
    _dot: 1.5,
    _sparse_step: 2,
    _recurrence: 0.7,
}
