"""XLA itself, as the peer that `insitu bench` compares with. No compiled program uses this."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.backend import get_backend
from jax.extend.mlir import hlo_to_stablehlo

from insitu import jax_internals
from insitu.errors import Error
from insitu.hlo.shape import Array


def compile_with_xla(
    text: str, arguments: Sequence[Array], platform: str
) -> tuple[Callable[[], Any], int]:
    """What runs the HLO on these arguments, and the bytes of scratch memory that it takes."""
    try:
        client = get_backend(platform)
        device = client.local_devices()[0]
        proto = jax_internals.parse_hlo(text).as_serialized_hlo_module_proto()
        executable = client.compile_and_load(hlo_to_stablehlo(proto), [device])
        with jax.enable_x64():
            given = [jax.device_put(argument, device) for argument in arguments]
        executable.execute(given)
    except RuntimeError as error:
        raise Error(f"XLA cannot run this program: {error}") from None
    temp_bytes = executable.get_compiled_memory_stats().temp_size_in_bytes
    return lambda: executable.execute(given), temp_bytes
