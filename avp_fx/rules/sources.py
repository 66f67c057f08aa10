"""Each way of drawing noise in PyTorch, in terms of the three operators of `noise.py`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.rules.noise import drop, gaussian, uniform
from avp_fx.rules.registry import aten
from avp_fx.rules.step import with_defaults

_SELU_FLOOR = -1.7580993408473766


def _number(value: float, like: Tensor) -> Tensor:
    return torch.full((), value, dtype=torch.promote_types(like.dtype, torch.float32), device=like.device)


def _dropout(x: Tensor, p: float, shared: Sequence[int], alpha: bool) -> Tensor:
    if p == 1:
        return x * 0
    keep = _number(1 - p, x)
    if not alpha:
        return drop(x, keep, shared)
    # A dropped entry takes SELU's floor, and an affine map restores zero mean and unit variance.
    gain = ((_SELU_FLOOR**2 * p + 1) * (1 - p)) ** -0.5
    return (drop(x - _SELU_FLOOR, keep, shared) + _SELU_FLOOR) * (gain * (1 - p))


def _family(per_channel: bool, alpha: bool) -> Callable[..., Tensor]:
    def dropout(x: Tensor, p: float, train: bool | None) -> Tensor:
        if train is False or p == 0:
            return x.clone()
        return _dropout(x, p, list(range(2 - x.ndim, 0)) if per_channel else [], alpha)

    return dropout


def _in_place(dropout: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, p, train: x.copy_(dropout(x, p, train))


def _native_dropout(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    mask = DROPOUTS[aten.dropout.default](x.new_ones(x.shape), p, train)
    return x * mask, mask != 0


DROPOUTS: dict[Any, Callable[..., Any]] = {aten.native_dropout.default: _native_dropout}
for _name in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"):
    DROPOUTS[getattr(aten, _name).default] = _function = _family("feature" in _name, "alpha" in _name)
    DROPOUTS[getattr(aten, f"{_name}_").default] = _in_place(_function)


def coin(like: Tensor, chance: Tensor | float) -> Tensor:
    """1 with probability `chance`, and 0 otherwise, in the shape of `like`."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    keep = chance.to(dtype) if isinstance(chance, Tensor) else _number(chance, like)
    keep = keep.clamp(0, 1)
    heads = drop(keep.expand(like.shape), keep, [])
    return heads.to(like.dtype) if like.is_floating_point() else (heads != 0).to(like.dtype)


def _blank(size: Sequence[int], dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    return torch.empty(size, dtype=dtype, device=device)


def _like(x: Tensor, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype, device=device)


def _normal(mean: Any, std: Any = 1.0, **_: Any) -> Tensor:
    tensors = [x for x in (mean, std) if isinstance(x, Tensor)]
    return mean + std * gaussian(tensors[0].new_empty(torch.broadcast_shapes(*(x.shape for x in tensors))))


def _rrelu(x: Tensor, noise: Tensor, *settings: Any) -> Any:
    lower, upper, training, *_ = with_defaults(settings, 1 / 8, 1 / 3, False)
    if not training:
        return F.leaky_relu(x, (lower + upper) / 2), noise
    return x.relu() - (-x).relu() * (lower + (upper - lower) * uniform(_like(x))), noise


DRAWS: dict[Any, Callable[..., Any]] = {
    aten.bernoulli.default: lambda p, **_: coin(p, p),
    aten.bernoulli.p: lambda x, p=0.5, **_: coin(x, p),
    aten.bernoulli.Tensor: lambda x, p, **_: coin(x, p),
    **dict.fromkeys((aten.randn.default, aten.randn.generator), lambda n, **kw: gaussian(_blank(n, **kw))),
    **dict.fromkeys((aten.rand.default, aten.rand.generator), lambda n, **kw: uniform(_blank(n, **kw))),
    aten.randn_like.default: lambda x, **kw: gaussian(_like(x, **kw)),
    aten.rand_like.default: lambda x, **kw: uniform(_like(x, **kw)),
    aten.uniform.default: lambda x, low=0.0, high=1.0, **_: (
        uniform(_like(x)) if (low, high) == (0, 1) else low + (high - low) * uniform(_like(x))
    ),
    aten.normal_functional.default: lambda x, mean=0.0, std=1.0, **_: mean + std * gaussian(_like(x)),
    aten.normal.float_float: lambda mean, std, size, **kw: mean + std * gaussian(_blank(size, **kw)),
    **dict.fromkeys((aten.normal.Tensor_float, aten.normal.float_Tensor, aten.normal.Tensor_Tensor), _normal),
    aten.rrelu_with_noise_functional.default: _rrelu,
    aten.rrelu.default: lambda x, *settings: _rrelu(x, x, *settings)[0],
}
