"""Notes the targets that are registered with JAX for CUDA. That may come before the front end.

JAX's CUDA plugin keeps them where nothing can ask for them, so they have to be seen on the way in.
"""

import sys
from collections.abc import Mapping
from functools import wraps
from typing import Any

REGISTERED: dict[str, tuple[Any, int]] = {}  # a capsule or a bundle, and the API's version

_FIRST_USER = "jax._src.ffi"


def _watch() -> None:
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
            REGISTERED[name] = fn, api_version

    client.register_custom_call_target = note_and_register
    waiting: Mapping[str, list[Any]] = getattr(client, "_custom_callback", {})  # for the plugin
    for name, fn, api_version, *_ in waiting.get("CUDA", ()):
        REGISTERED[name] = fn, api_version


class _WhenJaxIsImported:
    """A finder that finds nothing. Importing JAX from here would make `import insitu` slow."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name == _FIRST_USER:
            _watch()


if _FIRST_USER in sys.modules:
    _watch()
else:
    sys.meta_path.insert(0, _WhenJaxIsImported())
