"""Writes one LLVM function as text, with structured control flow.

A pure instruction is emitted once, outside every loop that it does not depend on. With that and
explicit vectors, LLVM's optimiser has little left to do, and it is most of the compile time.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from insitu.analysis.cost import ASSUMED_TRIPS
from insitu.codegen.unit import Unit
from insitu.codegen.values import (
    POINTER,
    RARELY_TRUE,
    Operand,
    Value,
    constant_text,
    llvm_type,
    python_number,
)
from insitu.hlo.shape import PRED, S32, S64, U8, DType

Values = Sequence[Value]
MAX_TIGHT_LOOP_LINES = 12

# LLVM 22.1 folds `vpmovb2m` and `kmov` into `vpmovmskb` even if that cannot name the register, or
# if the mask is needed again. It leaves alone a mask register that another block uses, so a block
# that is never reached uses all eight, in each function with a vector. It holds no instruction.
_USE_EVERY_MASK = """callbr void asm "", "!i"() to label %done [label %masks]
masks:
call void asm "", "{k0},{k1},{k2},{k3},{k4},{k5},{k6},{k7}"(
  i16 undef, i16 undef, i16 undef, i16 undef, i16 undef, i16 undef, i16 undef, i16 undef)
unreachable
done:"""


@dataclass(eq=False)
class Scope:
    """A function's body, a loop's or a branch's."""

    depth: int
    label: str  # of the block being written
    floor: int  # the depth beyond which nothing may be hoisted: that of the nearest branch
    runs: float  # an estimate of how often
    lines: list[str] = field(default_factory=list)


@dataclass
class Loop:
    """The body sets `state` to the next iteration's. After the loop it is the final state."""

    index: Value
    state: list[Value]


@dataclass
class Hints:
    """What emitting a loop's body showed about the loop variables, which go by their names."""

    # The values from which some test of an index has another outcome.
    turning_points: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    # Those that step to the next element in memory, in a load whose lanes do not.
    along_memory: set[str] = field(default_factory=set)


