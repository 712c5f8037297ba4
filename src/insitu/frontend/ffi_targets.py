"""Finds the handlers that users have given to `jax.ffi.register_ffi_target`."""

from __future__ import annotations

import ctypes
import os
import re
from pathlib import Path
from typing import Any

import jaxlib

from insitu import jax_gpu_targets, jax_internals
from insitu.callouts.callout import (
    GPU_TARGETS,
    TARGETS,
    NativeTarget,
    capsule_address,
    is_native,
    register_native,
)
from insitu.callouts.native import says_it_can_be_captured

_CUSTOM_CALL = re.compile(r'custom_call(?:_target=| @)(?:"([^"]+)"|([\w.$]+))')
_JAXLIB_PREFIXES = ("lapack_", "cpu_", "xla_", "tridiagonal_")
_PLUGINS = {"jax_cuda12_plugin", "jax_cuda13_plugin"}


def adopt_ffi_targets(text: str) -> None:
    """Those that this HLO or StableHLO calls, unless insitu has been told of others."""
    called = set(map("".join, _CUSTOM_CALL.findall(text)))
    if unknown := called - TARGETS.keys():
        known = jax_internals.ffi_targets("cpu")
        for name in unknown & known.keys():
            if capsule := _users_code(name, known[name]):
                register_native(name, NativeTarget(capsule_address(capsule), capsule))
    for name in (called - GPU_TARGETS.keys()) & jax_gpu_targets.REGISTERED.keys():
        handler, api_version = jax_gpu_targets.REGISTERED[name]
        if (capsule := _users_code(name, handler)) and (is_native(name) or name not in TARGETS):
            address = capsule_address(capsule)
            # Any other may wait for its stream, or do work on the host that a replay would miss.
            can_be_captured = bool(api_version) and says_it_can_be_captured(address)
            register_native(name, NativeTarget(address, capsule, True, can_be_captured))


def _users_code(name: str, handler: Any) -> Any:
    """Its capsule, or None if it is jaxlib's or has stages that insitu does not run."""
    stages = handler if isinstance(handler, dict) else {"execute": handler}
    is_usable = stages.keys() == {"execute"} and not _is_jaxlib_s(name, stages["execute"])
    return stages["execute"] if is_usable else None


def _is_jaxlib_s(name: str, capsule: Any) -> bool:
    """Those are operations, which insitu compiles. A name does not tell, as users may take any."""
    found = (ctypes.c_char_p * 4)()  # Dl_info, which starts with the library's path
    address = ctypes.c_void_p(capsule_address(capsule))
    if not ctypes.CDLL(None).dladdr(address, found):
        return False
    library = Path(os.fsdecode(found[0] or b"")).absolute()
    folders = (Path(folder).absolute() for folder in jaxlib.__path__)
    in_jaxlib = name.startswith(_JAXLIB_PREFIXES) and any(map(library.is_relative_to, folders))
    return in_jaxlib or library.parent.name in _PLUGINS
