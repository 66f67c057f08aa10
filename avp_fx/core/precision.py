"""Marks on arithmetic that is traced in float32 and may be rounded. `narrow.py` acts on them."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from avp_fx.core.layout import Map

HALF_TYPES = torch.bfloat16, torch.float16


class Precision(NamedTuple):
    """Of a matrix product or a convolution."""

    dtype: torch.dtype
    """Of its operands."""
    keeps_sums: bool = False
    """Whether its result is not rounded to that type, as with the scores of a fused attention."""


# Plain operators, since a custom_op takes several times as long to trace.
_SETTINGS = {"coarse": "", "fine": "", "operand": ", ScalarType dtype, bool keeps_sums, bool is_mean"}
for _name, _settings in _SETTINGS.items():
    torch.library.define(f"avp_fx::{_name}", f"(Tensor x{_settings}) -> Tensor")
    torch.library.impl(f"avp_fx::{_name}", "default", lambda x, *_: x.clone())
    torch.library.register_fake(f"avp_fx::{_name}", lambda x, *_: x.new_empty_strided(x.shape, x.stride()))

# What is computed from the result of `coarse` may be rounded, up to the next `fine`.
coarse, fine = torch.ops.avp_fx.coarse.default, torch.ops.avp_fx.fine.default
# A weight or a mean that one of the model's own products reads, with that product's `Precision`.
operand = torch.ops.avp_fx.operand.default


def coarsely(function: Map, *tensors: Tensor) -> Tensor:
    return fine(function(*map(coarse, tensors)))


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 matrices in hardware."""
    if device.type == "cuda":
        # Fake tensors need no GPU.
        return not torch.cuda.is_available() or torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def suits_bfloat16(device: torch.device, halves: Collection[torch.dtype]) -> bool:
    """For a model whose products have these half types. Where they are emulated, it has paid for that too."""
    return torch.bfloat16 in halves or (bool(halves) and device.type == "cpu") or has_bfloat16(device)
