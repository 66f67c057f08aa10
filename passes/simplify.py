"""Exact rewrites: each leaves the output's distribution as it was, and makes it easier to propagate.

Dropout is two-valued, so a Gaussian fitted just after it is poor. Most of these rewrites move it
below the operator that would fit one.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.options import Method
from avp_fx.passes import patterns
from avp_fx.passes.decompose import decompose
from avp_fx.passes.editing import (
    arguments,
    emit,
    is_random,
    provenance,
    random_nodes,
    random_operands,
    replace,
    share_repeats,
    tidy,
    value,
    value_users,
)
from avp_fx.passes.fuse import fuse, is_affine, is_elementwise
from avp_fx.passes.prune import prune
from avp_fx.rules import selecting
from avp_fx.rules.activations import HOMOGENEOUS
from avp_fx.rules.affine import reduced_axes
from avp_fx.rules.noise import DROP, drop
from avp_fx.rules.normalising import batch_norm_as_affine
from avp_fx.rules.resampling import per_axis
from avp_fx.rules.selecting import MAX_POOLS

aten = torch.ops.aten
_BATCH_NORM = aten._native_batch_norm_legit_no_training.default
_MAXIMA = {*MAX_POOLS, aten.amax.default}
_POOLS = {**MAX_POOLS, aten.avg_pool2d.default: 2, aten.avg_pool3d.default: 3}
_WIDEST_DROPPED_WINDOW = 32


def simplify(graph: fx.Graph, method: Method) -> None:
    _each(graph, _skip_identity)
    share_repeats(graph, among=is_random)
    prune(graph)
    _each(graph, patterns.one_pick_per_row, patterns.rms_norms)
    decompose(graph, keep={*_MAXIMA, _BATCH_NORM})
    _each(graph, _skip_identity, patterns.random_biases, _fold_batch_norm, _convolve_fixed_apart)
    decompose(graph, keep=_MAXIMA)
    _each(graph, _unpool_by_chance)
    decompose(graph, keep=_MAXIMA)
    for _ in range(2):
        # The second round sees the chains that the first has fused, and fuses what that frees.
        _each(graph, lambda node: _sink(node, through_curves=method == "moments"))
        if method == "moments":
            _each(graph, _pool_before_relu, _pool_dropped)
        fuse(graph)
    decompose(graph)
    fuse(graph)


def _each(graph: fx.Graph, *rewrites: Any) -> None:
    for rewrite in rewrites:
        for node in random_nodes(graph):
            if node.users:
                rewrite(node)
        tidy(graph)


def _only_user(node: fx.Node) -> fx.Node | None:
    users = value_users(node)
    return users[0] if len(users) == 1 and random_operands(users[0]).count(node) == 1 else None


def _skip_identity(node: fx.Node) -> None:
    x: Any = node.args[0] if node.args else None
    if node.target in (aten.clone.default, aten.alias.default) or (
        node.target == aten._to_copy.default
        and (value(x).dtype, value(x).device) == (value(node).dtype, value(node).device)
    ):
        replace(node, x)


def _fold_batch_norm(node: fx.Node) -> None:
    """Into the convolution before it, which saves a pass over every column."""
    if node.target != _BATCH_NORM:
        return
    conv, weight, bias, mean, var, _, eps = node.args
    if (
        not isinstance(conv, fx.Node)
        or conv.target != aten.convolution.default
        or _only_user(conv) is not node
    ):
        return
    if arguments(conv)["transposed"] or any(map(is_random, (*conv.args[1:3], weight, bias))):
        return

    def folded(x: Tensor, kernel: Tensor, offset: Tensor | None, *norm: Any) -> Any:
        scale, shift = (part.to(kernel.dtype) for part in batch_norm_as_affine(*norm))
        kernel = kernel * scale.reshape(-1, *[1] * (kernel.ndim - 1))
        return (
            aten.convolution.default(
                x, kernel, shift if offset is None else shift + offset * scale, *conv.args[3:]
            ),
        )

    node.meta.update(provenance(conv))
    replace(node, emit(node, folded, *conv.args[:3], weight, bias, mean, var, eps))


def _convolve_fixed_apart(node: fx.Node) -> None:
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
            x, w = (
                [t for t, kind in zip(ts, varies, strict=True) if kind == random] for ts in (parts, kernels)
            )
            x_whole = x[0] if len(x) == 1 else torch.cat(x, 1)
            return aten.convolution.default(x_whole, torch.cat(w, 1), bias, *node.args[3:])

        return convolved(True, None) + convolved(False, bias)

    if len({(value(part).ndim, value(part).dtype) for part in parts}) == 1:
        replace(node, emit(node, apart, parts, *node.args[1:3]))


def _unpool_by_chance(node: fx.Node) -> None:
    if node.target not in (aten.max_unpool2d.default, aten.max_unpool3d.default):
        return
    values, indices, size = node.args[:3]
    # max_unpool1d arrives with an axis added to its operands.
    added = isinstance(indices, fx.Node) and indices.target == aten.unsqueeze.default
    found: Any = indices.args[0] if added else indices  # type: ignore[union-attr]
    if not is_random(found) or found.target != selecting.WINNERS or not found.args[3]:
        return
    x, _, kernel, _ = found.args
    rectified = x.target == aten.relu.default

    def unpooled(values: Tensor, x: Tensor, size: Sequence[int]) -> Tensor:
        return selecting.unpool_to_winner(
            values, x[..., None] if added else x, [*kernel, *[1] * added], size, rectified
        )

    replace(node, emit(node, unpooled, values, x.args[0] if rectified else x, size))


def _pool_before_relu(node: fx.Node) -> None:
    """max relu(x) = relu(max x), and it is x that is nearly Gaussian."""
    relu: Any = node.args[0] if node.target in _MAXIMA else None
    if relu is not None and relu.target == aten.relu.default:
        pooled = emit(node, node.target, relu.args[0], *node.args[1:], **node.kwargs)  # type: ignore[arg-type]
        node.meta.update(provenance(relu))
        replace(node, emit(node, torch.relu, pooled))


def _pool_dropped(node: fx.Node) -> None:
    dropped: Any = node.args[0] if node.target in MAX_POOLS else None
    if dropped is None or dropped.target != DROP or value(dropped.args[1]).ndim:
        return
    x, keep, shared = dropped.args
    space, window = MAX_POOLS[node.target], list(arguments(node).values())[1:]
    if (
        not set(range(-space, 0)) & set(shared)
        and math.prod(per_axis(window[0], space)) <= _WIDEST_DROPPED_WINDOW
    ):
        replace(node, emit(node, selecting.pool_after_dropout, dropped, x, keep, space, *window))


def _sink(node: fx.Node, through_curves: bool) -> None:
    while node.target == DROP and (user := _only_user(node)) is not None:
        lower = _sunk(node, user, through_curves)
        if lower is None:
            return
        node = lower


def _sunk(node: fx.Node, user: fx.Node, through_curves: bool) -> fx.Node | None:
    """Moves the dropout `node` below `user` where that is exact and helps, and returns it there."""
    x, keep, shared = node.args
    assert isinstance(shared, Sequence)

    def applied(operand: Any) -> fx.Node:
        args, kwargs = fx.node.map_arg((user.args, user.kwargs), lambda a: operand if a is node else a)
        return emit(user, user.target, *args, **kwargs)  # type: ignore[arg-type]

    def dropped(operand: fx.Node, result: Tensor) -> fx.Node:
        before = value(node)
        grown = [
            a
            for a in range(-result.ndim, 0)
            if a < -before.ndim or (before.shape[a] == 1 and result.shape[a] != 1)
        ]
        lower = emit(user, drop, operand, keep, sorted({*shared, *grown}))
        lower.meta.update(provenance(node))
        return lower

    if _commutes(node, user, through_curves):
        lower = dropped(applied(x), value(user))
        replace(user, lower)
        return lower
    path = _path_to_curve(user, through_curves)
    if not path:
        return None
    # For any pointwise f: f(m·x/k) = f(0) + m·(f(x/k) − f(0)).
    user = path[-1]
    ends = [
        emit(user, lambda t, k: t / k.clamp_min(1e-12), x, keep),
        emit(user, lambda t: t.new_zeros(()), x),
    ]
    for previous, step in zip([node, *path], path, strict=False):
        swapped = [
            fx.node.map_arg(
                (step.args, step.kwargs), ({a: a for a in step.all_input_nodes} | {previous: end}).get
            )
            for end in ends
        ]
        ends = [emit(user, step.target, *args, **kwargs) for args, kwargs in swapped]  # type: ignore[arg-type]
        for end in ends:
            end.meta.update(provenance(step))
    jump = emit(user, lambda kept, lost, k: (kept - lost) * k.to(kept.dtype), *ends, keep)
    lower = dropped(jump, value(user))
    replace(user, emit(user, torch.add, lower, ends[1]))
    return lower


def _commutes(node: fx.Node, user: fx.Node, through_curves: bool) -> bool:
    """Whether `user` of a scaled value is the scaled `user` of that value."""
    op, shared = user.target, set(node.args[2])  # type: ignore[arg-type]
    if op in (aten.mul.Tensor, aten.mul.Scalar, aten.expand.default, aten.neg.default):
        return True
    if user.args[0] is not node:
        return False
    if op == aten._to_copy.default:
        return value(user).is_floating_point() and value(user).device == value(node).device
    if value(node.args[1]).ndim and op not in HOMOGENEOUS:
        return False
    if op in _POOLS:
        return set(range(-_POOLS[op], 0)) <= shared
    if op in (aten.mean.dim, aten.amax.default):
        named = arguments(user)
        return named["keepdim"] and set(reduced_axes(value(node), named["dim"])) <= shared
    return through_curves and op in HOMOGENEOUS


def _path_to_curve(node: fx.Node | None, through_curves: bool) -> list[fx.Node]:
    """The pointwise steps from `node` to the first nonlinear one that yields a float, if there is one."""
    path: list[fx.Node] = []
    boolean = False
    while node is not None and is_elementwise(node):
        # A boolean mask has no moments, so it must go on, even into an operator with other random operands.
        if len(random_operands(node)) > 1 and not boolean:
            break
        path.append(node)
        was_boolean, boolean = boolean, not value(node).is_floating_point()
        if not boolean and not is_affine(node):
            return path if through_curves or was_boolean else []
        node = _only_user(node)
    return []
