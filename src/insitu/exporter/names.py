"""Users' names as C identifiers."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterable
from itertools import chain, count

from insitu.errors import Error
from insitu.hlo import Module

# The keywords of C and C++, and the plain words that compilers or standard headers define.
_TAKEN = frozenset(
    re.findall(
        r"\w+",
        """
        alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await
        co_return co_yield compl concept const const_cast consteval constexpr constinit continue
        contract_assert decltype default delete do double dynamic_cast else enum explicit export
        extern false float for friend goto if inline int long mutable namespace new noexcept not
        not_eq nullptr operator or or_eq private protected public register reinterpret_cast requires
        restrict return short signed sizeof static static_assert static_cast struct switch template
        this thread_local throw true try typedef typeid typename typeof typeof_unqual union unsigned
        using virtual void volatile while xor xor_eq
        assert complex errno imaginary linux main noreturn std stderr stdin stdout unix
        BUFSIZ EOF I INFINITY NAN NULL
        """,
    )
)
_TYPE_OR_COMPILER_S = re.compile(r"_.*|.*__.*|(u?int\w*|size|ptrdiff|w?char\d*|nullptr)_t")
_LIKE_A_MACRO = re.compile(r"[A-Z\d]+_[A-Z\d_]+")


def _is_reserved(name: str) -> bool:
    return name in _TAKEN or bool(_TYPE_OR_COMPILER_S.fullmatch(name))


def check_function_name(name: object) -> None:
    if not isinstance(name, str) or not (name.isascii() and name.isidentifier()):
        fault = "it must be ASCII letters, digits and underscores, and not start with a digit"
    elif _is_reserved(name):
        fault = "C or C++ reserves it"
    elif hasattr(ctypes.CDLL(None), name):  # Linking would silently replace that function.
        fault = "a system library has a symbol of that name"
    else:
        return
    raise Error(f"{name!r} cannot be the name of the C function: {fault}")


def identifiers(names: Iterable[str], taken: Iterable[str]) -> list[str]:
    """One for each name, as like it as C allows, and all different."""
    found = dict.fromkeys(taken)
    first = len(found)
    for name in names:
        stem = "_".join(re.findall(r"[A-Za-z0-9]+", name))
        stem = stem if stem[:1].isalpha() else f"array{stem}"
        is_unsafe = _is_reserved(stem) or _LIKE_A_MACRO.fullmatch(stem)
        choices = chain([stem + "_" * bool(is_unsafe)], (f"{stem}_{n}" for n in count(2)))
        found[next(choice for choice in choices if choice not in found)] = None
    return list(found)[first:]


def names_of_arguments(module: Module) -> list[str]:
    """For each leaf, without the number that XLA adds to a name."""
    return [
        re.sub(r"\.\d+$", "", parameter.name) + "".join(f"[{n}]" for n in at)
        for parameter in module.entry.parameters
        for at, _ in parameter.shape.leaves()
    ]
