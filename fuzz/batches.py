"""What `vmap` makes of nested branches and loops: each member of a batch has a row and a place.

A near miss lets one member see another, or offers a version that a select would have dropped.
"""

from fuzz.arrays import combined, tamed
from fuzz.control import MAX_DEPTH, counted_loop, enter
from insitu.hlo.shape import PRED, S32


def _read(s, table, at):
    return s.op(
        "gather",
        table,
        at,
        offset_dims=(),
        collapsed_slice_dims=(1,),
        start_index_map=(1,),
        operand_batching_dims=(0,),
        start_indices_batching_dims=(0,),
        index_vector_dim=1,
        slice_sizes=(1, 1),
    )


def _write(s, table, at):
    old = _read(s, table, s.op("add", at, s.full(at.shape, s.rng.randint(-1, 2))))
    new = tamed(s, combined(s, old, s.cast(at, old.shape.dtype)))
    if s.chance(0.2):
        corner = s.index(0), s.position(table.shape.dims[1])
        return s.op("dynamic-update-slice", table, s.reshape(new, (at.shape.size, 1)), *corner), at
    changed = s.op(
        "scatter",
        table,
        at,
        new,
        update_window_dims=(),
        inserted_window_dims=(1,),
        scatter_dims_to_operand_dims=(1,),
        input_batching_dims=(0,),
        scatter_indices_batching_dims=(0,),
        index_vector_dim=1,
        to_apply=s.combiner(s.rng.choice(["set", "set", "add"]), table.shape.dtype),
    )
    return changed, at


def _is_high(s, table, at):
    value = _read(s, table, at)
    return s.compare(s.rng.choice(["GT", "LE", "NE"]), value, s.full(value.shape, 1))


def _move(s, table, at):
    step = s.select(_is_high(s, table, at), s.full(at.shape, 3), s.full(at.shape, -1))
    return table, s.op("add", at, step)


def _mix(s, table, at):
    if s.chance(0.3):
        return s.offer(table), at
    if s.chance(0.5):
        return table, s.op("reverse", at, dimensions=(0,))
    return table, s.op("xor", at, s.broadcast(s.reduce("add", at, [0], 0), at.shape.dims))


def _choose(s, test, ones, others):
    spread = (s.broadcast(test, x.shape.dims, [0]) for x in ones)
    return [s.select(*three) for three in zip(spread, ones, others, strict=True)]


def _branch(s, table, at):
    if s.chance(0.25):
        which = s.op("clamp", s.full(at.shape, 0), at, s.full(at.shape, 2))
        chosen, *others = (_steps(s, table, at) for _ in range(3))
        for n, other in zip((2, 1), others, strict=True):
            chosen = _choose(s, s.compare("LT", which, s.full(at.shape, n)), other, chosen)
        return chosen
    sides = _steps(s, table, at), _steps(s, table, at) if s.chance(0.4) else (table, at)
    return _choose(s, _is_high(s, table, at), *s.shuffled(sides))


def _while(s, table, at):
    """Each member counts down, and may stop early."""
    passed = [table, at, s.op("and", at, s.full(at.shape, 3))]
    state, stop = s.op("tuple", *passed), s.rng.choice([None, 0, 1, 3])

    def entered():
        inner, arrays = enter(s, state.shape, passed, s.budget, 3)
        going = inner.compare("GT", arrays[2], inner.full(at.shape, 0))
        if stop is not None:
            value = _read(inner, *arrays[:2])
            usual = inner.compare("NE", value, inner.full(value.shape, stop))
            going = inner.op("and", going, usual)
        return inner, arrays, going

    inner, old, going = entered()
    new = [*_steps(inner, *old[:2]), inner.op("add", old[2], inner.full(at.shape, -1))]
    following = _choose(inner, going, new, old)
    following[1] = new[1] if s.chance(0.05) else following[1]
    body = inner.finish(inner.op("tuple", *following), "body")
    inner, _, going = entered()
    condition = inner.finish(inner.reduce("or", going, [0], False), "condition")
    return s.elements(s.op("while", state, condition=condition, body=body))[:2]


def _counted(s, table, at):
    def advance(inner, _, state, __):
        return _steps(inner, *state)

    table = counted_loop(s, [table, at], [], s.rng.choice([2, 3]), s.budget, advance)
    return table, s.arrays.pop()


def _steps(s, table, at):
    for _ in range(s.rng.randint(1, 3)):
        s.budget -= 1
        rules = {_write: 8, _move: 3, _mix: 0.7}
        if s.budget > 0:
            rules |= {_branch: 3} | ({_while: 6, _counted: 3} if s.depth < MAX_DEPTH else {})
        (rule,) = s.rng.choices(list(rules), rules.values())
        table, at = rule(s, table, at)
    return table, at


def batched_branch(s, x):
    if s.runs > 10 or s.budget < -1 or x.shape.dtype is PRED:
        return None
    fits = x.shape.rank == 2 and 1 < x.shape.dims[0] <= 9 and x.shape.size > 80
    table = x if fits else s.array(x.shape.with_dims([s.rng.choice([2, 3, 8]), 64]))
    at = s.array(table.shape.with_dims(table.shape.dims[:1]).with_dtype(S32))
    budget, s.budget = s.budget, s.rng.randint(2, 6)
    table, at = map(s.offer, _branch(s, combined(s, table, s.full(table.shape, 1)), at))
    s.budget = budget - 6
    return table if fits else s.changed(x)


BATCHES = {batched_branch: 2}
