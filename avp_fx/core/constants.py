"""Small fixed tensors that stay on their device, since a copy from the host waits for it."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from avp_fx.core.private import outside_tracing

# A replay reads their memory long after the cache has let them go.
_in_cuda_graphs: set[Tensor] = set()


def has_values(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor in memory: not traced, fake, or inside a transform of `torch.func`."""
    if torch.compiler.is_compiling() or type(tensor) not in (Tensor, nn.Parameter):
        return False
    try:
        return bool(tensor.data_ptr())
    except RuntimeError:
        return False


def resident(make: Callable[..., Tensor], settings: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    """`make(*settings)`, which runs once and on the CPU. Nothing may write to it."""
    found = _made(make, settings, device, dtype)
    if found.is_cuda and torch.cuda.is_current_stream_capturing():
        _in_cuda_graphs.add(found)
    return found


@lru_cache(maxsize=32)
@torch.inference_mode(False)
def _made(make: Callable[..., Tensor], settings: Any, device: torch.device, dtype: torch.dtype) -> Tensor:
    with outside_tracing(), torch.device("cpu"):
        return make(*settings).to(dtype).to(device)


def constant(rows: Any, like: Tensor) -> Tensor:
    """`like.new_tensor(rows)`, for a table of numbers."""
    if not has_values(like):
        return like.new_tensor(rows)
    return resident(_table, tuple(map(tuple, rows)), like.device, like.dtype)


def _table(*rows: tuple[float, ...]) -> Tensor:
    return torch.tensor(rows, dtype=torch.float64)
