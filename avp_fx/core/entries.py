"""Follows a tensor's entries through an index, without writing out what is only broadcast."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from avp_fx.core.errors import UntrackedAxisError
from avp_fx.core.private import hint

_ELEMENTS_AT_ONCE = 2**21
_TIMES_ON_A_GPU = 16


def numbered(shape: Sequence[int], axes: Iterable[int], device: torch.device) -> Tensor:
    """Counts the places along `axes`, and has size 1 along the others."""
    axes = set(axes)
    sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    return torch.arange(math.prod(sizes), device=device).reshape(sizes)


def picked_numbers(shape: Sequence[int], axes: Sequence[int], index: Any, device: torch.device) -> Tensor:
    """`numbered` after an index, at the cost of the entries that it picks."""
    total = torch.zeros((), dtype=torch.int64, device=device).expand(shape)[index]
    for axis in sorted(axes):
        total = total * shape[axis] + numbered(shape, [axis], device).expand(shape)[index]
    return total


def is_basic(index: Any) -> bool:
    """Whether it gives a view."""
    parts = index if isinstance(index, tuple) else (index,)
    return all(type(part) is int or isinstance(part, slice | None) or part is ... for part in parts)


def picked(stack: Tensor, shape: Sequence[int], index: Any) -> Tensor:
    """An index on each of some tensors (count, …) that broadcast to `shape`. They still broadcast."""
    parts = index if isinstance(index, tuple) else (index,)
    if is_basic(index):
        view = stack.expand(len(stack), *shape)[(slice(None), *parts)]
        return view[(slice(None), *(slice(None if hint(step) else 1) for step in view.stride()[1:]))]
    places = numbered(stack.shape[1:], range(stack.ndim - 1), stack.device).expand(shape)[index]
    return stack.reshape(len(stack), math.prod(stack.shape[1:]))[:, collapsed(places)]


def collapsed(numbers: Tensor) -> Tensor:
    """With size 1 along each axis on which the numbers do not change."""
    for axis in () if torch.compiler.is_compiling() else range(numbers.ndim):
        if numbers.shape[axis] > 1 and bool((numbers == numbers.narrow(axis, 0, 1)).all()):
            numbers = numbers.narrow(axis, 0, 1)
    return numbers


def is_constant(numbers: Tensor, dim: int) -> bool:
    return bool((numbers == numbers[(*[slice(None)] * dim, slice(1))]).all())


def has_repeats(numbers: Tensor, dim: int) -> bool:
    return bool((numbers.sort(dim).values.diff(dim=dim) == 0).any())


def same(numbers: Tensor, dim: int) -> Tensor:
    """(..., n, n): for each pair of entries along `dim`, whether their numbers agree."""
    along = numbers.movedim(dim, -1)
    return along[..., None] == along[..., None, :]


def elements_at_once(device: torch.device, on_a_cpu: int | None = None) -> int:
    """On a CPU a piece should stay in the cache. A GPU needs enough work to be worth a launch."""
    return (on_a_cpu or _ELEMENTS_AT_ONCE) * (1 if device.type == "cpu" else _TIMES_ON_A_GPU)


def batches(points: Tensor, size: int) -> tuple[Tensor, ...]:
    """So few at a time that a tensor of this size for each takes little memory."""
    if torch.compiler.is_compiling():  # the split must not depend on a symbolic batch
        return points.split(64)
    return points.split(max(1, elements_at_once(points.device) // max(1, hint(size))))


def untracked() -> UntrackedAxisError:
    return UntrackedAxisError(
        "The entries asked for are correlated, and the plan kept the correlation along the channels only. "
        'Pass the function of the output that you need as transform(model, select=...), or use cov="full".'
        " A tuned module keeps more of them once unfreeze() has dropped its fit."
    )
