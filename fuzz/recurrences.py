"""Long scans, whose costly work is done in blocks and whose outputs are computed again."""

from fuzz.arrays import combined, tamed
from fuzz.control import corner, counted_loop, row_of
from fuzz.updates import add_product, recur, write


def costly(s, x):
    """An operation that is worth doing for many steps at once."""
    if x.shape.rank and s.chance(0.4) and (product := recur(s, x)):
        return s.offer(product)
    if not x.shape.dtype.is_float:
        return s.offer(s.op("remainder", x, s.full(x.shape, s.rng.choice([5, 7, 11]))))
    return s.offer(
        s.op("round-nearest-even", s.op("multiply", s.op("tanh", x), s.full(x.shape, 4)))
    )


def _drawn_from(s, arrays, shape):
    """Costly work that depends on these arrays alone."""
    s.arrays, s.budget = list(arrays), s.rng.randint(0, 2)
    return costly(s, s.array(shape))


def recurrence(s, x):
    """Blocks pay most where the state is small, so one is often made to go with x."""
    if s.runs > 2 or s.budget < -1 or s.theme.max_elements > 10_000:
        return None
    s.budget -= 8
    if x.shape.size < 300 and s.chance(0.5):
        return _long_scan(s, x)
    dims = s.rng.choice([[], [2], [3], [5], [2, 2], [3, 1], [2, 12], [12], [16]])
    s.offer(_long_scan(s, s.array(x.shape.with_dims(dims))))
    return s.changed(x)


def _long_scan(s, x):
    """x is the state. There may also be a seed that runs ahead, outputs, and a sum of products."""
    trips = s.rng.choice([17, 24, 43] if x.shape.size > 8 else [88, 90, 96, 100, 131])
    width = x.shape.dims[-1] if x.shape.rank else s.length()
    row = s.rng.choice([x.shape, x.shape, x.shape.with_dims([]), x.shape.with_dims([width])])
    stack, square = row.with_dims([trips, *row.dims]), x.shape.with_dims([width, min(width, 40)])
    fixed = [s.array(stack), s.array(square), s.array(x.shape)]
    carried = [x, s.array(x.shape.with_dims([])), s.full(stack, 0), s.array(square)]
    start, step = s.rng.choice([(0, 1), (0, 1), (0, 1), (2, 1), (0, 2)])
    backwards = s.chance(0.3)

    def advance(inner, counter, state, fixed):
        (hidden, seed, outputs, total), t = state, counter
        if backwards:
            t = inner.op("subtract", inner.index(trips - 1), counter)
        known = [*fixed[1 : 3 + inner.chance(0.2)], row_of(inner, fixed[0], t)]
        if inner.chance(0.4):
            known.append(seed)
            seed = costly(inner, inner.op("add", seed, inner.cast(counter, seed.shape.dtype)))
        forcing = _drawn_from(inner, known, hidden.shape)
        inner.arrays, inner.budget = [*known, hidden], inner.rng.randint(0, 2)
        new = costly(inner, combined(inner, forcing, inner.changed(hidden)))
        later = [*known, hidden, new] if inner.chance(0.5) else [known[0], new]
        if inner.chance(0.7):
            output = inner.reshape(_drawn_from(inner, later, row), [1, *row.dims])
            outputs = write(inner, outputs, output, corner(inner, outputs, t))
        if inner.chance(0.5):
            inner.arrays, inner.budget = later, 1
            total = add_product(inner, total) or total
        return [new, seed, outputs, total]

    return counted_loop(s, carried, fixed, trips, 1, advance, start, step)


def there_and_back(s, x):
    """One scan stacks rows, some of which follow from others, and a second reads them."""
    if s.runs > 2 or s.budget < -1:
        return None
    s.budget -= 6
    trips, count = s.rng.choice([33, 40]), s.rng.randint(2, 3)
    row = x.shape.with_dims([s.rng.choice([64, 72, 90])])
    stack = row.with_dims([trips, *row.dims])

    def place(inner, counter, backwards):
        return inner.op("subtract", inner.index(trips - 1), counter) if backwards else counter

    def forward(inner, counter, state, fixed):
        (hidden, *stacks), t = state, place(inner, counter, falls)
        inner.arrays = [hidden, row_of(inner, fixed[0], t), fixed[1]]
        hidden = inner.offer(costly(inner, inner.changed(hidden)))
        for n, rows in enumerate(stacks):
            inner.budget = 2
            kept = inner.changed(inner.recent([y for y in inner.arrays if y.shape == row]))
            kept = inner.reshape(kept, [1, *row.dims])
            stacks[n] = write(inner, rows, kept, corner(inner, rows, t))
        return [hidden, *stacks]

    def backward(inner, counter, state, fixed):
        (total,), t = state, place(inner, counter, inner.chance(0.7))
        for rows in fixed[:count]:
            at = t if inner.chance(0.9) else inner.derived(t, trips)
            total = tamed(inner, combined(inner, total, row_of(inner, rows, at)))
        return [total]

    falls, blank = s.chance(0.2), [s.full(stack, 0)] * count
    last = counted_loop(
        s, [s.array(row), *blank], [s.array(stack), s.array(row)], trips, 1, forward
    )
    stacks = [s.arrays.pop() for _ in range(count)]
    s.arrays += stacks[: s.chance(0.15)]
    s.offer(counted_loop(s, [last], stacks, trips, 1, backward))
    return s.changed(x)


RECURRENCES = {recurrence: 2.5, there_and_back: 0.7}
