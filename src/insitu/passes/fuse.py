"""Groups the work on large arrays into kernels.

Each kernel is a `fusion` that computes its root, and computes what it absorbed on the way instead
of storing it. Its `kind` is kLoop for one pass over the result, kUpdate when the root changes its
first operands in place, and kOutput when it is a dot or a convolution and what is done to it.

Absorbing an instruction delays its reads until the kernel runs. The instructions arrive with reads
ordered before writes, and no read is delayed past the write that destroys its operand.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace

from insitu.analysis.access import (
    elements_read_elsewhere,
    is_frame,
    is_index_grid,
    is_uniform,
    keeps_position,
    window_of,
)
from insitu.analysis.aliasing import AliasAnalysis, Value
from insitu.analysis.clobbers import clobbered_operands
from insitu.analysis.loops import has_bodies
from insitu.analysis.reads import is_read_again
from insitu.analysis.registers import is_small, is_view, runs_in_registers, written_parts
from insitu.analysis.remaking import is_better_remade
from insitu.analysis.views import is_strided
from insitu.hlo import OPS, Builder, Computation, Instruction, Kind, Module, kind_of
from insitu.hlo.attributes import Attributes
from insitu.hlo.indexing import windows_of
from insitu.hlo.ops import PRODUCTS, overwritten_operands, writes_slice
from insitu.machine import Caches
from insitu.passes.editor import Editor
from insitu.passes.patterns import without_reshapes

MAX_KERNEL_INSTRUCTIONS = 400
MAX_KERNEL_DEPTH = 120
MAX_RECOMPUTATIONS = 8
_FUSIBLE = (Kind.ELEMENTWISE, Kind.MOVEMENT, Kind.LOOKUP, Kind.GENERATOR, Kind.REDUCTION)


@dataclass(frozen=True)
class FusionLimits:
    """What a back end's kernels can absorb."""

    tile_bytes: int = Caches.second  # of the arrays that a tile works in, if it can be that small
    product_operands: bool = True  # strided views of a dot's operands
    product_epilogues: bool = True
    padded_products: bool = False  # stored straight into the inside of a `pad`
    several_results: bool = False
    results_beside_reductions: bool = False  # stored while the same loop reduces their rows


@dataclass(frozen=True)
class _Access:
    """One way in which a kernel reads an array. The default is at the element being written."""

    through: Instruction | None = None  # the nearest user that moves the position
    of: int = 0  # tells apart that user's own accesses
    repeats: bool = False  # an element may be read many times
    by_product: bool = False
    whole_rows: bool = False  # every element along the last axis, for each of these accesses


_IN_STEP = _Access()


@dataclass(eq=False)
class _Kernel:
    root: Instruction
    instructions: list[Instruction] = field(default_factory=list)  # last first
    accesses: dict[Instruction, set[_Access]] = field(default_factory=dict)
    depths: dict[Instruction, int] = field(default_factory=dict)
    hero: Instruction | None = None  # the reduction that the loops are built around
    work: int = 0  # how many of those emit code

    def absorb(self, inst: Instruction) -> None:
        self.instructions.append(inst)
        self.work += not is_uniform(inst)
        if kind_of(inst) is Kind.REDUCTION:
            self.hero = inst
        mine, depth = self.accesses.get(inst, {_IN_STEP}), self.depths.get(inst, 0) + 1
        for number, operand in enumerate(inst.operands):
            found = self.accesses.setdefault(operand, set())
            found.update(_operand_access(inst, number, access, n) for n, access in enumerate(mine))
            self.depths[operand] = max(self.depths.get(operand, 0), depth)


