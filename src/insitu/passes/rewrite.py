"""The engine behind the passes that replace instructions by rules.

It builds the module afresh. Each instruction, those that rules make too, is offered to the rules
and then merged with any equal one. While a loop body or a branch is rebuilt, it refers directly to
the values outside it. So rules see through its boundary, and invariant work lands outside the
loop. When it is finished, the outer values that it still needs become its operands.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from insitu.analysis.access import is_index_grid
from insitu.analysis.loops import state_size, trip_count
from insitu.analysis.ranges import Ranges
from insitu.analysis.registers import is_small, is_view
from insitu.analysis.remaking import is_better_remade
from insitu.hlo import Builder, Computation, Instruction, Module
from insitu.hlo.attributes import Attributes
from insitu.hlo.ops import FILLS, READS, UPDATES, WITH_BODIES, has_effect
from insitu.hlo.shape import tuple_shape
from insitu.passes.dead_code import remove_dead_code
from insitu.passes.tidy import value_key

# A rule returns what replaces the instruction, or None to leave it to the next rule.
Rule = Callable[["Rewriter", Instruction], Instruction | None]
Rules = Mapping[str, Sequence[Rule]]

MAX_RULE_DEPTH = 24


def rewrite(module: Module, rules: Rules) -> None:
    _rewrite_function(module.entry, _Context(rules))
    remove_dead_code(module)


def merge_rules(*tables: Rules) -> Rules:
    merged: dict[str, list[Rule]] = {}
    for table in tables:
        for opcode, rules in table.items():
            merged.setdefault(opcode, []).extend(rules)
    return merged


@dataclass
class _Context:
    rules: Rules
    ranges: Ranges = field(default_factory=Ranges)
    home: dict[Instruction, Rewriter] = field(default_factory=dict)
    uses: Counter[Instruction] = field(default_factory=Counter)
    rewritten: set[Computation] = field(default_factory=set)
    depth: int = 0


def _rewrite_function(computation: Computation, context: _Context) -> None:
    context.rewritten.add(computation)
    b = Rewriter(context)
    arguments = [b.parameter_like(parameter) for parameter in computation.parameters]
    computation.root = b.rebuild(computation, arguments)
    computation.parameters, computation.instructions = b.parameters, b.instructions


class Rewriter(Builder):
    """Builds one computation, through the rules."""

    def __init__(self, context: _Context, outer: Rewriter | None = None, is_loop: bool = False):
        super().__init__(outer.origin if outer else None)
        self.context, self.outer, self.is_loop = context, outer, is_loop
        self.ranges = context.ranges
        self.known: dict[Hashable, Instruction] = {}

    def has_one_use(self, inst: Instruction) -> bool:
        """A guide to what pays, never to what is valid: it counts uses before this pass."""
        return self.context.uses[inst] <= 1 and self.context.home.get(inst) is self

    def parameter_like(self, old: Instruction) -> Instruction:
        self.origin = old.origin
        new = self.parameter(old.shape, old.name)
        self.context.home[new] = self
        return new

    def rebuild(self, computation: Computation, arguments: Sequence[Instruction]) -> Instruction:
        uses = Counter(operand for inst in computation.instructions for operand in inst.operands)
        values = dict(zip(computation.parameters, arguments, strict=True))
        for inst in computation.instructions:
            if inst not in values:
                self.origin = inst.origin
                values[inst] = self.clone(inst, [values[operand] for operand in inst.operands])
            self.context.uses[values[inst]] += uses[inst]
        return values[computation.root]

    def add(self, inst: Instruction) -> Instruction:
        opcode, context = inst.opcode, self.context
        if opcode == "tuple":
            return self.append(inst)
        if opcode == "get-tuple-element" and inst.operands[0].opcode == "tuple":
            return inst.operands[0].operands[int(inst.attrs["index"])]
        if opcode in WITH_BODIES:
            depth, context.depth = context.depth, 0
            result = self.add_loop(inst) if opcode == "loop" else self.add_case(inst)
            context.depth = depth
            return result
        if has_effect(inst):
            return self.apply_rules(inst)
        if self.is_loop and self.outer and self.is_invariant(inst):
            return self.outer.add(inst)
        key = value_key(inst)
        if key not in self.known:
            self.known[key] = self.apply_rules(inst)
        return self.known[key]

    def is_invariant(self, inst: Instruction) -> bool:
        home = self.context.home
        # A custom call may fail, so it must not run for a loop that does not.
        return inst.opcode != "custom-call" and all(home[o] is not self for o in inst.operands)

    def apply_rules(self, inst: Instruction) -> Instruction:
        context = self.context
        for callee in inst.called:
            if callee not in context.rewritten:
                _rewrite_function(callee, context)
        self.ranges.learn(inst)
        if context.depth < MAX_RULE_DEPTH:
            origin, self.origin = self.origin, inst.origin
            context.depth += 1
            rules = (rule(self, inst) for rule in context.rules.get(inst.opcode, ()))
            replacement = next(filter(None, rules), None)
            context.depth -= 1
            self.origin = origin
            if replacement:
                assert replacement.shape == inst.shape, f"{inst} became {replacement}"
                return replacement
        return self.append(inst)

    def append(self, inst: Instruction) -> Instruction:
        self.context.home[inst] = self
        self.instructions.append(inst)
        return inst

    def add_loop(self, inst: Instruction) -> Instruction:
        old_body, old_condition = inst.attrs["body"], inst.attrs["condition"]
        results = inst.operands[: state_size(inst)]
        trips = trip_count(inst)
        if trips == 0 and not has_effect(inst):
            return self.op("tuple", *results)
        if trips == 1 and not any(map(has_effect, old_condition.instructions)):
            return self.op("tuple", *self.rebuild(old_body, inst.operands).operands)
        moving = [n for n in range(len(results)) if not _stays(inst, n)]

        def enter(old: Computation) -> tuple[Rewriter, list[Instruction]]:
            inner, arguments = Rewriter(self.context, self, is_loop=True), list(inst.operands)
            for n in moving:
                arguments[n] = inner.parameter_like(old.parameters[n])
            return inner, arguments

        condition, arguments = enter(old_condition)
        test = condition.rebuild(old_condition, arguments)
        body, arguments = enter(old_body)
        for n, interval in self.ranges.in_body(inst).items():
            if n in moving:
                self.ranges.known[arguments[n]] = interval
        following = body.rebuild(old_body, arguments).operands
        root = body.op("tuple", *(following[n] for n in moving))
        outside, (new_condition, new_body) = _close(
            [(condition, test, old_condition.name), (body, root, old_body.name)]
        )
        operands = [results[n] for n in moving] + outside
        attrs = inst.attrs | Attributes(condition=new_condition, body=new_body)
        loop = Instruction("loop", root.shape, operands, attrs, inst.name, inst.origin)
        return self.with_results(results, moving, loop)

    def add_case(self, inst: Instruction) -> Instruction:
        (selector, *arguments), old = inst.operands, inst.called
        if selector.opcode == "constant":
            chosen = int(selector.literal) ^ (selector.shape.dtype.kind == "pred")
            return self.rebuild(old[chosen if 0 <= chosen < len(old) else -1], arguments)
        inner = [Rewriter(self.context, self) for _ in old]
        given = [
            b.rebuild(branch, arguments).operands for b, branch in zip(inner, old, strict=True)
        ]
        results = list(given[0])
        varying = [n for n, x in enumerate(results) if any(other[n] is not x for other in given)]
        if len(old) == 1:
            varying = list(range(len(results)))
        outside, branches = _close(
            [
                (b, b.op("tuple", *(values[n] for n in varying)), branch.name)
                for b, values, branch in zip(inner, given, old, strict=True)
            ]
        )
        shape = tuple_shape(results[n].shape for n in varying)
        attrs = inst.attrs | {"branch_computations": tuple(branches)}
        case = Instruction("case", shape, [selector, *outside], attrs, inst.name, inst.origin)
        return self.with_results(results, varying, case)

    def with_results(
        self, results: list[Instruction], replaced: list[int], inst: Instruction
    ) -> Instruction:
        self.origin = inst.origin
        for n, element in zip(replaced, self.elements(self.apply_rules(inst)), strict=True):
            results[n] = element
        return self.op("tuple", *results)


def _stays(loop: Instruction, index: int) -> bool:
    """Whether an element of the state keeps its first value."""
    body = loop.attrs["body"]
    first, following = loop.operands[index], body.root.operands[index]
    if first.opcode == following.opcode == "constant":
        return value_key(first) == value_key(following)
    return bool(following is body.parameters[index])


def _is_remade(inst: Instruction) -> bool:
    """Whether a body is better off making this value itself than being handed it."""
    if inst.opcode in FILLS or is_view(inst):
        return True
    if is_index_grid(inst) or is_better_remade(inst):
        return True
    if inst.opcode not in ("slice", "dynamic-slice") or is_small(inst.shape):
        return False
    is_column = inst.shape.dims[-1] == 1 < inst.operands[0].shape.dims[-1]
    return not is_column


def _close(
    bodies: Sequence[tuple[Rewriter, Instruction, str]],
) -> tuple[list[Instruction], list[Computation]]:
    """Finish the bodies of one instruction. Also returns the outer values that they now take."""
    results = (x for b, root, _ in bodies if not b.is_loop for x in root.operands)
    changed = set(map(_before_updates, results))
    needs = [_outer_needs(b, root, changed) for b, root, _ in bodies]
    outside = list({value: None for _, taken, _ in needs for value in taken})
    finished = []
    for (b, root, name), (own, _, remade) in zip(bodies, needs, strict=True):
        final = Builder()
        final.parameters, final.instructions = list(b.parameters), list(b.parameters)
        local = {}
        for value in outside:
            final.origin = value.origin
            local[value] = final.parameter(value.shape, value.name)
        for value in remade:
            local[value] = final.clone(value, [local[operand] for operand in value.operands])
        for inst in own:
            inst.operands = [local.get(operand, operand) for operand in inst.operands]
            final.add(inst)
        finished.append(final.finish(local.get(root, root), name))
        b.context.rewritten.add(finished[-1])
    return outside, finished


def _before_updates(x: Instruction) -> Instruction:
    while x.opcode in ("reshape", *UPDATES):
        x = x.operands[0]
    return x


def _outer_needs(
    b: Rewriter, root: Instruction, changed: set[Instruction]
) -> tuple[list[Instruction], list[Instruction], list[Instruction]]:
    """A body's live instructions, the outer values that it takes, and those that it remakes."""
    home = b.context.home
    live, own = {root}, []
    for inst in reversed(b.instructions):
        if inst.opcode != "parameter" and (inst in live or has_effect(inst)):
            live.update(inst.operands)
            own.append(inst)
    own.reverse()
    taken: dict[Instruction, None] = {}
    remade: dict[Instruction, None] = {}

    def need(value: Instruction, depth: int = 0) -> None:
        if value in taken or value in remade:
            return
        is_version = value in changed and value.opcode in READS  # A branch needs it to itself.
        if _is_remade(value) and not is_version and depth < MAX_RULE_DEPTH:
            for operand in value.operands:
                need(operand, depth + 1)
            remade[value] = None
        else:
            taken[value] = None

    for value in (*(operand for inst in own for operand in inst.operands), root):
        if home[value] is not b:
            need(value)
    return own, list(taken), list(remade)
