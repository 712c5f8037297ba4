"""`insitu.jit` in a script that runs on several ranks.

JAX's CPU devices stand for the ranks, and run nothing. XLA's partitioner gives the module of one
device, which insitu compiles. Each rank then calls it on its own shards.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src import config, core
from jax._src.interpreters import mlir

from insitu.collectives.world import join
from insitu.cpu.backend import CpuBackend
from insitu.errors import Error
from insitu.executable import compile_source
from insitu.frontend.arguments import arguments_of
from insitu.frontend.ffi_targets import adopt_ffi_targets
from insitu.frontend.lowering import with_rules_for
from insitu.frontend.marks import Mark, options_for
from insitu.frontend.shards import Shard, as_jax_array, bits_of, from_bits, is_on_gpu, own_index
from insitu.report import refuse_loop_copies
from insitu.runtime.program import Backend

Function = Callable[..., Any]

_DUMP_OPTIONS = {
    "xla_dump_hlo_pass_re": "spmd-partitioning",
    "xla_dump_large_constants": True,
    "xla_backend_optimization_level": 0,  # XLA's own code is thrown away.
    "xla_llvm_disable_expensive_passes": True,
}


_backend: Callable[[], Backend] = CpuBackend


def use_gpus() -> None:
    """From now on each rank runs its programs on its GPU, and keeps its shards there."""
    from insitu.cuda.backend import CudaBackend  # Only those who use it wait for its import.

    global _backend
    _backend = partial(CudaBackend, keeps_results=True)


class Sharded:
    """The programs of a `jax.jit` function, one for each kind of arguments."""

    def __init__(self, jitted: Any, mark: Mark) -> None:
        self._jitted, self._mark = jitted, mark
        self._programs: dict[Hashable, RankProgram | None] = {}

    def call(self, alone: Function, /, *args: Any, **kwargs: Any) -> Any:
        """`alone` is the function as it is in a script without ranks."""
        if _is_traced((args, kwargs)):  # JAX's transformations know only whole arrays.
            args, kwargs = jax.tree.map(_whole, (args, kwargs))
            return alone(*args, **kwargs)
        program, leaves = self.program_for(args, kwargs)
        if not program:
            return alone(*args, **kwargs)
        results = (x.gather() if x.sharding.is_fully_replicated else x for x in program(leaves))
        return jax.tree.unflatten(program.tree, results)

    def program_for(self, args: Any, kwargs: Any) -> tuple[RankProgram | None, list[Any]]:
        """Also gives the leaves of the arguments that are not static."""
        if jax.device_count() == 1:
            return None, []
        info = self._jitted._jit_info
        names = {
            *(n % len(args) for n in info.static_argnums if -len(args) <= n < len(args)),
            *info.static_argnames,
        }
        given = [*enumerate(args), *sorted(kwargs.items())]
        leaves, tree = jax.tree.flatten([value for name, value in given if name not in names])
        statics = tuple((name, name in names and (type(value), value)) for name, value in given)
        key: Any = (tree, statics, config.trace_context(), *map(_signature, leaves))
        if key not in self._programs:
            self._programs[key] = self._compile(*jax.tree.map(_abstract, (args, kwargs)))
        return self._programs[key], leaves

    def _compile(self, args: Any, kwargs: Any) -> RankProgram | None:
        traced = self._jitted.trace(*args, **kwargs)
        parameters = with_rules_for(_backend(), mlir.LoweringParameters())
        lowered = traced.lower(_private_parameters=parameters)
        if int(lowered.compiler_ir().operation.attributes["mhlo.num_partitions"]) == 1:
            return None
        for aval in (*traced.jaxpr.in_avals, *traced.jaxpr.out_avals):
            if hasattr(aval, "sharding") and aval.sharding.spec.unreduced:
                raise Error(f"an unreduced array, {aval}, cannot be an argument or a result")
        return RankProgram(traced.jaxpr, lowered, self._mark)


def _is_traced(arguments: Any) -> bool:
    """A function may close over tracers too. But one given shards and no tracer is run at once."""
    if core.trace_state_clean():
        return False
    kinds = set(map(type, jax.tree.leaves(arguments)))
    return Shard not in kinds or any(issubclass(kind, jax.core.Tracer) for kind in kinds)


def _signature(leaf: Any) -> Hashable:
    if isinstance(leaf, Shard):
        return leaf.shape, leaf.data.dtype, leaf.sharding
    return jax.api_util.shaped_abstractify(leaf), getattr(leaf, "sharding", None)


def _whole(leaf: Any) -> Any:
    return as_jax_array(leaf) if isinstance(leaf, Shard) else leaf


def _abstract(leaf: Any) -> Any:
    if isinstance(leaf, Shard):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
    return leaf


class RankProgram:
    """It takes tokens, closed-over arrays, the arguments' leaves, and closed-over references."""

    def __init__(self, jaxpr: Any, lowered: Any, mark: Mark) -> None:
        options = options_for(lowered.compiler_ir(), mark.options)
        partitioned, text = _partition(lowered)
        adopt_ffi_targets(text)
        self.tree = lowered.out_tree
        self._lowering = lowered._lowering  # It keeps alive what JAX's rules need.
        xla = partitioned._executable
        self._tokens = [None] * len(xla.unsafe_call.ordered_effects)
        self._constants = getattr(self._lowering, "const_args", ())
        arguments = arguments_of(jaxpr, mark.positional, len(self._tokens) + len(self._constants))
        self.executable = compile_source(text, _backend(), None, options, arguments)
        if mark.mode == "strict":
            refuse_loop_copies(self.executable.report)
        self.executable.host.callbacks = self._lowering.compile_args["host_callbacks"]
        self._given = xla._in_shardings
        self._made = list(zip(xla._out_shardings, xla.out_avals, strict=True))
        # For each result, the input that is a reference and takes it as its new value.
        mutations: Any = xla.unsafe_call.mut or ([], [None] * len(self._made))
        self._references, self._owners = mutations

    def __call__(self, leaves: Sequence[Any]) -> list[Shard]:
        inputs, tokens = [*self._constants, *leaves, *self._references], self._tokens
        shapes = self.executable.argument_shapes[len(tokens) :]
        arrays = [
            _with_dtype(_own_part(leaf, sharding), shape.dtype.numpy)
            for leaf, sharding, shape in zip(inputs, self._given, shapes, strict=True)
        ]
        if tokens:
            jax.effects_barrier()
        outputs, results = self.executable(*tokens, *arrays)[len(tokens) :], []
        for bits, made, owner in zip(outputs, self._made, self._owners, strict=True):
            if owner is None:
                results.append(_as_shard(bits, *made))
            else:
                inputs[owner][...] = as_jax_array(_as_shard(bits, *made))
        return results