def _same_position(inst: Instruction, number: int, access: _Access) -> _Access | None:
    """A gather of single elements reads its indices where it is read, a row of them each time."""
    dims, rank = inst.operands[number].shape.dims, inst.shape.rank
    if access.whole_rows:
        if (
            inst.opcode == "concatenate"
            and inst.attrs["dimensions"] == (rank - 1,)
            and dims[-1] == 1
        ):
            return replace(access, whole_rows=False)
        return access if keeps_position(inst) and dims == inst.shape.dims else None
    if inst.opcode == "gather" and number == 1 and inst.attrs["index_vector_dim"] == rank:
        is_pointwise = len(dims) == rank + 1 and dims[:-1] == inst.shape.dims
        return replace(access, whole_rows=dims[-1] > 1) if is_pointwise else None
    is_written = writes_slice(inst) and number == 1
    return access if keeps_position(inst) or is_written else None


def _operand_access(inst: Instruction, number: int, access: _Access, ordinal: int) -> _Access:
    operand, kind = inst.operands[number], kind_of(inst)
    if same := _same_position(inst, number, access):
        return same
    if inst.opcode in PRODUCTS:
        is_once = inst.shape.size == 1 and not any(is_read_again(inst, n) for n in (0, 1))
        is_once &= inst.opcode == "dot"
        return _Access(inst, number, not is_once, not is_once)
    if kind is Kind.UPDATE:
        parts = written_parts(inst)
        is_index_of_each = inst.opcode == "scatter" and number == len(parts)
        repeats = operand not in parts and not (is_index_of_each and _has_single_elements(inst))
    else:
        repeats = is_read_again(inst, number)
    ordinal = ordinal * len(inst.operands) + number  # An array may be given twice.
    return _Access(inst, ordinal, access.repeats or repeats, access.by_product)


def _has_single_elements(scatter: Instruction) -> bool:
    dims = written_parts(scatter)[0].shape.dims
    return all(dims[axis] == 1 for axis in windows_of(scatter).window_axes)


def fuse(module: Module, limits: FusionLimits) -> None:
    aliases = AliasAnalysis(module, only_large=True)
    for computation in scheduled_computations(module):
        for inst in computation.instructions:
            inst.control_predecessors = ()
        _Fuser(computation, limits, aliases).run()


def stored_values(computation: Computation, limits: FusionLimits) -> set[Instruction]:
    """Those that fusion would leave in memory, if nothing were overwritten."""
    fuser = _Fuser(computation, limits)
    fuser.choose_kernels()
    return fuser.stored


def scheduled_computations(module: Module) -> list[Computation]:
    """The entry, the loops' bodies and conditions, and the branches."""
    found = [module.entry]
    for computation in found:
        for inst in computation.instructions:
            found += inst.called if has_bodies(inst) else ()
    return found


