"""Notes the targets that are registered with JAX for CUDA. That may come before the front end.

JAX's CUDA plugin keeps them where nothing can ask for them, so they have to be seen on the way in.
"""

import sys
from typing import Any

from insitu.jax_internals import FIRST_USER_OF_TARGETS, watch_cuda_targets

REGISTERED: dict[str, tuple[Any, int]] = {}  # a capsule or a bundle, and the API's version


class _WhenJaxIsImported:
    """A finder that finds nothing. Importing JAX from here would make `import insitu` slow."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> None:
        if name == FIRST_USER_OF_TARGETS:
            watch_cuda_targets(REGISTERED)


if FIRST_USER_OF_TARGETS in sys.modules:
    watch_cuda_targets(REGISTERED)
else:
    sys.meta_path.insert(0, _WhenJaxIsImported())