def _partition(lowered: Any) -> tuple[Any, str]:
    """XLA offers the partitioned module only as a dump, which a cached compilation would skip."""
    never_cached = config.persistent_cache_min_compile_time_secs(float("inf"))
    with tempfile.TemporaryDirectory(prefix="insitu-") as folder, never_cached:
        partitioned = lowered.compile(compiler_options={"xla_dump_to": folder, **_DUMP_OPTIONS})
        dumps = sorted(Path(folder).glob("*after_spmd-partitioning*.txt"))
        if not dumps:
            raise Error("XLA did not dump the partitioned module: does XLA_FLAGS forbid that?")
        return partitioned, dumps[-1].read_text("utf-8")


def _with_dtype(part: Any, dtype: Any) -> Any:
    return part if is_on_gpu(part) else np.asarray(part, dtype)


def _own_part(leaf: Any, sharding: Any) -> Any:
    if isinstance(leaf, Shard):
        if leaf.sharding != sharding and leaf.index != own_index(sharding, leaf.shape):
            raise Error(f"{leaf} is sharded as {leaf.sharding}, but the function takes {sharding}")
        return leaf.data if is_on_gpu(leaf.data) else bits_of(leaf.data)
    leaf = leaf[...] if isinstance(leaf, jax.Ref) else leaf
    index: Any = () if sharding.is_fully_replicated else own_index(sharding, leaf.shape)
    part = bits_of(leaf)[(*index, ...)]
    part.flags.writeable = False  # As in JAX, donating a NumPy array leaves it as it is.
    return part


def _as_shard(bits: Any, sharding: Any, whole: Any) -> Shard:
    placement = sharding._to_xla_hlo_sharding(whole.ndim)
    if placement.is_maximal() and not placement.is_replicated():  # A callback ran on one device.
        (holder,) = placement.tile_assignment_devices()
        bits = join().gather(np.asarray(bits))[holder, ...]
    return Shard(from_bits(bits, whole.dtype), sharding, whole.shape)
