"""Dropout has two values, so a Gaussian fitted just after it is poor. Moves it below what would fit one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.passes import editing
from avp_fx.passes.editing import aten, emit, only_user, provenance, random_operands, replace, value
from avp_fx.passes.simplify.fuse import is_affine, is_elementwise
from avp_fx.rules.activations import HOMOGENEOUS
from avp_fx.rules.affine import reduced_axes
from avp_fx.rules.noise import DROP, drop
from avp_fx.rules.selecting import MAX_POOLS
from avp_fx.rules.standardising import NORMALISE, normalised

_RESHAPES = aten.view.default, aten.reshape.default
_POOLS = {**MAX_POOLS, aten.avg_pool2d.default: 2, aten.avg_pool3d.default: 3}


def sink(node: fx.Node, through_curves: bool) -> None:
    while node.target == DROP and (user := only_user(node)) is not None:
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
        return emit(user, user.target, *args, **kwargs)

    def dropped(operand: fx.Node, result: Tensor) -> fx.Node:
        before = value(node)
        sizes = [1] * (result.ndim - before.ndim) + list(before.shape)
        axes = () if user.target in _RESHAPES else range(-result.ndim, 0)
        grown = [a for a in axes if a < -before.ndim or (sizes[a] == 1 != result.shape[a])]
        lower = emit(user, drop, operand, keep, sorted({*shared, *grown}))
        lower.meta.update(provenance(node))
        return lower

    if _commutes(node, user, through_curves):
        lower = dropped(applied(x), value(user))
        replace(user, lower)
        return lower
    if through_curves and _is_norm_of_one_mask(node, user):
        # A dropped group stays zero, and a kept one loses its scale.
        scaled = emit(user, lambda t, k: t / k.clamp_min(1e-12).to(t.dtype), x, keep)
        # Before any noise, nothing would lower the operator that has the rule.
        kept = applied(scaled) if editing.is_random(x) else emit(user, normalised, scaled, *user.args[1:])
        lower = dropped(emit(user, lambda t, k: t * k.to(t.dtype), kept, keep), value(user))
        replace(user, lower)
        return lower
    path = _path_to_curve(user, through_curves)
    if not path:
        return None
    # For any pointwise f: f(m·x/k) = f(0) + m·(f(x/k) − f(0)).
    user = path[-1]
    kept = emit(user, lambda t, k: t / k.clamp_min(1e-12), x, keep)
    ends = [kept, emit(user, lambda t: t.new_zeros(()), x)]
    for previous, step in zip([node, *path], path, strict=False):
        same = {a: a for a in step.all_input_nodes}
        swapped = [fx.node.map_arg((step.args, step.kwargs), (same | {previous: end}).get) for end in ends]
        ends = [emit(user, step.target, *args, **kwargs) for args, kwargs in swapped]
        for end in ends:
            end.meta.update(provenance(step))
    jump = emit(user, lambda kept, lost, k: (kept - lost) * k.to(kept.dtype), *ends, keep)
    lower = dropped(jump, value(user))
    replace(user, emit(user, torch.add, lower, ends[1]))
    return lower


def _commutes(node: fx.Node, user: fx.Node, through_curves: bool) -> bool:
    """Whether `user` of a scaled value is the scaled `user` of that value."""
    op = user.target
    shared: set[int] = set(node.args[2])  # type: ignore[arg-type]
    if op in (aten.mul.Tensor, aten.mul.Scalar, aten.expand.default, aten.neg.default):
        return True
    if user.args[0] is not node:
        return False
    if op == aten._to_copy.default:
        return value(user).is_floating_point() and value(user).device == value(node).device
    if value(node.args[1]).ndim and op not in HOMOGENEOUS:
        return False
    if op in _RESHAPES:
        return through_curves and _regroups_channels(user, shared)
    if op in _POOLS:
        return set(range(-_POOLS[op], 0)) <= shared
    if op in (aten.mean.dim, aten.amax.default):
        named = editing.arguments(user)
        return named["keepdim"] and set(reduced_axes(value(node), named["dim"])) <= shared
    return through_curves and op in HOMOGENEOUS


def _regroups_channels(reshape: fx.Node, shared: set[int]) -> bool:
    """Whether it splits or merges channels, as around a group norm, and leaves their positions alone."""
    sizes = [[str(n) for n in value(x).shape[::-1][: len(shared)]] for x in (reshape.args[0], reshape)]
    return bool(shared) and shared == set(range(-len(shared), 0)) and sizes[0] == sizes[1]


def _is_norm_of_one_mask(node: fx.Node, user: fx.Node) -> bool:
    if user.target != NORMALISE or value(node.args[1]).ndim:
        return False
    axes, shared = user.args[1], node.args[2]
    return all(axis in shared or str(value(node).shape[axis]) == "1" for axis in axes)  # type: ignore[operator, union-attr]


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
        node = only_user(node)
    return []
