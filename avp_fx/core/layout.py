"""Keeps tensors in one order in memory. Arithmetic that mixes two orders is several times slower."""

from collections.abc import Callable, Sequence

from torch import Tensor

from avp_fx.core.private import expression, hint

Map = Callable[..., Tensor]


def same_sizes(first: Sequence[int], second: Sequence[int]) -> bool:
    """For every input that a trace accepts. It records no assumption."""
    return len(first) == len(second) and all(
        a == b if isinstance(a, int) and isinstance(b, int) else expression(a) == expression(b)
        for a, b in zip(first, second, strict=True)
    )


def expanded(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """This and the next two spare a trace the operator where it would change nothing."""
    return tensor if same_sizes(tensor.shape, shape) else tensor.expand(*shape)


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor if same_sizes(tensor.shape, shape) else tensor.reshape(shape)


def permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return tensor if list(order) == list(range(tensor.ndim)) else tensor.permute(list(order))


def stored_axes(tensor: Tensor) -> list[int]:
    """Those that take up memory, counted from the right."""
    return [a for a in range(-tensor.ndim, 0) if hint(tensor.shape[a]) != 1 and hint(tensor.stride(a)) != 0]


def memory_order(like: Tensor, ndim: int) -> list[int] | None:
    """The axes of an `ndim`-tensor as `like` stores them, outermost first. None if the last is innermost."""
    axes = stored_axes(like)
    by_stride = sorted(axes, key=lambda axis: -hint(like.stride(axis)))
    if by_stride[-1:] == axes[-1:]:
        return None
    moved = dict(zip(axes, by_stride, strict=True))
    return [moved.get(axis, axis) + ndim for axis in range(-ndim, 0)]


def restored(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Undoes `permute(order)`."""
    return permuted(tensor, [order.index(axis) for axis in range(len(order))])


def stored_like(tensor: Tensor, like: Tensor) -> Tensor:
    order = memory_order(like, tensor.ndim)
    return tensor if order is None else restored(tensor.permute(order).contiguous(), order)


def batched(function: Map, ndim: int) -> Map:
    """Extends a function of (batch, *`ndim` axes) to any number of leading axes."""

    def apply(tensor: Tensor) -> Tensor:
        split, order = tensor.ndim - ndim, memory_order(tensor, tensor.ndim)
        if order is None or sorted(order[split:]) != list(range(split, tensor.ndim)):
            flat = tensor.flatten(0, split - 1)
        else:
            # Otherwise a batch of one gets a stride that hides its channels-last layout from the kernels.
            flat = tensor.permute(*range(split), *order[split:]).flatten(0, split - 1)
            flat = restored(flat, [0, *(axis - split + 1 for axis in order[split:])])
        result = function(flat)
        return result.reshape(*tensor.shape[:split], *result.shape[1:])

    return apply
