"""Rules that change an array inside a loop, a branch or a call, with tuples nested at random."""

from fuzz.scope import Scope
from fuzz.updates import write

MAX_DEPTH = 3
MAX_RUNS = 150
MAX_WORK = 1_500_000  # runs times elements, which bounds the interpreter's time


def nesting(s, count):
    """The numbers up to `count`, as a tree of lists."""
    tree = list(range(count))
    while s.chance(0.3):
        start = s.rng.randint(0, len(tree))
        stop = s.rng.randint(start, len(tree))
        tree[start:stop] = [tree[start:stop]]
    return tree


def packed(s, tree, arrays):
    if isinstance(tree, int):
        return arrays[tree]
    return s.op("tuple", *(packed(s, part, arrays) for part in tree))


def unpacked(s, value):
    if not value.shape.is_tuple:
        return [value]
    parts = (s.op("get-tuple-element", value, index=n) for n in range(len(value.shape.elements)))
    return [array for part in parts for array in unpacked(s, part)]


def _companions(s, x, most):
    """More arrays to go with x. Some have its shape, and one may be x itself."""
    count = s.rng.randint(0, most)
    return [s.array(x.shape if s.chance(0.4) else s.shape()) for _ in range(count)]


def enter(s, shape, passed, budget, trips=1):
    """A scope whose parameter holds the arrays passed, and those arrays inside it."""
    inner = Scope(s.theme, budget, s, max(trips, 1))
    arrays = unpacked(inner, inner.parameter(shape, "state"))
    inner.arrays = list(arrays)
    inner.counters = [new for new, old in zip(arrays, passed, strict=True) if old in s.counters]
    return inner, arrays


def _successors(s, arrays):
    """The next version of each array: the same, changed, another's, or a new one."""
    results = {}
    for n in s.shuffled(range(len(arrays))):
        x, roll = arrays[n], s.rng.random()
        results[n] = x if roll < 0.12 else s.array(x.shape) if roll < 0.27 else s.changed(x)
    alike = [n for n in results if arrays[n].shape == arrays[0].shape]
    if s.chance(0.35):
        results.update(zip(alike, [results[n] for n in s.shuffled(alike)], strict=True))
    return [results[n] for n in range(len(arrays))]


