"""JAX programs in six groups, each written the way its users write it.

`WORKLOADS` has them all by name. `CORE` has 24 small ones, six from each of the first four.
"""

import importlib

from benchmarks.programs.core import WORKLOADS

CORE = dict(WORKLOADS)
for module in ("loops", "in_place", "libraries", "dense", "applications", "models"):
    importlib.import_module(f"{__name__}.{module}")
