"""Marks arithmetic whose result needs only two or three digits. `passes/narrow.py` acts on the marks."""

import torch
from torch import Tensor

from avp_fx.covariance.linearization import Map


@torch.library.custom_op("avp_fx::coarse", mutates_args=())
def _coarse(x: Tensor) -> Tensor:
    return x.clone()


@torch.library.custom_op("avp_fx::fine", mutates_args=())
def _fine(x: Tensor) -> Tensor:
    return x.clone()


for _mark in (_coarse, _fine):
    _mark.register_fake(lambda x: x.new_empty_strided(x.shape, x.stride()))

COARSE, FINE = torch.ops.avp_fx.coarse.default, torch.ops.avp_fx.fine.default


def coarse(x: Tensor) -> Tensor:
    """What is computed from the result may be rounded, up to the next `fine`."""
    return COARSE(x)


def fine(x: Tensor) -> Tensor:
    return FINE(x)


def coarsely(function: Map, *tensors: Tensor) -> Tensor:
    return fine(function(*map(coarse, tensors)))
