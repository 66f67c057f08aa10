"""The settings that `transform` and the backend share, and the checks on what users pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from avp_fx.core.errors import OptionError

Cov = Literal["auto", "lowrank", "full", "diag"]
Method = Literal["moments", "taylor"]
Select = Callable[[Any], Any] | None


@dataclass(frozen=True)
class Options:
    cov: Cov = "auto"
    rank: int | None = None
    method: Method = "moments"
    verify: bool = True

    def __post_init__(self) -> None:
        for name, choices in (("cov", get_args(Cov)), ("method", get_args(Method))):
            if getattr(self, name) not in choices:
                raise OptionError(f"{name}={getattr(self, name)!r} is unknown. Choose one of {choices}.")
        if not isinstance(self.verify, bool):
            raise OptionError(f"verify={self.verify!r} must be True or False.")
        if self.rank is None:
            return
        require_count("rank", self.rank, least=1)
        if self.cov in ("full", "diag"):
            raise OptionError(f'cov="{self.cov}" has no rank. Leave rank out, or use cov="lowrank".')

    @property
    def can_be_tuned(self) -> bool:
        return self.cov in ("auto", "lowrank") and self.method == "moments"

    @property
    def verifies(self) -> bool:
        """An approximation that the user asked for is left alone."""
        return self.verify and self.cov != "diag" and self.method == "moments" and self.rank is None


def require_count(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise OptionError(f"{name}={value!r} must be a whole number, at least {least}.")


def require_fraction(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise OptionError(f"{name}={value!r} must be a number from 0 to 1.")


def require_fit(name: str, tensor: Tensor, mean: Tensor, exact: bool = False) -> None:
    sizes = zip(reversed(tensor.shape), reversed(mean.shape), strict=False)
    broadcasts = tensor.ndim <= mean.ndim and all(a in (1, b) for a, b in sizes)
    if not (tensor.shape == mean.shape if exact else broadcasts):
        raise OptionError(
            f"{name} has shape {tuple(tensor.shape)}, which does not fit the mean's {tuple(mean.shape)}."
        )


def as_variance(name: str, var: Any, mean: Tensor) -> Tensor:
    tensor = torch.as_tensor(var, dtype=torch.promote_types(mean.dtype, torch.float32), device=mean.device)
    require_fit(name, tensor, mean)
    if not torch.compiler.is_compiling() and not bool((tensor >= 0).all()):
        raise OptionError(
            f"{name} has a negative or NaN entry. Pass a variance: the square of the standard deviation."
        )
    return tensor.expand(mean.shape)