class _Fuser:
    def __init__(
        self, computation: Computation, limits: FusionLimits, aliases: AliasAnalysis | None = None
    ) -> None:
        self.computation, self.aliases, self.limits = computation, aliases, limits
        self.position = {inst: n for n, inst in enumerate(computation.instructions)}
        self.writer: dict[Value, Instruction] = {
            aliases.value_at(inst.operands[number]): inst
            for inst in computation.instructions
            for number in clobbered_operands(inst)
            if aliases
        }
        self.readers: dict[Instruction, dict[_Kernel, None]] = {}
        self.stored = {computation.root}
        self.made_apart: set[Instruction] = set()
        self.uses = Counter(x for inst in computation.instructions for x in inst.operands)

    def choose_kernels(self) -> list[_Kernel]:
        kernels = {}
        for inst in reversed(self.computation.instructions):
            readers = list(self.readers.get(inst, ()))
            takers = self.takers(inst, readers)
            for kernel in takers:
                self.absorb(kernel, inst)
            if len(takers) < len(readers):
                self.stored.add(inst)
            if inst not in self.stored and readers:
                continue
            self.stored.add(inst)
            if self.starts_kernel(inst):
                kernels[inst] = _Kernel(inst)
                self.absorb(kernels[inst], inst)
                self.stored.update(inst.operands[n] for n, _ in overwritten_operands(inst).values())
                self.made_apart.update(_made_apart(inst))
            else:
                self.stored.update(inst.operands)
        return list(kernels.values())

    def run(self) -> None:
        # Kernels copy their instructions, so none may be edited until all are built.
        bodies = [(k, *_outline(k)) for k in self.choose_kernels() if _needs_fusion(k)]
        with Editor(self.computation) as b:
            for kernel, body, operands in bodies:
                b.become(kernel.root, _fusion(kernel, body, operands))

    def absorb(self, kernel: _Kernel, inst: Instruction) -> None:
        kernel.absorb(inst)
        for operand in inst.operands:
            self.readers.setdefault(operand, {})[kernel] = None

    def starts_kernel(self, inst: Instruction) -> bool:
        kind = kind_of(inst)
        if is_view(inst) or kind not in (*_FUSIBLE, Kind.UPDATE):
            return False
        reads_large = kind in _FUSIBLE and not all(is_small(o.shape) for o in inst.operands)
        return reads_large or not runs_in_registers(inst)

    def takers(self, inst: Instruction, readers: list[_Kernel]) -> list[_Kernel]:
        """The kernels that compute the instruction for themselves."""
        if inst.opcode == "constant":
            return [] if inst.shape.size > 1 else [k for k in readers if not _is_target(k, inst)]
        if not readers or kind_of(inst) not in _FUSIBLE or inst.shape.is_tuple:
            return []
        if inst in self.made_apart:
            return []
        is_free = inst.opcode in ("broadcast", "reshape", "iota") or is_index_grid(inst)
        if is_small(inst.shape) and not (is_free and inst.shape.size > 1):
            return []
        able = [kernel for kernel in readers if self.can_absorb(kernel, inst)]
        if is_free or inst.opcode in ("slice", "dynamic-slice"):
            return able
        if inst in self.stored or len(able) < len(readers):
            return []
        accesses = [access for kernel in readers for access in kernel.accesses[inst]]
        if all(access.by_product for access in accesses) and not self.ends_product(inst):
            return readers
        if len(accesses) == 1 and not accesses[0].repeats:
            return readers
        if is_better_remade(inst) and not any(access.repeats for access in accesses):
            return readers
        return readers if len(accesses) <= MAX_RECOMPUTATIONS and _is_light(inst, accesses) else []

    def ends_product(self, inst: Instruction) -> bool:
        """Whether this is a transpose that a product can do for nothing, as it stores."""
        if inst.opcode != "transpose" or not self.limits.product_epilogues:
            return False
        return inst.operands[0].opcode in PRODUCTS and self.uses[inst.operands[0]] == 1

    def is_widened_for_one(self, inst: Instruction) -> bool:
        """A product can convert an operand as it packs it, so the wide form is never stored."""
        if inst.opcode != "convert" or self.uses[inst] > 1:
            return False
        return inst.operands[0].shape.bytes < inst.shape.bytes

    def can_absorb(self, kernel: _Kernel, inst: Instruction) -> bool:
        accesses = kernel.accesses[inst]
        if _is_target(kernel, inst):
            return False
        is_full = kernel.work >= MAX_KERNEL_INSTRUCTIONS or kernel.depths[inst] > MAX_KERNEL_DEPTH
        if (is_full or len(accesses) > MAX_RECOMPUTATIONS) and not is_uniform(inst):
            return False
        if any(access.by_product for access in accesses):
            is_read_through = is_strided(inst) or self.is_widened_for_one(inst)
            if not (self.limits.product_operands and is_read_through):
                return False
        if kind_of(inst) is Kind.REDUCTION and not self.can_be_hero(kernel, inst):
            return False
        arrays = [operand for operand in inst.operands if not is_small(operand.shape)]
        return all(self.can_delay_read(kernel, inst, operand) for operand in arrays)

    def can_be_hero(self, kernel: _Kernel, inst: Instruction) -> bool:
        accesses = kernel.accesses[inst]
        if (user := next(iter(accesses)).through) and user.operands == [inst]:
            accesses = (
                kernel.accesses.get(user, {_IN_STEP}) if self.ends_product(user) else accesses
            )
        is_framed = self.limits.padded_products and is_frame(kernel.root)
        in_step = _Access(kernel.root) if is_framed and inst.opcode in PRODUCTS else _IN_STEP
        if kernel.hero or accesses != {in_step} or kernel.root.opcode == "scatter":
            return False
        if inst.opcode not in PRODUCTS:
            return True
        # A product's loops are its own, so the rest must not mind the order of its elements.
        return self.limits.product_epilogues and kind_of(kernel.root) is not Kind.UPDATE

    def can_delay_read(self, kernel: _Kernel, reader: Instruction, array: Instruction) -> bool:
        root = kernel.root
        writer = self.writer.get(self.aliases.value_at(array)) if self.aliases else None
        if writer is None or self.position[writer] > self.position[root]:
            return True
        if writer is not root or array is not root.operands[0] or root.opcode == "scatter":
            return False
        # An update may read the very element that it replaces.
        return kernel.accesses[reader] == {_IN_STEP} and window_of(reader) == window_of(root)