class Function:
    def __init__(
        self,
        unit: Unit,
        parameters: Sequence[DType] = (),
        returns: DType | None = None,
        lanes: int = 1,
    ) -> None:
        self.unit, self.target = unit, unit.target
        self.return_type = llvm_type(returns, lanes) if returns else "void"
        self.scopes = [Scope(0, "entry", 0, 1)]
        self.parameters = [
            Value(self, f"%p{n}", t, lanes, self.scopes[0]) for n, t in enumerate(parameters)
        ]
        self.attributes = "nounwind"
        self.contracts = True  # whether a product and a sum may be rounded once
        self.cycles = 0.0  # an estimate, for one call
        self.unshared_cycles = 0.0  # of the kernels that it calls, or infinite if threads share one
        self.hints = Hints()
        self.stack_bytes = self.callee_stack_bytes = 0
        self.helpers: list[str] = []  # that it calls
        self.inlined = 0  # how many vectors' worth of math functions it spells out
        self._stack: list[str] = []
        self._shared: dict[tuple[str, ...], list[Value]] = {}
        self._known: dict[str, Value] = {}
        self._from_lanes: set[str] = set()  # scalars that are made from a lane of a vector
        self._numbers = count()
        self._result = "void"

    def text(self) -> str:
        head = f"({', '.join(map(repr, self.parameters))}) {self.attributes} {{\nentry:"
        lines = [head, *self._stack, *self.scopes[0].lines]
        if self.target.has("avx512vl") and any("<" in line for line in lines):
            lines.append(_USE_EVERY_MASK)
        return "\n".join([*lines, f"ret {self._result}\n}}"])

    def returns(self, value: Value) -> None:
        self._result = repr(value)

    # Values

    def constant(self, dtype: DType, value: Any) -> Value:
        value = python_number(value)
        return Value(self, constant_text(dtype, value), dtype, 1, self.scopes[0], value)

    def index(self, value: Operand) -> Value:
        if type(value) is int and abs(value) < 2**63:  # A short cut, for most of all constants.
            return Value(self, str(value), S64, 1, self.scopes[0], value)
        return value if isinstance(value, Value) else self.constant(S64, value)

    def symbol(self, name: str) -> Value:
        self.callee_stack_bytes = max(self.callee_stack_bytes, self.unit.stack_depths.get(name, 0))
        return Value(self, f"@{name}", POINTER, 1, self.scopes[0])

    def is_visible(self, value: Value) -> bool:
        depth = value.scope.depth
        return depth < len(self.scopes) and self.scopes[depth] is value.scope

    def depth_for(self, operands: Sequence[Value]) -> int:
        """The outermost scope in which something made from these values can go."""
        depth = self.scopes[-1].floor
        for operand in operands:
            if operand.scope.depth > depth:
                depth = operand.scope.depth
        return depth

    def pure(self, text: str, dtype: DType, lanes: int, *operands: Value) -> Value:
        """An instruction that cannot trap, and whose result depends on its operands alone."""
        known, is_odd = self._known.get(text), lanes & lanes - 1
        if known is not None and (
            known.scope is self.scopes[-1] if is_odd else self.is_visible(known)
        ):
            return known.bitcast(dtype)
        # LLVM passes a vector of odd length from block to block lane by lane.
        scope = self.scopes[-1 if is_odd else self.depth_for(operands)]
        value = self._known[text] = self._emit(scope, text, dtype, lanes)
        for operand in operands:
            if operand.scope is scope and operand.ready >= value.ready:
                value.ready = operand.ready + 1
            if lanes == 1 and (operand.lanes > 1 or operand.ref in self._from_lanes):
                self._from_lanes.add(value.ref)
        return value

    def once(self, name: str, operands: Values, write: Callable[[], Values]) -> list[Value]:
        """Treat the code that `write` emits, which may branch, as one pure instruction."""
        key = name, *map(repr, operands)
        known = self._shared.get(key)
        if known is None or not all(map(self.is_visible, known)):
            with self.hoisted(operands):
                known = self._shared[key] = list(write())
        return known

    def emit(self, text: str, dtype: DType, lanes: int = 1) -> Value:
        """An instruction that must stay where it is."""
        return self._emit(self.scopes[-1], text, dtype, lanes)

    def _emit(self, scope: Scope, text: str, dtype: DType, lanes: int) -> Value:
        ref = f"%v{next(self._numbers)}"
        scope.lines.append(f"{ref} = {text}")
        self.cycles += scope.runs * (1 if lanes == 1 else -(-lanes // self.target.lanes(dtype)))
        return Value(self, ref, dtype, lanes, scope)

    def do(self, text: str) -> None:
        """An instruction with no result."""
        self.scopes[-1].lines.append(text)
        self.cycles += self.scopes[-1].runs

    @contextmanager
    def exact(self, unless: bool = False) -> Iterator[None]:
        """Round every floating-point operation as it is written."""
        before, self.contracts = self.contracts, unless
        yield
        self.contracts = before

    # Calls

    def _call_text(self, callee: str | Value, returns: str, arguments: Values) -> str:
        if isinstance(callee, str) and callee not in self.unit.declarations:
            types = ", ".join(argument.type for argument in arguments)
            self.unit.declarations[callee] = f"declare {returns} @{callee}({types})"
        name = (self.symbol(callee) if isinstance(callee, str) else callee).ref
        return f"call {returns} {name}({', '.join(map(repr, arguments))})"

    def call(self, callee: str | Value, *arguments: Value) -> None:
        self.do(self._call_text(callee, "void", arguments))

    def call_for(
        self, dtype: DType, callee: str | Value, *arguments: Value, lanes: int = 1
    ) -> Value:
        return self.emit(self._call_text(callee, llvm_type(dtype, lanes), arguments), dtype, lanes)

    def call_pure(self, name: str, dtype: DType, lanes: int, *arguments: Value) -> Value:
        text = self._call_text(name, llvm_type(dtype, lanes), arguments)
        return self.pure(text, dtype, lanes, *arguments)

    def helper(self, name: str, build: Callable[[], Function]) -> str:
        """Prepare for one call of a function that the whole unit shares, and give its name."""
        if name not in self.unit.helpers:
            self.unit.helpers[name] = build()
            self.unit.declarations[name] = ""
        self.helpers.append(name)
        self.cycles += self.scopes[-1].runs * self.unit.helpers[name].cycles
        return name

    # Memory

    def allocate(self, size: int) -> Value:
        """Space on the stack, for the whole call."""
        ref = f"%v{next(self._numbers)}"
        self._stack.append(f"{ref} = alloca [{size} x i8], align 32")
        self.stack_bytes += size
        return Value(self, ref, POINTER, 1, self.scopes[0])

    def load(self, pointer: Value, dtype: DType, lanes: int = 1, fixed: bool = False) -> Value:
        """`fixed` promises that nothing writes this memory while the result is needed."""
        if dtype is PRED:
            return self.load(pointer, U8, lanes, fixed).differs(0)
        text = f"load {llvm_type(dtype, lanes)}, {pointer}, align {dtype.real.bytes}"
        return self.pure(text, dtype, lanes, pointer) if fixed else self.emit(text, dtype, lanes)

    def store(self, pointer: Value, value: Value) -> None:
        value = value.resize(U8) if value.dtype is PRED else value
        if pointer.ref in self._from_lanes and self.target.is_x86:
            pointer = self._in_own_register(pointer)
        # Without AVX512-VL, LLVM 22.1 can abort on a masked store that it makes of a plain one.
        kind = "store volatile" if value.lanes > 1 and self.target.has("avx512f") else "store"
        self.do(f"{kind} {value}, {pointer}, align {value.dtype.real.bytes}")

    def _in_own_register(self, pointer: Value) -> Value:
        """An AMD Zen 4 guesses that a load finds the last store that named the same registers, even
        if a move from a vector has changed one since. Each wrong guess costs tens of cycles.
        """
        return self.emit(f'call ptr asm "", "=r,0"({pointer})', POINTER)

    # Control flow

    def _open(self, is_branch: bool, runs: float) -> Scope:
        outer, depth, label = self.scopes[-1], len(self.scopes), f"b{next(self._numbers)}"
        self.scopes.append(
            Scope(depth, label, depth if is_branch else outer.floor, outer.runs * runs)
        )
        return self.scopes[-1]

    def _fresh(self, like: Values) -> list[Value]:
        scope = self.scopes[-1]
        return [Value(self, f"%v{next(self._numbers)}", x.dtype, x.lanes, scope) for x in like]

    def _continue_at(self, label: str) -> None:
        self.scopes[-1].lines.append(f"{label}:")
        self.scopes[-1].label = label

    def _close_loop(
        self, start: str, phis: Values, initial: Values, following: Values, jump: str
    ) -> None:
        inner = self.scopes.pop()
        outer = self.scopes[-1]
        outer.lines += [f"br label %{start}", f"{start}:"]
        for phi, first, later in zip(phis, initial, following, strict=True):
            sources = f"[{first.ref}, %{outer.label}], [{later.ref}, %{inner.label}]"
            outer.lines.append(f"{phi.ref} = phi {phi.type} {sources}")
        outer.lines += [*inner.lines, jump]
        self._continue_at(f"{start}.end")

    def here(self, values: Values) -> list[Value]:
        """The same values, usable only in the current scope."""
        return [Value(self, x.ref, x.dtype, x.lanes, self.scopes[-1]) for x in values]

    @contextmanager
    def loop(
        self, start: Operand, stop: Operand, state: Values = (), trips: float | None = None
    ) -> Iterator[Loop]:
        """Count from `start` up to `stop`, which must be greater. `trips` is a hint."""
        start, stop = self.index(start), self.index(stop)
        if start.constant is not None and stop.constant is not None:
            trips = stop.constant - start.constant
            if trips == 1:
                yield Loop(start, list(state))
                return
        lanes, state = [x.lanes for x in state], [x.with_spare_lanes() for x in state]
        label = self._open(False, trips or ASSUMED_TRIPS).label
        phis = self._fresh([start, *state])
        loop = Loop(phis[0], list(map(Value.first_lanes, phis[1:], lanes)))
        yield loop
        following = [x.spread(n).with_spare_lanes() for x, n in zip(loop.state, lanes, strict=True)]
        step = self._next_index(loop.index, state)
        jump = f"br {step.differs(stop)}, label %{label}, label %{label}.end"
        self._close_loop(label, phis, [start, *state], [step, *following], jump)
        loop.state = list(map(Value.first_lanes, self.here(following), lanes))

    def _next_index(self, index: Value, state: Values) -> Value:
        """LLVM's strength reduction is slow, so a loop that it would not help hides its index.

        It helps a tight loop, and one with counters of its own, which it can widen.
        """
        step = self.emit(f"add nuw nsw {index}, 1", S64)
        has_counters = any(x.lanes == 1 and x.dtype.is_integer for x in state)
        if has_counters or len(self.scopes[-1].lines) <= MAX_TIGHT_LOOP_LINES:
            return step
        return self.emit(f"freeze {step}", S64)

    def while_loop(
        self, state: Values, test: Callable[[Values], Value], body: Callable[[Values], Values]
    ) -> list[Value]:
        label = self._open(False, ASSUMED_TRIPS).label
        phis = self._fresh(state)
        self.do(f"br {test(phis)}, label %{label}.body, label %{label}.end")
        self._continue_at(f"{label}.body")
        following = [x.spread(phi.lanes) for x, phi in zip(body(phis), phis, strict=True)]
        self._close_loop(label, phis, state, following, f"br label %{label}")
        return self.here(phis)

    def switch(
        self,
        selector: Value,
        branches: Sequence[Callable[[], Values | None]],
        rare: bool = False,
        usual: bool = False,
    ) -> list[Value]:
        """Run one branch, and give the values that it returns.

        A true predicate picks the first of two, which `rare` says is unlikely and `usual` counts
        in full in the cost. An index out of range picks the last.
        """
        odds = (0, 1) if rare else (1, 0) if usual else [1 / len(branches)] * len(branches)
        arms = []
        for branch, runs in zip(branches, odds, strict=True):
            scope = self._open(True, runs)
            arms.append((scope.label, scope, list(branch() or ())))
            self.scopes.pop()
        lanes = [max(x.lanes for x in xs) for xs in zip(*(arm[2] for arm in arms), strict=True)]
        for _, scope, values in arms:
            self.scopes.append(scope)
            values[:] = [x.spread(n) for x, n in zip(values, lanes, strict=True)]
            self.scopes.pop()
        labels, end = [f"label %{arm[0]}" for arm in arms], f"{arms[0][0]}.end"
        if selector.dtype is PRED:
            weights = RARELY_TRUE if rare else ""
            self.do(f"br {selector}, {labels[0]}, {labels[1]}{weights}")
        else:
            cases = " ".join(f"i32 {n}, {label}" for n, label in enumerate(labels[:-1]))
            self.do(f"switch {selector.resize(S32)}, {labels[-1]} [{cases}]")
        for label, scope, _ in arms:
            self.scopes[-1].lines += [f"{label}:", *scope.lines, f"br label %{end}"]
        self._continue_at(end)
        results = self._fresh(arms[0][2])
        for n, result in enumerate(results):
            first = arms[0][2][n]
            if self.is_visible(first) and all(values[n].ref == first.ref for _, _, values in arms):
                results[n] = first
                continue
            sources = ", ".join(f"[{values[n].ref}, %{scope.label}]" for _, scope, values in arms)
            self.scopes[-1].lines.append(f"{result.ref} = phi {result.type} {sources}")
        return results

    def when(
        self, test: Value, body: Callable[[], None], rare: bool = False, usual: bool = False
    ) -> None:
        if test.constant is None:
            self.switch(test, [body, lambda: None], rare, usual)
        elif test.constant:
            body()

    @contextmanager
    def hoisted(self, operands: Sequence[Value]) -> Iterator[None]:
        """Write in the outermost scope that has these values, as for a pure instruction."""
        before, self.scopes = self.scopes, self.scopes[: self.depth_for(operands) + 1]
        yield
        self.scopes = before
