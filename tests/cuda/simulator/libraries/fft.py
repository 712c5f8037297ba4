"""cuFFT."""

import math

import numpy as np

from simulator.errors import require
from simulator.libraries.base import Library, Thing, exported

_C2C, _R2C, _C2R, _DOUBLE = 0x29, 0x2A, 0x2C, 0x40


class Cufft(Library):
    BINDINGS = "nvmath.bindings.cufft"

    @exported("create")
    def _create(self):
        number = max(self.things, default=0) + 1
        self.things[number] = Thing(allocates=True, work=None)
        return number

    @exported("destroy")
    def _destroy(self, plan):
        self.forget(plan)

    @exported("set_stream", "set_auto_allocation", "set_work_area")
    def _set(self, plan, value):
        fields = {"set_stream": "stream", "set_auto_allocation": "allocates"}
        setattr(self.things[plan], fields.get(self.name, "work"), value)

    @exported("make_plan_many64")
    def make_plan(self, plan, rank, lengths, *rest):
        (transform, batch), lengths = rest[6:], lengths[:rank]
        require(not (rest[0] or rest[3]), "only packed arrays are simulated")
        require(1 <= rank <= 3 and min(*lengths, batch) > 0, "a bad size")
        is_awkward = any(n > 127 and all(n % p for p in range(2, 128)) for n in lengths)
        size = (
            batch
            * math.prod(lengths)
            * (8 if transform & _DOUBLE else 4)
            * (16 if is_awkward else 1)
        )
        vars(self.things[plan]).update(lengths=lengths, transform=transform, batch=batch, size=size)
        return size

    @exported("xt_exec")
    def execute(self, plan, source, target, direction):
        plan = self.things[plan]
        require(plan.allocates or plan.work, "the plan has no work area")
        real, whole = ("f8", "c16") if plan.transform & _DOUBLE else ("f4", "c8")
        dims, axes = (plan.batch, *plan.lengths), tuple(range(1, len(plan.lengths) + 1))
        half, kind = (*dims[:-1], dims[-1] // 2 + 1), plan.transform & ~_DOUBLE
        forms = {_C2C: [(whole, dims)] * 2, _R2C: [(real, dims), (whole, half)]}
        given, made = forms.get(kind) or forms[_R2C][::-1]

        def run():
            x, y = self.array(source, *given), self.array(target, *made)
            if kind == _C2R:
                self.store(y, _from_hermitian(x, plan.lengths, axes), x)
                x[...] = np.nan
            elif kind == _R2C:
                self.store(y, np.fft.rfftn(x, axes=axes), x)
            else:
                inverse = {-1: False, 1: True}[direction]
                self.store(
                    y,
                    np.fft.ifftn(x, axes=axes, norm="forward")
                    if inverse
                    else np.fft.fftn(x, axes=axes),
                    x,
                )

        self.submit(plan.stream, run, plan.work, plan.size * bool(plan.work))


def _from_hermitian(x, lengths, axes):
    """The result is undefined where the operand lacks the symmetry. Here the excess is added in."""
    result = np.fft.irfftn(x, lengths, axes, norm="forward")
    excess = np.abs(np.fft.rfftn(result, axes=axes, norm="forward") - x)
    return result + excess.max(axes, keepdims=True)
