"""One random program for each seed, as HLO text."""

from random import Random

from fuzz.arrays import MAKERS
from fuzz.batches import BATCHES
from fuzz.chains import chain
from fuzz.control import CONTROL, nesting, packed, unpacked
from fuzz.recurrences import RECURRENCES
from fuzz.scope import Scope, Theme
from fuzz.sparse import SPARSE
from fuzz.updates import CHANGERS
from fuzz.windows import WINDOWS
from insitu.analysis.registers import SMALL_ELEMENTS
from insitu.hlo import Module, format_module
from insitu.hlo.shape import DTYPES, tuple_shape

_BUDGETS = {0: 8, 1: 8, 2: 8, 4: 6, 7: 3, 12: 1.5, 20: 0.5}  # how many rules, and how often
_FLOATS = ["f32"] * 5 + ["f64"]
_INTEGERS = ["s32"] * 8 + ["u32", "s64", "u64", "s16", "s8", "u8"]


def random_program(seed, floats=True):
    """Without floats, every program is exact, because integers wrap."""
    rng = Random(seed)
    s = Scope(_theme(rng, floats), budget=rng.choices(*zip(*_BUDGETS.items(), strict=True))[0])
    results = []
    if s.chance(0.1):
        shapes = [s.shape(), tuple_shape([s.shape(), s.shape()])]
        s.arrays += unpacked(s, s.parameter(tuple_shape(s.shuffled(shapes))))
    while not results or (s.budget > 0 and len(results) < 4):
        shape = max(s.shape(), s.shape(), key=lambda shape: shape.size)
        if s.chance(0.08):
            results += chain(s)
            continue
        if s.chance(0.25):
            results.append(s.apply(s.theme.makers, shape))
            continue
        x = s.offer(s.parameter(shape)) if s.chance(0.6) else s.array(shape)
        results.append(
            s.apply(CONTROL | BATCHES | RECURRENCES, x) if s.chance(0.4) else s.changed(x)
        )
    used = {operand for inst in s.instructions for operand in inst.operands}
    results += [x for x in s.arrays if x not in results and s.chance(0.03 if x in used else 0.8)]
    results += results[:1] * s.chance(0.05)
    root = packed(s, nesting(s, len(results)), s.shuffled(results))
    module = Module(f"seed{seed}", s.finish(root, "main"), _donations(s, root))
    return format_module(module)


def _theme(rng, floats):
    """Lengths straddle vector widths and the register limit. Each program favours some rules."""
    is_large = rng.random() < 0.02
    lengths = [
        rng.choice([1, 2, 3, 3, 4, 4, 5, 6]),
        rng.choice([7, 8, 8, 9, 12, 13, 16, 16, 17, 24]),
        rng.choice([31, 32, 33, 48, 64, 67, SMALL_ELEMENTS, SMALL_ELEMENTS + 1, 96, 100, 128, 131]),
        *([rng.choice([200, 256, 517, 1000, 4099])] * 3 * is_large),
    ]
    lengths += rng.choices(lengths, k=2)
    names = [rng.choice(_FLOATS if floats and rng.random() < 0.65 else _INTEGERS) for _ in range(2)]
    dtypes = [DTYPES[name] for name in (names[0], names[0], names[0], rng.choice(names))]

    def favouring(rules):
        return {rule: weight * rng.choice([0.3, 1, 1, 3]) for rule, weight in rules.items()}

    makers, changers = (
        favouring(MAKERS | WINDOWS),
        favouring(CHANGERS | SPARSE | BATCHES | RECURRENCES | CONTROL),
    )
    index_type = DTYPES[rng.choice(["s32"] * 12 + ["s64"] * 4 + ["u32"])]
    return Theme(rng, lengths, dtypes, index_type, 150_000 if is_large else 3000, makers, changers)


def _donations(s, root):
    aliases, eagerness = {}, s.rng.choice([0, 0.5, 1])
    free = {(n, at): leaf for n, p in enumerate(s.parameters) for at, leaf in p.shape.leaves()}
    for at, shape in s.shuffled(root.shape.leaves()):
        alike = [given for given, leaf in free.items() if leaf == shape]
        if alike and s.chance(eagerness):
            aliases[at] = s.rng.choice(alike)
            del free[aliases[at]]
    return aliases
