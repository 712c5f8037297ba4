"""`insitu.jit` in a script that runs on several ranks.

JAX's CPU devices stand for the ranks, and run nothing. XLA's partitioner gives the module of one
device, which insitu compiles. Each rank then calls it on its own shards.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.interpreters import mlir

from insitu import jax_internals
from insitu.collectives.world import join
from insitu.cpu.backend import CpuBackend
from insitu.errors import Error
from insitu.executable import Executable
from insitu.frontend import lowering
from insitu.frontend.devices import DUMP_FOLDER, dump_options, partitioned_text
from insitu.frontend.marks import Mark, mark_of
from insitu.frontend.modules import compile_module
from insitu.frontend.shards import Shard, as_jax_array, bits_of, from_bits, is_on_gpu, own_index
from insitu.runtime.program import Backend

Function = Callable[..., Any]

_backend: Callable[[], Backend] = CpuBackend


def use_gpus() -> None:
    """From now on each rank runs its programs on its GPU, and keeps its shards there."""
    from insitu.cuda.backend import CudaBackend  # Only those who use it wait for its import.

    global _backend
    _backend = partial(CudaBackend, keeps_results=True)


def compile_for_ranks(on_xla: Function, computation: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs on the ranks what JAX makes around a `shard_map` that is insitu's.

    That is a `jax.jit`, or what `jax.grad` or `jax.vmap` derive. JAX goes on with the results, and
    therefore gets them whole.
    """
    if args and DUMP_FOLDER in (args[0] or ()):
        return on_xla(computation, *args, **kwargs)
    if "on_ranks" not in vars(computation):
        facts = jax_internals.lowering_of(computation)
        mark = mark_of(facts.module) or (lowering.IS_ENABLED.value and Mark(""))
        if not mark or facts.device_count == 1 or "manual_computation" not in str(facts.module):
            return on_xla(computation, *args, **kwargs)
        program = RankProgram(computation, replace(mark, positional=()))
        computation.on_ranks = jax_internals.CalledFromPython(
            facts, lambda inputs: list(map(as_jax_array, program(inputs)))
        )
    return computation.on_ranks


class Sharded:
    """The programs of a `jax.jit` function, one for each kind of arguments."""

    def __init__(self, jitted: Any, mark: Mark) -> None:
        self._jitted, self._mark = jitted, mark
        self._programs: dict[Hashable, _Function | None] = {}

    def call(self, alone: Function, /, *args: Any, **kwargs: Any) -> Any:
        """`alone` is the function as it is in a script without ranks."""
        if _is_traced((args, kwargs)):  # JAX's transformations know only whole arrays.
            args, kwargs = jax.tree.map(_whole, (args, kwargs))
            return alone(*args, **kwargs)
        function, leaves = self._function_for(args, kwargs)
        if not function:
            return alone(*args, **kwargs)
        shards = function.program([*function.program.facts.constants, *leaves])
        results = (x.gather() if x.sharding.is_fully_replicated else x for x in shards)
        return jax.tree.unflatten(function.tree, results)

    def executable_for(self, args: Any, kwargs: Any) -> Executable | None:
        function = self._function_for(args, kwargs)[0]
        return function.program.executable if function else None

    def _function_for(self, args: Any, kwargs: Any) -> tuple[_Function | None, list[Any]]:
        """Also gives the leaves of the arguments that are not static."""
        if jax.device_count() == 1:
            return None, []
        _, static = jax_internals.jit_arguments(self._jitted, ("static_argnums", "static_argnames"))
        numbers, keywords = static.values()
        names = {*(n % len(args) for n in numbers if -len(args) <= n < len(args)), *keywords}
        given = [*enumerate(args), *sorted(kwargs.items())]
        leaves, tree = jax.tree.flatten([value for name, value in given if name not in names])
        statics = tuple((name, name in names and (type(value), value)) for name, value in given)
        key: Any = (tree, statics, jax_internals.trace_context(), *map(_signature, leaves))
        if key not in self._programs:
            self._programs[key] = self._compile(*jax.tree.map(_abstract, (args, kwargs)))
        return self._programs[key], leaves

    def _compile(self, args: Any, kwargs: Any) -> _Function | None:
        traced = self._jitted.trace(*args, **kwargs)
        usual = mlir.LoweringParameters()
        parameters = usual if _backend is CpuBackend else lowering.with_own_rules(usual, False)
        lowered = jax_internals.lower_with(traced, "cpu", parameters)
        if int(lowered.compiler_ir().operation.attributes["mhlo.num_partitions"]) == 1:
            return None
        for aval in (*traced.jaxpr.in_avals, *traced.jaxpr.out_avals):
            if hasattr(aval, "sharding") and aval.sharding.spec.unreduced:
                raise Error(f"an unreduced array, {aval}, cannot be an argument or a result")
        return _Function(
            RankProgram(jax_internals.computation_of(lowered), self._mark), lowered.out_tree
        )


class _Function(NamedTuple):
    program: RankProgram
    tree: Any  # of its results


def _is_traced(arguments: Any) -> bool:
    """A function may close over tracers too. But one given shards and no tracer is run at once."""
    if jax_internals.is_outside_transformations():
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

    def __init__(self, computation: Any, mark: Mark) -> None:
        self.facts = facts = jax_internals.lowering_of(computation)
        self._computation = computation  # It keeps alive what JAX's rules need.
        with dump_options() as options:
            partitioned = computation.compile(options)
            text = partitioned_text(options)
        self.executable = compile_module(facts.module, facts.callbacks, mark, _backend(), text)
        self._given, made = jax_internals.shardings_of(partitioned)
        self._made = list(zip(made, facts.out_avals, strict=True))

    def __call__(self, given: Sequence[Any]) -> list[Shard]:
        inputs, tokens = [*given, *self.facts.references], [None] * self.facts.tokens
        shapes = self.executable.argument_shapes[len(tokens) :]
        arrays = [
            _with_dtype(_own_part(leaf, sharding), shape.dtype.numpy)
            for leaf, sharding, shape in zip(inputs, self._given, shapes, strict=True)
        ]
        if tokens:
            jax.effects_barrier()
        outputs, results = self.executable(*tokens, *arrays)[len(tokens) :], []
        for bits, made, owner in zip(outputs, self._made, self.facts.owners, strict=True):
            if owner is None:
                results.append(_as_shard(bits, *made))
            else:
                inputs[owner][...] = as_jax_array(_as_shard(bits, *made))
        return results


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
    if (holder := jax_internals.sole_holder(sharding, whole.ndim)) is not None:  # of a callback
        bits = join().gather(np.asarray(bits))[holder, ...]
    return Shard(from_bits(bits, whole.dtype), sharding, whole.shape)
