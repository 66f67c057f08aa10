"""Keeps float64 off the GPU, since Apple's has none."""

import torch
from torch import Tensor


def precise(tensor: Tensor) -> Tensor:
    """In float64, and so on the CPU."""
    return tensor.cpu().double()


def moved(tensor: Tensor, device: torch.device | None) -> Tensor:
    """A user's data on the model's device. NumPy's arrays are float64 unless told otherwise."""
    must_narrow = device is not None and device.type == "mps" and tensor.dtype == torch.float64
    return (tensor.float() if must_narrow else tensor).to(device)
