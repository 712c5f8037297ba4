"""Damages valid HLO text. Each mutant must be refused with an `insitu.Error`, or run correctly."""

import re
from random import Random
from unittest import mock

import numpy as np

import insitu
from fuzz.hostile import call_fenced
from insitu.checker import PlanError
from insitu.cpu import recorder
from insitu.hlo import OPS, parse, verify
from insitu.hlo.shape import DTYPES

MAX_RUN_BYTES = 1 << 22
_TOKEN = re.compile(r"-?\d+|[A-Za-z][\w.\-]*|\s+|.")
_NUMBERS = [0, 0, 1, 1, 2, 3, 4, 5, 7, 81, 100, -1, -2, 2**31, -(2**31), 2**63, 10**30]


def mutant(hlo, seed):
    """Most changes keep the syntax, and some change every use, so that many get past the checks."""
    rng, tokens = Random(seed), _TOKEN.findall(hlo)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        pool = rng.choice([_NUMBERS, _NUMBERS, DTYPES, OPS, tokens])
        places = [n for n, token in enumerate(tokens) if _is_of(token, pool)] or [0]
        at, new = rng.choice(places), str(rng.choice(list(pool)))
        if pool is tokens:
            tokens[at : at + rng.randrange(4)] = rng.choice([[], [new], tokens[at : at + 3] * 2])
        elif rng.random() < 0.5:
            tokens = [new if token == tokens[at] else token for token in tokens]
        else:
            tokens[at] = new
    return _with_inferred_shapes("".join(tokens)) if rng.random() < 0.7 else "".join(tokens)


def _is_of(token, pool):
    return token.lstrip("-").isdigit() if pool is _NUMBERS else token in pool


def _with_inferred_shapes(hlo):
    """Declare what the verifier says that a result is."""
    try:
        verify(parse(hlo))
    except insitu.Error as error:
        if found := re.match(r"<hlo>:(\d+):.* is declared as .*, but is (.*)", str(error)):
            lines, number = hlo.split("\n"), int(found[1]) - 1
            lines[number] = re.sub(r"= (\(.*?\)|\S+) ", f"= {found[2]} ", lines[number], count=1)
            return "\n".join(lines)
    return hlo


def try_mutant(hlo):
    """The module, arguments and results if it ran. A mutated loop may not end, so none is run."""
    try:
        module = parse(hlo)
        verify(module)
        instructions = [inst for each in module.computations for inst in each.instructions]
        sizes = [leaf.bytes for inst in instructions for _, leaf in inst.shape.leaves()]
        with mock.patch.object(recorder, "STACK_ARENA_BYTES", 0):  # The stack has no fences.
            executable = insitu.compile(hlo)
    except PlanError:
        raise
    except insitu.Error:
        return None
    if max(sizes, default=0) > MAX_RUN_BYTES or any(map(_may_not_end, instructions)):
        return None
    rng = np.random.default_rng(0)
    arguments = [_small_integers(shape, rng) for shape in module.argument_shapes]
    call_fenced(executable, arguments, at_start=True)
    return module, arguments, call_fenced(executable, arguments, at_start=False)


def _may_not_end(inst):
    reach = [abs(field) for window in inst.attrs.get("window", ()) for field in window]
    return inst.opcode in ("while", "loop", "infeed") or max(reach, default=0) > 1000


def _small_integers(shape, rng):
    if not shape.dtype.bits:
        return np.zeros((), np.uint8)
    return np.asarray(rng.integers(-3, 9, shape.dims)).astype(shape.dtype.numpy)
