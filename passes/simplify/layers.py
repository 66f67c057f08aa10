"""Exact rewrites around convolutions and pools."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.passes.editing import arguments, aten, emit, is_random, only_user, provenance, replace, value
from avp_fx.rules import selecting
from avp_fx.rules.affine import reduced_axes
from avp_fx.rules.noise import DROP
from avp_fx.rules.normalising import batch_norm_as_affine
from avp_fx.rules.resampling import per_axis
from avp_fx.rules.selecting import MAX_POOLS

BATCH_NORM = aten._native_batch_norm_legit_no_training.default
MAXIMA = {*MAX_POOLS, aten.amax.default}
_WIDEST_DROPPED_WINDOW = 32


def fold_batch_norm(node: fx.Node) -> None:
    """Into the convolution before it, which saves a pass over every column."""
    if node.target != BATCH_NORM:
        return
    settings: Any = node.args
    conv, weight, bias, mean, var, _, eps = settings
    if getattr(conv, "target", None) != aten.convolution.default or only_user(conv) is not node:
        return
    if arguments(conv)["transposed"] or any(map(is_random, (*conv.args[1:3], weight, bias))):
        return

    def folded(x: Tensor, kernel: Tensor, offset: Tensor | None, *norm: Any) -> Any:
        scale, shift = (part.to(kernel.dtype) for part in batch_norm_as_affine(*norm))
        kernel = kernel * scale.reshape(-1, *[1] * (kernel.ndim - 1))
        bias = shift if offset is None else shift + offset * scale
        return (aten.convolution.default(x, kernel, bias, *conv.args[3:]),)

    node.meta.update(provenance(conv))
    replace(node, emit(node, folded, *conv.args[:3], weight, bias, mean, var, eps))


def convolve_fixed_apart(node: fx.Node) -> None:
    """A skip connection from before the first noise would be convolved as zeros in every column."""
    joined: Any = node.args[0] if node.target == aten.convolution.default else None
    if joined is None or joined.target != aten.cat.default or any(map(is_random, node.args[1:3])):
        return
    named, (parts, axis) = arguments(node), arguments(joined).values()
    varies = list(map(is_random, parts))
    if all(varies) or axis % value(node).ndim != 1 or named["transposed"] or named["groups"] != 1:
        return

    def apart(parts: Sequence[Tensor], kernel: Tensor, bias: Tensor | None) -> Tensor:
        kernels = kernel.split([part.shape[1] for part in parts], 1)

        def convolved(random: bool, bias: Tensor | None) -> Tensor:
            chosen = [kind == random for kind in varies]
            x, w = list(compress(parts, chosen)), list(compress(kernels, chosen))
            x_whole = x[0] if len(x) == 1 else torch.cat(x, 1)
            return aten.convolution.default(x_whole, torch.cat(w, 1), bias, *node.args[3:])

        return convolved(True, None) + convolved(False, bias)

    if len({(value(part).ndim, value(part).dtype) for part in parts}) == 1:
        replace(node, emit(node, apart, parts, *node.args[1:3]))


def unpool_by_chance(node: fx.Node) -> None:
    if node.target not in (aten.max_unpool2d.default, aten.max_unpool3d.default):
        return
    values, indices, size = node.args[:3]
    # max_unpool1d arrives with an axis added to its operands.
    added = isinstance(indices, fx.Node) and indices.target == aten.unsqueeze.default
    found: Any = indices.args[0] if added else indices  # type: ignore[union-attr]
    if not is_random(found) or found.target != selecting.WINNERS or not found.args[3]:
        return
    x, _, kernel, _ = found.args
    x, rectified = _before_relu(x)
    dropped, window = x if x.target == DROP else None, set(range(-len(kernel), 0))
    if dropped is not None:
        x, also_rectified = _before_relu(dropped.args[0])
        rectified = rectified or also_rectified

    def unpooled(values: Tensor, x: Tensor, masked: Tensor | None, size: Sequence[int]) -> Tensor:
        x, sizes = x[..., None] if added else x, [*kernel, *[1] * added]
        if dropped is None or masked is None:
            return selecting.unpool_to_winner(values, x, sizes, size, rectified)
        masked, shared = masked[..., None] if added else masked, window <= set(dropped.args[2])
        return selecting.unpool_to_survivor(values, masked, x, sizes, size, rectified, shared)

    replace(node, emit(node, unpooled, values, x, dropped, size))


def _before_relu(node: Any) -> tuple[Any, bool]:
    is_relu = node.target == aten.relu.default
    return node.args[0] if is_relu else node, is_relu


def pool_before_relu(node: fx.Node) -> None:
    """max relu(x) = relu(max x), and it is x that is nearly Gaussian."""
    relu: Any = node.args[0] if node.target in MAXIMA else None
    if relu is not None and relu.target == aten.relu.default:
        pooled = emit(node, node.target, relu.args[0], *node.args[1:], **node.kwargs)
        node.meta.update(provenance(relu))
        replace(node, emit(node, torch.relu, pooled))


def pool_before_scaling(node: fx.Node) -> None:
    """A shift, or a positive factor, that a whole window shares commutes with its maximum."""
    while node.target in MAXIMA and (found := _shared_by_the_window(node)) is not None:
        step: Any = node.args[0]
        pooled = emit(node, node.target, found, *node.args[1:], **node.kwargs)
        others = [x for x in step.args if x is not found]
        if node.target == aten.amax.default and not arguments(node)["keepdim"]:
            axes = _pooled_axes(node)
            others = [emit(node, partial(_without, axes), x) if isinstance(x, fx.Node) else x for x in others]
        node.meta.update(provenance(step))
        replace(node, emit(node, step.target, pooled, *others))
        node = pooled


def _pooled_axes(node: fx.Node) -> list[int]:
    space = MAX_POOLS.get(node.target)
    return list(range(-space, 0)) if space else reduced_axes(value(node.args[0]), arguments(node)["dim"])


def _without(axes: list[int], x: Tensor) -> Tensor:
    return x.squeeze([axis for axis in axes if -axis <= x.ndim]) if x.ndim else x.clone()


def _shared_by_the_window(node: fx.Node) -> fx.Node | None:
    """The other operand, if the maximum's input is such a shift or factor."""
    step: Any = node.args[0]
    if step.target not in (aten.add.Tensor, aten.mul.Tensor) or step.kwargs:
        return None
    for x, other in (step.args, step.args[::-1]):
        if not is_random(x) or x is other or str(value(x).shape) != str(value(step).shape):
            continue
        shape = getattr(value(other), "shape", ())
        is_shared = all(-axis > len(shape) or str(shape[axis]) == "1" for axis in _pooled_axes(node))
        if (
            is_shared
            and not isinstance(value(other), torch.SymInt)
            and (step.target == aten.add.Tensor or _is_positive(other))
        ):
            return x
    return None


def _is_positive(factor: Any) -> bool:
    if not isinstance(factor, fx.Node):
        return factor > 0
    if factor.target in (aten.view.default, aten.reshape.default, aten.unsqueeze.default):
        return _is_positive(factor.args[0])
    return factor.target in (aten.sigmoid.default, aten.hardsigmoid.default)


def pool_dropped(node: fx.Node) -> None:
    dropped: Any = node.args[0] if node.target in MAX_POOLS else None
    if dropped is None or dropped.target != DROP or value(dropped.args[1]).ndim:
        return
    x, keep, shared = dropped.args
    space, window = MAX_POOLS[node.target], list(arguments(node).values())[1:]
    narrow = math.prod(per_axis(window[0], space)) <= _WIDEST_DROPPED_WINDOW
    if narrow and not set(range(-space, 0)) & set(shared):
        replace(node, emit(node, selecting.pool_after_dropout, dropped, x, keep, space, *window))