def _made_apart(update: Instruction) -> list[Instruction]:
    """An update's new elements, if storing them takes less than setting aside what they read."""
    if kind_of(update) is not Kind.UPDATE or update.shape.is_tuple:
        return []
    new = without_reshapes(written_parts(update)[0])
    return [new] if elements_read_elsewhere(update) > new.shape.size else []


def _is_target(kernel: _Kernel, inst: Instruction) -> bool:
    root = kernel.root
    return any(root.operands[n] is inst for n, _ in overwritten_operands(root).values())


def _is_light(inst: Instruction, accesses: list[_Access]) -> bool:
    """Whether computing it again for each access costs less than storing and loading it."""
    if inst.opcode in ("pad", "reverse"):
        return not any(access.repeats for access in accesses)
    if kind_of(inst) is not Kind.ELEMENTWISE or OPS[inst.opcode].cycles > 1 or len(accesses) > 3:
        return False
    arrays = {x for x in inst.operands if x.opcode not in ("broadcast", "iota")}
    return len(arrays) <= 1 and not any(access.repeats for access in accesses)


def _needs_fusion(kernel: _Kernel) -> bool:
    work = [inst for inst in kernel.instructions if inst.opcode != "constant"]
    return len(work) > 1 or not runs_in_registers(kernel.root)


def _outline(kernel: _Kernel) -> tuple[Computation, list[Instruction]]:
    """The kernel's body, and its operands: an update's targets, then the rest."""
    root, instructions = kernel.root, set(kernel.instructions)
    targets = [root.operands[n] for n, _ in overwritten_operands(root).values()]
    taken = {
        x: None
        for inst in kernel.instructions[::-1]
        for x in inst.operands
        if x not in instructions
    }
    operands = targets + [x for x in taken if x not in targets]
    b = Builder(root.origin)
    parameters = [b.parameter(x.shape, x.name) for x in operands]
    local = dict(zip(operands, parameters, strict=True))
    for inst in reversed(kernel.instructions):
        local[inst] = b.clone(inst, [local[operand] for operand in inst.operands])
    local[root].operands[: len(targets)] = parameters[: len(targets)]
    return b.finish(local[root], f"fused.{root.name}"), operands


def _fusion(kernel: _Kernel, body: Computation, operands: list[Instruction]) -> Instruction:
    root = kernel.root
    attrs: Attributes = {"kind": "kLoop", "calls": body}
    if kind_of(root) is Kind.UPDATE:
        aliasing = tuple(overwritten_operands(root).items())
        attrs |= {"kind": "kUpdate", "output_to_operand_aliasing": aliasing}
    elif kernel.hero and kernel.hero.opcode in PRODUCTS:
        attrs["kind"] = "kOutput"
    return Instruction("fusion", root.shape, operands, attrs, root.name)
