"""Finds the handlers that users have given to `jax.ffi.register_ffi_target`."""

from __future__ import annotations

import ctypes
import os
import re
from pathlib import Path
from typing import Any

import jaxlib
from jax._src.lib import xla_client

from insitu.callouts.callout import TARGETS, capsule_address, register_custom_call

_CUSTOM_CALL = re.compile(r'custom_call_target="([^"]+)"')
_JAXLIB_PREFIXES = ("lapack_", "cpu_", "xla_", "tridiagonal_")


def adopt_ffi_targets(text: str) -> None:
    """Those that this HLO calls."""
    if unknown := set(_CUSTOM_CALL.findall(text)) - TARGETS.keys():
        known = xla_client.custom_call_targets("cpu")
        for name in unknown & known.keys():
            stages = known[name] if isinstance(known[name], dict) else {"execute": known[name]}
            if stages.keys() == {"execute"} and not _is_jaxlib_s(name, stages["execute"]):
                register_custom_call(name, stages["execute"])


def _is_jaxlib_s(name: str, capsule: Any) -> bool:
    """Those are operations, which insitu compiles. A name does not tell, as users may take any."""
    found = (ctypes.c_char_p * 4)()  # Dl_info, which starts with the library's path
    address = ctypes.c_void_p(capsule_address(capsule))
    if not name.startswith(_JAXLIB_PREFIXES) or not ctypes.CDLL(None).dladdr(address, found):
        return False
    library = Path(os.fsdecode(found[0] or b"")).absolute()
    return any(library.is_relative_to(Path(folder).absolute()) for folder in jaxlib.__path__)
