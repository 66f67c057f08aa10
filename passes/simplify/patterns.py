"""Recognises a few spelled-out idioms, whose parts alone would be propagated less well."""

from itertools import permutations
from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.core.private import expression, hint
from avp_fx.passes.editing import (
    arguments,
    aten,
    emit,
    families,
    family,
    is_random,
    only_user,
    provenance,
    replace,
    value,
)
from avp_fx.rules.affine import reduced_axes
from avp_fx.rules.noise import UNIFORM, uniform
from avp_fx.rules.standardising import normalise

_REARRANGES = families("view reshape unsqueeze squeeze permute transpose t")


def one_pick_per_row(node: fx.Node) -> None:
    """`x[arange(len(x)), picks]` as a gather, which shows that the rows stay apart."""
    if node.target != aten.index.Tensor:
        return
    x, indices = node.args[0], node.args[1]
    if not isinstance(indices, list) or len(indices) != 2 or None in indices or is_random(indices[1]):
        return
    rows, picks = value(indices)
    counts = indices[0].target == aten.arange.default and picks.dtype in (torch.int32, torch.int64)
    if not counts or expression(rows.shape[0]) != expression(value(x).shape[0]) or picks.ndim > 1:
        return

    def gathered(x: Tensor, picks: Tensor) -> Tensor:
        index = (picks.long() % x.shape[1]).reshape(-1, *[1] * (x.ndim - 1))
        return x.gather(1, index.expand(x.shape[0], 1, *x.shape[2:])).squeeze(1)

    replace(node, emit(node, gathered, x, indices[1]))


def flattened_labels(node: fx.Node) -> None:
    """Takes the sizes that were merged in a gather's index for those of its source, which shows the rows.

    Each input has its own sizes until they are compared. A call in which they differ is captured anew.
    """
    if node.target != aten.gather.default:
        return
    x, dim, index = value(node.args[:3])
    inputs = [t for t in value(node.graph.find_nodes(op="placeholder")) if isinstance(t, Tensor)]
    for axis, sizes in enumerate(zip(x.shape, index.shape, strict=False)):
        own, theirs = (expression(size).free_symbols for size in sizes)
        if axis == dim % x.ndim or own == theirs or hint(sizes[0]) != hint(sizes[1]):
            continue
        for first, second in permutations(inputs, 2):
            for a, b in zip(first.shape, second.shape, strict=False):
                if expression(a) in own - theirs and expression(b) in theirs - own and hint(a) == hint(b):
                    bool(a == b)


def draw_in_place(node: fx.Node) -> None:
    """A uniform draw that is only rearranged is a uniform draw, whose chain can then be integrated."""
    drawn: Any = node.args[0] if family(node) in _REARRANGES else None
    if drawn is not None and drawn.target == UNIFORM and only_user(drawn) is node:
        move = aten.reshape.default if family(node) == aten.view else node.target
        like = emit(node, lambda x: x.new_empty(x.shape), drawn.args[0])
        node.meta.update(provenance(drawn))
        replace(node, emit(node, uniform, emit(node, move, like, *node.args[1:])))


def rms_norms(node: fx.Node) -> None:
    """x · rsqrt(mean(x²) + ε), or x / sqrt(…), as one normalisation."""
    if node.target not in (aten.mul.Tensor, aten.div.Tensor):
        return
    root = aten.rsqrt.default if node.target == aten.mul.Tensor else aten.sqrt.default
    for x, scale in (node.args, node.args[::-1])[: 1 + (node.target == aten.mul.Tensor)]:
        total = _operand(scale, root)
        mean = _operand(total, aten.add.Tensor)
        square = _operand(mean, aten.mean.dim)
        plain = square is not None and isinstance(total.args[1], float) and not total.kwargs
        if not plain or not arguments(mean)["keepdim"]:
            continue
        if (square.target, square.args) in ((aten.pow.Tensor_Scalar, (x, 2)), (aten.mul.Tensor, (x, x))):
            axes = reduced_axes(value(x), mean.args[1])
            replace(node, emit(node, normalise, x, axes, total.args[1], False))
            return


def _operand(node: Any, op: Any) -> Any:
    return node.args[0] if isinstance(node, fx.Node) and node.target == op else None


def random_biases(node: fx.Node) -> None:
    """A Bayesian layer's bias, as a sum of its own."""
    is_layer = node.target in (aten.linear.default, aten.convolution.default)
    if not is_layer or not is_random(arguments(node)["bias"]):
        return

    def added(x: Tensor, weight: Tensor, bias: Tensor, *settings: Any) -> Tensor:
        product = node.target(x, weight, None, *settings)  # type: ignore[operator]
        return product + (bias.reshape(-1, *[1] * (weight.ndim - 2)) if settings else bias)

    replace(node, emit(node, added, *node.args))


def skip_identity(node: fx.Node) -> None:
    x: Any = node.args[0] if node.args else None
    is_cast = node.target == aten._to_copy.default
    is_idle = is_cast and (value(x).dtype, value(x).device) == (value(node).dtype, value(node).device)
    if is_idle or node.target in (aten.clone.default, aten.alias.default):
        replace(node, x)
