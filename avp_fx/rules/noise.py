"""The three operators that all noise is reduced to, and their rules."""

from collections.abc import Sequence

import torch
from torch import Tensor

from avp_fx.core.numerics import widened
from avp_fx.core.private import overloads
from avp_fx.estimators.linearization import Linearization, symmetric
from avp_fx.rules.registry import rule
from avp_fx.rules.step import Random, Step, aligned, randoms, require_fixed

_LEAST_KEEP = 1e-12


def mask_shape(x: Tensor, shared: Sequence[int]) -> list[int]:
    return [1 if axis - x.ndim in shared else size for axis, size in enumerate(x.shape)]


def dropped(x: Tensor, keep: Tensor, uniform: Tensor) -> Tensor:
    return x * ((uniform < keep) / keep.clamp_min(_LEAST_KEEP)).to(x.dtype)


@torch.library.custom_op("avp_fx::drop", mutates_args=())
def drop(x: Tensor, keep: Tensor, shared: Sequence[int]) -> Tensor:
    """x·m / keep, where m ~ Bernoulli(keep) is one draw along the `shared` axes (counted from the right)."""
    return dropped(x, keep, torch.rand(mask_shape(x, shared), device=x.device))


@torch.library.custom_op("avp_fx::gaussian", mutates_args=())
def gaussian(like: Tensor) -> Tensor:
    return torch.randn_like(like)


@torch.library.custom_op("avp_fx::uniform", mutates_args=())
def uniform(like: Tensor) -> Tensor:
    return torch.rand_like(like)


for _op in (drop, gaussian, uniform):
    _op.register_fake(lambda like, *_: like.new_empty(like.shape))

DROP, GAUSSIAN, UNIFORM = (overloads(op)[0] for op in (drop, gaussian, uniform))
NOISE = (DROP, GAUSSIAN, UNIFORM)


def odds(keep: Tensor) -> Tensor:
    """The variance of m / keep."""
    return (1 - keep) / keep.clamp_min(_LEAST_KEEP)


@rule(drop)
def _drop(x: Random | Tensor, keep: Tensor, shared: Sequence[int]) -> Step:
    require_fixed(probability=keep)

    def linearize() -> Linearization:
        mean = x.mean if isinstance(x, Random) else x[None]
        gain = (odds(keep).to(mean.dtype) + 1e-30).sqrt()
        # The operand's variance counts at first order too: dropout is applied exactly.
        fresh = gain.square() * x.known.var if isinstance(x, Random) else None
        return Linearization(mean, symmetric(lambda d: d), lambda v: v, fresh, mean * gain, gain)

    return Step("noise", [aligned(operand) for operand in randoms(x)], linearize, shared=tuple(shared))


def _source(like: Tensor, mean: float, std: float) -> Step:
    def linearize() -> Linearization:
        one = widened(like.new_ones(()))
        centre, noise = ((one * value).expand(1, *like.shape) for value in (mean, std))
        return Linearization(centre, lambda d: d, lambda v: v, noise=noise)

    return Step("noise", [], linearize)


rule(gaussian)(lambda like: _source(like, 0.0, 1.0))
rule(uniform)(lambda like: _source(like, 0.5, 12**-0.5))
