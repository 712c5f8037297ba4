"""The errors that insitu raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(Exception):
    """The base of every error that insitu raises on purpose."""


def how_to_install(extra: str) -> str:
    """By path: on a package index, insitu's name may be another project's."""
    return f"install insitu's `{extra}` extra, by `pip install '.[{extra}]'` in its source folder"


@contextmanager
def needing_jax(what: str) -> Iterator[None]:
    """Around an import of the front end."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != "jax":
            raise
        raise Error(f"{what} needs JAX: {how_to_install('jax')}") from None
