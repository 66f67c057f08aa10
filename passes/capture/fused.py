"""Calls that a GPU hands to a fused kernel with no shape function, spelled in operators that have one.

Export keeps such a call whole, but works out its result's shape by the kernel that the device would choose.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.rules.recurrent import CELLS, one_step
from avp_fx.rules.registry import aten
from avp_fx.rules.resampling import grid_sampler

_MODES, _PADDINGS = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")


def _cell(
    name: str, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    return one_step(CELLS[name], input, hx, w_ih, w_hh, b_ih, b_hh)


def _grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: Any = None,
) -> Tensor:
    if not align_corners or mode not in _MODES or padding_mode not in _PADDINGS:
        return F.grid_sample(input, grid, mode, padding_mode, align_corners)
    return grid_sampler(input, grid, _MODES.index(mode), _PADDINGS.index(padding_mode), True)


_BY_NAME: dict[str, Callable[..., Any]] = {
    "gru_cell": partial(_cell, "gru"),
    "lstm_cell": partial(_cell, "lstm"),
    "grid_sampler": grid_sampler,
}
_SPELLED_OUT: dict[Any, Callable[..., Any]] = {F.grid_sample: _grid_sample} | {
    function: spelled
    for name, spelled in _BY_NAME.items()
    for function in (getattr(torch, name), getattr(aten, name), getattr(aten, name).default)
}


def unfused(function: Any, args: Any, kwargs: Any) -> Any:
    """What to call in place of `function`."""
    if function not in _SPELLED_OUT:
        return function
    return function if (args[0] if args else kwargs["input"]).is_cpu else _SPELLED_OUT[function]
