"""The worst error of each math function in ulp, and its speed beside XLA's.

python -m benchmarks.accuracy [--speed] [OPCODE...]
"""

import argparse
from dataclasses import dataclass

import mpmath
import numpy as np

import insitu
from insitu.cli.timing import best_times

TYPES = {"f32": np.float32, "f64": np.float64}
WIDE = np.longdouble


def by_mpmath(function):
    """For what NumPy lacks in extended precision."""

    def one(x):
        with mpmath.workprec(80):
            return WIDE(str(function(float(x))))

    return np.vectorize(one, otypes=[WIDE])


@dataclass(frozen=True)
class Subject:
    """A function, and for each operand the interval in which it is interesting."""

    reference: object
    intervals: tuple
    cost: int = 1  # of its reference: it gets that many times fewer samples
    positive: bool = False


def unary(reference, low, high, **rest):
    return Subject(reference, ((low, high),), **rest)


SUBJECTS = {
    "exponential": unary(np.exp, -10, 10),
    "exponential-minus-one": unary(np.expm1, -2, 2),
    "exp2": unary(np.exp2, -10, 10),
    "logistic": unary(lambda x: 1 / (1 + np.exp(-x)), -20, 20),
    "log": unary(np.log, 0.3, 3),
    "log-plus-one": unary(np.log1p, -1, 2),
    "log2": unary(np.log2, 0.3, 3),
    "sine": unary(np.sin, -10, 10),
    "cosine": unary(np.cos, -10, 10),
    "tan": unary(np.tan, -10, 10),
    "asin": unary(np.arcsin, -1, 1),
    "acos": unary(np.arccos, -1, 1),
    "atan2": Subject(np.arctan2, ((-3, 3), (-3, 3))),
    "tanh": unary(np.tanh, -10, 10),
    "sinh": unary(np.sinh, -3, 3),
    "cosh": unary(np.cosh, -3, 3),
    "asinh": unary(np.arcsinh, -3, 3),
    "acosh": unary(np.arccosh, 1, 3),
    "atanh": unary(np.arctanh, -1, 1),
    "power": Subject(np.power, ((0.5, 2), (-1100, 1100))),
    "cbrt": unary(np.cbrt, -8, 8),
    "rsqrt": unary(lambda x: 1 / np.sqrt(x), 1, 4),
    "remainder": Subject(np.fmod, ((-1000, 1000), (-3, 3))),
    "erf": unary(by_mpmath(lambda x: mpmath.erf(np.clip(x, -10, 10))), -4, 4, cost=50),
    "lgamma": unary(by_mpmath(mpmath.loggamma), 0, 10, cost=50, positive=True),
}


def module(opcode, name, size):
    count, shape = len(SUBJECTS[opcode].intervals), f"{name}[{size}]"
    parameters = "".join(f"x{n} = {shape} parameter({n})\n" for n in range(count))
    operands = ", ".join(f"x{n}" for n in range(count))
    return f"HloModule m\nENTRY e {{\n{parameters}ROOT y = {shape} {opcode}({operands})\n}}"


def samples(interval, dtype, count, rng):
    """A third in the interval, a third of moderate size, and a third of any normal size."""
    info, third = np.finfo(dtype), count // 3
    exponents = [rng.uniform(-12, 12, third), rng.uniform(info.minexp + 2, info.maxexp, third)]
    scattered = 2.0 ** np.concatenate(exponents) * rng.choice([-1, 1], 2 * third)
    return np.concatenate([rng.uniform(*interval, third), scattered]).astype(dtype)


def ulps(got, exact):
    """Infinite for the wrong kind of result. Below the least normal number, zero is right too."""
    info = np.finfo(got.dtype)
    rounded = exact.astype(got.dtype)
    spacing = np.ldexp(WIDE(info.eps), np.maximum(np.frexp(exact)[1] - 1, info.minexp))
    errors = np.nan_to_num(np.abs(got - exact) / spacing, nan=np.inf)
    agree = ~np.isfinite(rounded) & ((got == rounded) | (np.isnan(got) & np.isnan(rounded)))
    return np.where(agree | ((np.abs(exact) < info.tiny) & (got == 0)), 0, errors)


@np.errstate(all="ignore")
def worst_error(opcode, name, count, compile=insitu.compile):
    """In ulp, with the operands that give it."""
    subject, rng = SUBJECTS[opcode], np.random.default_rng(0)
    xs = [samples(each, TYPES[name], count // subject.cost, rng) for each in subject.intervals]
    xs = [np.abs(x) if subject.positive else x for x in xs]
    (got,) = compile(module(opcode, name, len(xs[0])))(*xs)
    errors = ulps(got, subject.reference(*(x.astype(WIDE) for x in xs)))
    return float(errors.max()), [x[errors.argmax()].item() for x in xs]


def speeds(opcode, name, size, steps):
    """XLA's time and insitu's, in ns for each element, in a loop that feeds results back."""
    import jax

    jax.config.update("jax_enable_x64", True)
    names = {"exponential": "exp", "exponential-minus-one": "expm1", "log-plus-one": "log1p"}
    names |= {"sine": "sin", "cosine": "cos", "power": "pow", "remainder": "rem"}
    function = getattr(jax.lax, names.get(opcode, opcode), None) or getattr(jax.numpy, opcode)
    start = np.full(size, 1.3 if opcode == "acosh" else 0.9, TYPES[name])

    def chain(x):
        others = [x] * (len(SUBJECTS[opcode].intervals) - 1)
        return jax.lax.fori_loop(0, steps, lambda _, y: function(y, *others) * 1e-3 + x, x)

    theirs = jax.jit(chain)
    ours = insitu.compile(theirs.lower(start).as_text("hlo"))
    runs = (lambda: theirs(start).block_until_ready(), lambda: ours(start))
    return [seconds / size / steps * 1e9 for seconds in best_times(*runs)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("opcodes", nargs="*", default=SUBJECTS)
    parser.add_argument("--samples", type=int, default=1_500_000)
    parser.add_argument("--speed", action="store_true", help="time one element, and 1,024")
    options = parser.parse_args()
    for opcode in options.opcodes:
        cells = []
        for name in TYPES:
            if options.speed:
                for size, steps in ((1, 20_000), (1024, 200)):
                    theirs, ours = speeds(opcode, name, size, steps)
                    cells.append(f"{name}[{size}] {ours:5.2f} ns {theirs / ours:4.1f}x")
            else:
                error, operands = worst_error(opcode, name, options.samples)
                cells.append(f"{name} {error:5.2f} at {operands!s:44}")
        print(f"{opcode:22}", *cells, sep="  ", flush=True)


if __name__ == "__main__":
    main()
