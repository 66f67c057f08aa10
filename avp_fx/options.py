"""The settings that `transform` and the backend share, checked once."""

from dataclasses import dataclass
from typing import Literal, get_args

from avp_fx.errors import OptionError

Cov = Literal["auto", "lowrank", "full", "diag"]
Method = Literal["moments", "taylor"]


@dataclass(frozen=True)
class Options:
    cov: Cov = "auto"
    rank: int | None = None
    method: Method = "moments"

    def __post_init__(self) -> None:
        for name, choices in (("cov", get_args(Cov)), ("method", get_args(Method))):
            if getattr(self, name) not in choices:
                raise OptionError(f"{name}={getattr(self, name)!r} is unknown. Choose one of {choices}.")
        if self.rank is None:
            return
        require_count("rank", self.rank, least=1)
        if self.cov in ("full", "diag"):
            raise OptionError(f'cov="{self.cov}" has no rank. Leave rank out, or use cov="lowrank".')


def require_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise OptionError(f"{name}={value!r} must be a whole number, at least {least}.")


def require_fraction(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise OptionError(f"{name}={value!r} must be a number from 0 to 1.")
