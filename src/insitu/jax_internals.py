"""Every use of JAX's private interface. A name is looked up, and JAX imported, on first use."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from functools import reduce, wraps
from typing import Any, NamedTuple, ParamSpec, TypeVar

from insitu.errors import Error

P = ParamSpec("P")
T = TypeVar("T")

WORKING_VERSIONS = "jax 0.10 to 0.12"
FIRST_USER_OF_TARGETS = "jax._src.ffi"

# A module, and the path of an attribute in it.
_PLACES = {
    # What insitu wraps. It touches the last two only on ranks or after a fork.
    "compile_for_xla": ("jax._src.compiler", "compile_or_get_cached"),
    "compile_lowering": ("jax._src.interpreters.pxla", "MeshComputation.compile"),
    "put_on_devices": ("jax._src.interpreters.pxla", "batched_device_put"),
    # Lowering
    "lowering_rules": ("jax._src.interpreters.mlir", "_lowerings"),
    "ragged_dot_p": ("jax._src.lax.lax", "ragged_dot_general_p"),
    "lower_ragged_dot": ("jax._src.lax.lax", "_ragged_dot_general_lower"),
    "ordered_effects": ("jax._src.effects", "ordered_effects"),
    "constants_of": ("jax._src.core", "jaxpr_const_args"),
    "is_hoistable": ("jax._src.core", "is_hoistable"),
    "physical_aval": ("jax._src.core", "physical_aval"),
    "hoists_constants": ("jax._src.config", "use_simplified_jaxpr_constants"),  # jax 0.10 only
    # Dispatch
    "is_outside_transformations": ("jax._src.core", "trace_state_clean"),
    "trace_context": ("jax._src.config", "trace_context"),
    # jaxlib
    "forget_fast_paths": ("jaxlib._jax", "PjitFunctionCache.clear_all"),
    "mlir_to_xla": ("jaxlib._jax", "mlir.mlir_module_to_xla_computation"),
    "ffi_targets": ("jaxlib.xla_client", "custom_call_targets"),
    "parse_hlo": ("jaxlib._hlo", "hlo_module_from_text"),
    "load_hlo": ("jaxlib._hlo", "HloModule.from_serialized_hlo_module_proto"),
    "print_options": ("jaxlib._hlo", "HloPrintOptions.short_parsable"),
}


def _unsupported(lacking: object) -> Error:
    version = getattr(sys.modules.get("jax"), "__version__", "as installed")
    return Error(f"insitu works with {WORKING_VERSIONS}, and jax {version} lacks {lacking}")


def _find(module: str, path: str) -> Any:
    try:
        return reduce(getattr, filter(None, path.split(".")), importlib.import_module(module))
    except (ImportError, AttributeError):
        raise _unsupported(f"{module}.{path}") from None


def __getattr__(name: str) -> Any:
    if name not in _PLACES:
        raise AttributeError(name)
    found = globals()[name] = _find(*_PLACES[name])
    return found


def require_all() -> None:
    """So that a JAX which lacks something says so at once, and not in the middle of a script."""
    for name in _PLACES.keys() - {"hoists_constants"}:
        _find(*_PLACES[name])


def wrap(name: str, wrapper: Callable[..., Any]) -> None:
    """From now on JAX calls `wrapper`, with its own function as a further first argument."""
    module, path = _PLACES[name]
    owner, _, attribute = path.rpartition(".")
    own = _find(module, path)
    setattr(_find(module, owner), attribute, wraps(own)(lambda *a, **k: wrapper(own, *a, **k)))


def has_started_xla() -> bool:
    return bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))


def watch_cuda_targets(noted: dict[str, tuple[Any, int]]) -> None:
    client: Any = sys.modules.get("jaxlib.xla_client")
    if not hasattr(client, "register_custom_call_target"):  # A later JAX must still import.
        return
    register = client.register_custom_call_target

    @wraps(register)
    def note_and_register(
        name: str, fn: Any, platform: str = "cpu", api_version: int = 0, *rest: Any, **options: Any
    ) -> None:
        register(name, fn, platform, api_version, *rest, **options)
        if client.xla_platform_names.get(platform, platform).upper() == "CUDA":
            noted[name] = fn, api_version

    client.register_custom_call_target = note_and_register
    waiting: dict[str, list[Any]] = getattr(client, "_custom_callback", {})  # for the plugin
    for name, fn, api_version, *_ in waiting.get("CUDA", ()):
        noted[name] = fn, api_version


def _reads_private_fields(function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (AttributeError, KeyError) as error:
            raise _unsupported(f"a field that insitu reads: {error}") from None

    return checked


def hlo_text(bytecode: bytes) -> str:
    """Of a StableHLO module. It needs only jaxlib."""
    this = sys.modules[__name__]
    options = this.print_options()
    options.print_metadata = True
    return str(this.mlir_to_xla(bytecode).as_hlo_module().to_string(options))


@_reads_private_fields
def jit_arguments(fn: Any, names: Sequence[str]) -> tuple[Any, dict[str, Any]]:
    """What `jax.jit` was given to make `fn`: a function, and the options with these names."""
    return fn._fun, {name: getattr(fn._jit_info, name) for name in names}


@_reads_private_fields
def cache_size(jitted: Any) -> int:
    return int(jitted._cache_size())


def lower_with(traced: Any, platform: str, parameters: Any) -> Any:
    return traced.lower(lowering_platforms=(platform,), _private_parameters=parameters)


@_reads_private_fields
def sole_holder(sharding: Any, rank: int) -> int | None:
    """The number of the device that alone has the array, of several."""
    placement = sharding._to_xla_hlo_sharding(rank)
    is_alone = placement.is_maximal() and not placement.is_replicated()
    return placement.tile_assignment_devices()[0] if is_alone else None


@_reads_private_fields
def contents_of(reference: Any) -> Any:
    return reference._refs._buf


@_reads_private_fields
def replace_contents(array: Any, new: Any) -> None:
    array._replace_with(new)


class Lowering(NamedTuple):
    """What JAX knows of a lowered function, whose `main` takes tokens and then `in_avals`."""

    module: Any
    platform: str
    device_count: int
    tokens: int
    in_avals: Sequence[Any]
    out_avals: Sequence[Any]
    constants: Sequence[Any]  # the first of `in_avals`
    kept: frozenset[int]  # the numbers of the caller's arguments that it takes
    references: Sequence[Any]  # closed over, and the last of `in_avals`
    owners: Sequence[int | None]  # for a result, the input whose new contents it is
    is_committed: bool
    callbacks: Sequence[Any]
    executable: Any  # XLA's, if it has been compiled


def computation_of(lowered: Any) -> Any:
    """The object that `compile_lowering` is a method of."""
    return _reads_private_fields(getattr)(lowered, "_lowering")


@_reads_private_fields
def lowering_of(computation: Any) -> Lowering:
    facts = computation.compile_args
    references, owners = facts.get("mut") or ([], [None] * len(facts["global_out_avals"]))
    return Lowering(
        computation.stablehlo(),
        facts["backend"].platform,
        facts["num_devices"],
        len(facts["ordered_effects"]),
        facts["global_in_avals"],
        facts["global_out_avals"],
        computation.const_args,
        facts["kept_var_idx"],
        references,
        owners,
        facts["committed"],
        facts["host_callbacks"],
        computation._executable,
    )


@_reads_private_fields
def shardings_of(executable: Any) -> tuple[Sequence[Any], Sequence[Any]]:
    """That XLA has chosen for a lowering's inputs and outputs."""
    return executable._in_shardings, executable._out_shardings


class CalledFromPython:
    """What JAX uses of the result of `compile_lowering`. Its fast dispatch takes only its own."""

    def __init__(self, lowering: Lowering, run: Callable[[list[Any]], list[Any]]) -> None:
        self._kept, self._run = lowering.kept, run

    def create_cpp_call(self, params: Any) -> None:
        return None

    def shard_const_args(self, constants: Sequence[Any]) -> list[Any]:
        return list(constants)

    def call(self, *arguments: Any) -> list[Any]:
        return self._run([x for n, x in enumerate(arguments) if n in self._kept])

    unsafe_call = call
