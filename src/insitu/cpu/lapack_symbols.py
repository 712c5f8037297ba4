"""Finds LAPACK's routines among the function pointers that SciPy exports for Cython."""

from insitu.callouts.callout import capsule_address
from insitu.cpu import native

SYMBOL_PREFIX = "insitu_lapack_"


def lapack_address(name: str) -> int:
    from scipy.linalg import cython_blas, cython_lapack  # They are slow to import.

    name = name.removeprefix(SYMBOL_PREFIX)
    return capsule_address(cython_lapack.__pyx_capi__.get(name) or cython_blas.__pyx_capi__[name])


native.provide(SYMBOL_PREFIX, lapack_address)
