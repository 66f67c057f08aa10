"""Marks arithmetic whose result needs only two or three digits. `narrow.py` acts on the marks."""

import torch
from torch import Tensor

from avp_fx.core.layout import Map

# Plain operators, since a custom_op takes several times as long to trace.
for _name in ("avp_fx::coarse", "avp_fx::fine"):
    torch.library.define(_name, "(Tensor x) -> Tensor")
    torch.library.impl(_name, "default", Tensor.clone)
    torch.library.register_fake(_name, lambda x: x.new_empty_strided(x.shape, x.stride()))

# What is computed from the result of `coarse` may be rounded, up to the next `fine`.
coarse, fine = torch.ops.avp_fx.coarse.default, torch.ops.avp_fx.fine.default


def coarsely(function: Map, *tensors: Tensor) -> Tensor:
    return fine(function(*map(coarse, tensors)))


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device multiplies bfloat16 matrices in hardware."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))