def _spend(s):
    """The budget of a body, or None if there is no room for one."""
    if s.depth >= MAX_DEPTH or s.budget < -1:
        return None
    budget = s.rng.randint(1, max(2, s.budget * 2 // 3 + 1))
    s.budget -= budget
    return budget


def _first(s, result, skipped=0, count=None):
    arrays = unpacked(s, result)[skipped:][:count]
    s.arrays += arrays[1:]
    return arrays[0]


def counted(s, shape, passed, trips, step):
    """Ends after at most `trips` iterations. The counter comes first."""
    inner, (counter, *rest) = enter(s, shape, passed, 0, trips)
    end = inner.index(int(passed[0].literal) + trips * step)
    if s.chance(0.15) and step > 0:
        end = inner.op("minimum", end, inner.op("add", inner.source(counter.shape), inner.index(3)))
    test = inner.compare("LT" if step > 0 else "GT", counter, end)
    if s.chance(0.12):
        inner.budget, inner.arrays = 2, rest
        test = inner.op("and", test, inner.op("or", inner.mask(), inner.mask()))
    return inner.finish(test, "condition")


def counted_loop(s, carried, fixed, trips, budget, advance, start=0, step=1):
    """`advance` takes the body's scope, its counter, the state and the fixed arrays."""
    passed = [s.index(start), *carried, *fixed, *s.counters[-1:]]
    tree, first = nesting(s, len(passed)), passed[0]
    can_skip = trips > 0 or start >= 0  # An unsigned counter would wrap, and never end.
    if s.chance(0.1) and can_skip:  # The first step is skipped, or not, as the data decide.
        first = s.select(s.mask(), s.index(start + step), first)
    initial = packed(s, tree, [first, *passed[1:]])
    inner, (counter, *arrays) = enter(s, initial.shape, passed, budget, trips)
    inner.counters.append(counter)
    state = advance(inner, counter, arrays[: len(carried)], arrays[len(carried) :])
    following = [inner.op("add", counter, inner.index(step)), *state, *arrays[len(carried) :]]
    body = inner.finish(packed(inner, tree, following), "body")
    condition = counted(s, initial.shape, passed, trips, step)
    final = s.op("while", initial, condition=condition, body=body)
    s.indices += unpacked(s, final)[: s.chance(0.2)]
    return _first(s, final, 1, len(carried))


def _affordable(s, trips):
    return trips * s.runs <= min(MAX_RUNS, MAX_WORK // s.theme.max_elements)


def loop(s, x):
    trips = s.rng.choice([0, 1, 2, 3, 3, 4, 5, 6, 7, 9, s.length()])
    if not _affordable(s, trips) or not (budget := _spend(s)):
        return None
    carried, fixed = [x, *_companions(s, x, 2)], _companions(s, x, 2)
    start, step = s.rng.choice([(0, 1)] * 5 + [(1, 1), (-1, 1), (0, 2), (trips - 1, -1)])

    def advance(inner, _, state, __):
        return _successors(inner, state)

    return counted_loop(s, carried, fixed, trips, budget, advance, start, step)


def scan(s, x):
    """Each step takes a row of each input and gives a row of each output. x is state or output."""
    is_output = x.shape.rank and s.chance(0.5)
    trips = x.shape.dims[0] if is_output else s.rng.choice([s.length(), s.length(), 10, 20])
    if not _affordable(s, trips) or not (budget := _spend(s)):
        return None
    carry = [s.array(s.shape())] if is_output else [x]
    carry += _companions(s, carry[0], 1)
    rows = [x.shape.with_dims(x.shape.dims[1:])] if is_output else []
    rows += [s.rng.choice([carry[0].shape, s.shape(), x.shape.with_dims(())]) for _ in range(2)]
    stacks = [row.with_dims([trips, *row.dims]) for row in rows if s.fits([trips, *row.dims])]
    stacks = [x.shape, *stacks[1:]] if is_output else stacks
    inputs = [x if shape == x.shape and s.chance(0.7) else s.array(shape) for shape in stacks]
    outputs = [s.full(shape, 0) if s.chance(0.8) else s.array(shape) for shape in stacks[:2]]
    outputs = outputs[: s.rng.randint(int(bool(is_output)), 2)]
    backwards, at = s.chance(0.25), (0 if is_output else len(carry))

    def advance(inner, counter, state, fixed):
        t = inner.op("subtract", inner.index(trips - 1), counter) if backwards else counter
        ys = state[at : at + len(outputs)]
        state = state[:at] + state[at + len(outputs) :]
        if inner.chance(0.85):  # A real scan sees its inputs and outputs only a row at a time.
            inner.arrays = [y for y in inner.arrays if y not in ys + fixed[: len(inputs)]]
        taken = [inner.offer(row_of(inner, xs, t)) for xs in fixed[: len(inputs)]]
        state = _successors(inner, state)
        for n, y in enumerate(ys):
            row = inner.changed(taken[n]) if inner.chance(0.4) else inner.array(taken[n].shape)
            if inner.chance(0.12):  # The same row each time, as a gradient stacks its weights.
                row = row_of(inner, fixed[n], inner.index(0))
            ys[n] = write(inner, y, inner.reshape(row, [1, *row.shape.dims]), corner(inner, y, t))
        return state[:at] + ys + state[at:]

    carried = carry[:at] + outputs + carry[at:]
    return counted_loop(s, carried, inputs + _companions(s, carry[0], 2), trips, budget, advance)


def corner(s, stack, t):
    return [t, *(s.index(0) for _ in stack.shape.dims[1:])]


def row_of(s, stack, t):
    dims = stack.shape.dims[1:]
    return s.reshape(s.dynamic_slice(stack, corner(s, stack, t), [1, *dims]), dims)


def _function(s, changing, fixed, tree, budget):
    """An argument, and a computation that gives the next versions of the changing arrays."""
    passed = s.shuffled(range(len(changing) + len(fixed)))
    arrays = [[*changing, *fixed][n] for n in passed]
    argument = packed(s, nesting(s, len(arrays)), arrays)
    inner, inside = enter(s, argument.shape, arrays, budget)
    state = [inside[passed.index(n)] for n in range(len(changing))]
    results = state if s.chance(0.25) else _successors(inner, state)
    return argument, inner.finish(packed(inner, tree, results), "function")


def branch(s, x):
    if not (budget := _spend(s)):
        return None
    changing, fixed = [x, *_companions(s, x, 2)], _companions(s, x, 1) + s.counters[-1:]
    tree, count = nesting(s, len(changing)), s.rng.choice([1, 2, 2, 2, 2, 2, 3, 4])
    selector = s.mask() if count == 2 and s.chance(0.7) else s.selector(count)
    made = [_function(s, changing, fixed, tree, budget // 2) for _ in range(count)]
    arguments, branches = zip(*made, strict=True)
    attrs = {"branch_computations": branches}
    if selector.shape.dtype.kind == "pred":
        attrs = {"true_computation": branches[0], "false_computation": branches[1]}
    return _first(s, s.op("conditional", selector, *arguments, **attrs))


def call(s, x):
    """One computation, perhaps called twice."""
    if not (budget := _spend(s)):
        return None
    changing = [x, *_companions(s, x, 1)]
    argument, callee = _function(s, changing, [], nesting(s, len(changing)), budget)
    if s.chance(0.3):
        s.offer(_first(s, s.op("call", argument, to_apply=callee)))
    return _first(s, s.op("call", argument, to_apply=callee))


def through_tuple(s, x):
    arrays = [x, *_companions(s, x, 1)]
    tree = nesting(s, len(arrays))
    value = packed(s, tree, arrays)
    if s.chance(0.5):
        return _first(s, s.op(s.rng.choice(["copy", "opt-barrier"]), value))
    return _first(s, s.op("select", s.mask(), packed(s, tree, _successors(s, arrays)), value))


CONTROL = {loop: 14, scan: 12, branch: 10, call: 1, through_tuple: 1}
