"""Dots and convolutions.

`rewrites` prepares them in HLO. Then `contraction` says either kind as strided loops over `views`,
`tiling` and `blocking` plan those, and `nest` writes them around the micro-kernels in `tiles`.
"""

from insitu.cpu.products.rewrites import prepare_products
from insitu.cpu.products.routine import PRODUCT
from insitu.cpu.products.sparse import SPARSE_PRODUCT
from insitu.hlo.ops import SPARSE_PRODUCT_TARGET

ROUTINES = {SPARSE_PRODUCT_TARGET: SPARSE_PRODUCT}

__all__ = ["PRODUCT", "ROUTINES", "prepare_products"]
