"""The choices that a user makes for one compilation."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

from insitu.errors import Error

CollectiveMatmul = Literal["auto", "on", "off"]
Rounding = Literal["default", "strict"]


@dataclass(frozen=True)
class Options:
    collective_matmul: CollectiveMatmul = "auto"
    rounding: Rounding = "default"

    def __post_init__(self) -> None:
        _check("collective_matmul", self.collective_matmul, get_args(CollectiveMatmul))
        _check("rounding", self.rounding, get_args(Rounding))

    @staticmethod
    def of(attributes: Mapping[str, Any]) -> Options:
        """Those among a module's attributes."""
        return Options(**{name: attributes[name] for name in vars(DEFAULTS) if name in attributes})

    def changed(self) -> dict[str, str]:
        """Those that are not at their default."""
        return {name: x for name, x in asdict(self).items() if x != getattr(DEFAULTS, name)}


def _check(name: str, value: object, allowed: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in allowed:
        *others, last = map(repr, allowed)
        raise Error(f"{name} must be {', '.join(others)} or {last}, not {value!r}")


DEFAULTS = Options()


def skipped_passes() -> list[str]:
    return os.environ.get("INSITU_SKIP", "").replace(",", " ").split()
