"""Gives a maximum over groups, or over dropped values, the tensor that is nearly Gaussian.

That is the one before the ReLU and the dropout, which the rule then applies exactly.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from avp_fx.core.layout import Map
from avp_fx.passes.editing import (
    arguments,
    aten,
    emit,
    families,
    family,
    is_random,
    origin_name,
    provenance,
    random_operands,
    replace,
    value,
)
from avp_fx.rules.affine import reduced_axes
from avp_fx.rules.grouped import Groups, group_max, masked_sum_shape
from avp_fx.rules.indexing import hits
from avp_fx.rules.noise import DROP, drop
from avp_fx.rules.ranked import common_part, ranked
from avp_fx.rules.resampling import per_axis
from avp_fx.rules.selecting import MAX_POOLS, paired

# Up to these numbers of entries, a tree of pairwise maxima is about as good, and cheaper.
_MOST_IN_A_TREE, _MOST_ALIKE_IN_A_TREE = 9, 36
_SMOOTHING = "avg_pool", "upsample", "lstm", "gru", "rnn", "cumsum"
_MOVES = families("view reshape _unsafe_view squeeze unsqueeze permute transpose t select slice contiguous")
_MOVES |= families("clone index_select index gather")
_RISING = families("tanh sigmoid leaky_relu elu celu softplus hardtanh relu6 log_sigmoid exp")
_LAYERS = aten.linear.default, aten.convolution.default
_FILLS = {aten.masked_fill.Scalar, aten.where.self}
# From an axis's length and an operator's k: the first rank that it returns, and how many.
_RANKS: dict[Any, Callable[[int, int], tuple[int, int]]] = {
    **dict.fromkeys((aten.sort.default, aten.sort.stable), lambda length, _: (0, length)),
    aten.topk.default: lambda _, k: (0, k),
    aten.kthvalue.default: lambda _, k: (k - 1, 1),
    aten.median.dim: lambda length, _: ((length - 1) // 2, 1),
}


class _Origin(NamedTuple):
    """A maximum's operand, as what moves and fills make of dropout(side·relu(side·x)), or of dropout(x)."""

    x: fx.Node
    keep: fx.Node | None = None
    side: int = 0
    zeros: fx.Node | None = None
    """With a `side`: the operand, were `x` zero."""
    rising: Map | None = None
    """Or the operand is this function of `x`, which keeps the entries' order."""


_Finder = Callable[[fx.Node, fx.Node], _Origin]


def _path(node: fx.Node) -> tuple[list[fx.Node], fx.Node]:
    """The steps before `node` that only move, fill in or negate entries, first to last; and their input."""
    steps: list[fx.Node] = []
    while family(node) in _MOVES or node.target in (*_FILLS, aten.neg.default):
        if len(operands := random_operands(node)) != 1 or not value(operands[0]).is_floating_point():
            break
        steps, node = [node, *steps], operands[0]
    return steps, node


def _replayed(steps: list[fx.Node], start: fx.Node, before: fx.Node, unsigned: bool = False) -> fx.Node:
    """The same steps on another tensor. If `unsigned`, it is never negated, and is filled with ones."""
    for step in steps:
        (old,) = random_operands(step)
        args: Any = fx.node.map_arg(step.args, lambda x: start if x is old else x)  # noqa: B023
        if unsigned and step.target == aten.neg.default:
            continue
        if unsigned and step.target == aten.masked_fill.Scalar:
            args = (*args[:2], 1)
        elif unsigned and step.target == aten.where.self:
            one = emit(before, lambda x: x.new_ones(()), start)
            args = (args[0], *(x if x is start else one for x in args[1:]))
        is_view = step.target in (aten.view.default, aten._unsafe_view.default)
        start = emit(before, aten.reshape.default if is_view else step.target, *args, **step.kwargs)
    return start


def _has_own_masks(node: fx.Node) -> bool:
    return node.target == DROP and not node.args[2] and not is_random(node.args[1])


def _is_rising(node: fx.Node) -> bool:
    """A negative slope or scale would turn it."""
    numbers = [] if family(node) == aten.hardtanh else node.args[1:]
    return (
        is_random(node)
        and family(node) in _RISING
        and all(isinstance(n, int | float) and n > 0 for n in numbers)
    )


def _origin(operand: fx.Node, user: fx.Node) -> _Origin:
    steps, source = _path(operand)
    keep = None
    if _has_own_masks(source):
        rates = emit(user, lambda x, keep: keep.expand(x.shape), *source.args[:2])
        keep = _replayed(steps, rates, user, unsigned=True)
        earlier, source = _path(source.args[0])  # type: ignore[arg-type]
        steps = earlier + steps
    side = (-1) ** sum(step.target == aten.neg.default for step in steps)
    if keep is None and _is_rising(source) and _FILLS.isdisjoint(step.target for step in steps):
        op: Any = source.target
        inner, *settings = source.args

        def rising(t: Tensor) -> Tensor:
            return op(t, *settings, **source.kwargs) if side == 1 else -op(-t, *settings, **source.kwargs)

        return _Origin(_replayed(steps, inner, user), rising=rising)  # type: ignore[arg-type]
    if source.target != aten.relu.default or not is_random(source):
        return _Origin(operand if keep is None else _replayed(steps, source, user), keep)
    zeros = _replayed(steps, emit(user, lambda x: x.new_zeros(x.shape), source), user)
    return _Origin(_replayed(steps, source.args[0], user), keep, side, zeros)  # type: ignore[arg-type]


def _shape(x: fx.Node, user: fx.Node) -> list[fx.Node]:
    """The skewness and kurtosis of a layer on the first dropout. A few masks bound it, and so its maximum."""
    steps, layer = _path(x)
    if layer.target not in _LAYERS or not _FILLS.isdisjoint(step.target for step in steps):
        return []
    given: Any = layer.args
    dropped, weight, *rest = given
    if not _has_own_masks(dropped) or is_random(dropped.args[0]) or is_random(weight):
        return []

    def product(t: Tensor, w: Tensor) -> Tensor:
        return layer.target(t, w, None, *rest[1:])  # type: ignore[operator]

    skew, excess = emit(user, partial(masked_sum_shape, product), *dropped.args[:2], weight)
    return [_replayed(steps, skew, user), _replayed(steps, excess, user, unsigned=True)]


def _as_it_is(operand: fx.Node, _: fx.Node) -> _Origin:
    return _Origin(operand)


def _maximum(dropped: Tensor, origin: Any, shape: Any, groups: Groups, floor: Tensor) -> Tensor:
    x, keep, side, zeros, rising = origin
    if rising is not None:
        return rising(group_max(None, x, None, groups.index, floor, groups.axis, 0, shape))
    floor = floor.maximum(groups.top(zeros)) if side == 1 else floor
    top = group_max(None if keep is None else dropped, x, keep, groups.index, floor, groups.axis, side, shape)
    return top.minimum(groups.top(zeros).maximum(floor)) if side == -1 else top


def over_groups(node: fx.Node, origin_of: _Finder = _origin) -> None:
    if node.target != aten.scatter_reduce.two or node.args[4] != "amax":
        return
    base, dim, index, source, _, include_self = arguments(node).values()
    origin = origin_of(source, node)
    is_floor = include_self and not is_random(base) and is_random(source) and origin.rising is None

    def scattered(base: Tensor, index: Tensor, source: Tensor, shape: Any, *origin: Any) -> Tensor:
        axis, reached = dim % base.ndim - base.ndim, base
        for other in range(-base.ndim, 0):
            if other != axis and base.shape[other] != index.shape[other]:
                reached = reached.narrow(other, 0, index.shape[other])
        groups = Groups(axis, index.long(), base.shape[axis])
        floor = reached if is_floor else reached.new_full(reached.shape, -math.inf)
        top = (
            _maximum(source, origin, shape, groups, floor) if is_random(node.args[3]) else groups.top(source)
        )
        if reached is not base:
            top = F.pad(top, [n for a in range(base.ndim)[::-1] for n in (0, base.shape[a] - top.shape[a])])
        top = top.maximum(base) if include_self and not is_floor else top
        return top if is_floor and reached is base else top.where(hits(base, dim, index) > 0, base)

    replace(node, emit(node, scattered, base, index, source, _shape(origin.x, node), *origin))


def _windows(x: Tensor, counts: Sequence[int], kernel: Any, stride: Any, *rest: Any) -> Tensor:
    """A pool's windows, on new last axes. `counts` is the pool's size."""
    space = len(counts)
    sizes = zip(counts, *(per_axis(n, space) for n in (kernel, stride or kernel, *rest)), strict=True)
    for count, size, jump, pad, gap in sizes:
        reach = gap * (size - 1) + 1
        missing = (count - 1) * jump + reach - pad - x.shape[-space]
        x = F.pad(x, [0, 0] * (space - 1) + [pad, missing], value=-math.inf)
        x = x.unfold(-space, reach, jump)[..., ::gap]
    return x


def over_many(node: fx.Node) -> None:
    """For `amax` and the pools. A tree of pairwise maxima loses the tail of many or dropped entries."""
    if node.target != aten.amax.default and node.target not in MAX_POOLS:
        return
    operand: Any = node.args[0]
    _, *settings = arguments(node).values()
    space, is_dropped = MAX_POOLS.get(node.target), _has_own_masks(_path(operand)[1])
    axes = list(range(-space, 0)) if space else reduced_axes(value(operand), settings[0])
    sizes = per_axis(settings[0], space) if space else [value(operand).shape[axis] for axis in axes]
    if not axes or not (is_dropped or math.prod(sizes) > _MOST_IN_A_TREE):
        return
    in_pairs = not is_dropped and _neighbours_are_alike(operand)
    if in_pairs and math.prod(sizes) <= _MOST_ALIKE_IN_A_TREE:
        return

    def merged(t: Tensor) -> Tensor:
        """With the entries of each maximum along the last axis."""
        if space:
            t = _windows(t, value(node).shape[-space:], *settings[:4])
        t = t if space else t.movedim(axes, list(range(-len(axes), 0)))
        for axis in range(-len(axes), 0) if in_pairs else ():
            t = paired(t, axis)
        return t.flatten(-len(axes))

    def maximum(
        dropped: Tensor, shape: Any, x: Tensor, keep: Any, side: int, zeros: Any, rising: Any
    ) -> Tensor:
        if keep is not None:
            # A pool pads with −∞, which is never dropped.
            dropped, keep = merged(dropped), merged(keep).abs().clamp_max(1)
        x, zeros = merged(x), merged(zeros) if side else None
        floor = x.new_full((*x.shape[:-1], 1), -math.inf)
        return _maximum(
            dropped, (x, keep, side, zeros, rising), list(map(merged, shape)), Groups(-1), floor
        ).reshape(value(node).shape)

    origin = _origin(operand, node)
    replace(node, emit(node, maximum, operand, [] if in_pairs or space else _shape(origin.x, node), *origin))


def _neighbours_are_alike(node: fx.Node) -> bool:
    """Whether a step has spread noise over nearby places. The rule knows only what a whole group shares."""
    seen, waiting = {node}, [node]
    while waiting:
        step = waiting.pop()
        is_wide = step.target == aten.convolution.default and math.prod(value(step.args[1]).shape[2:]) > 1
        if is_wide or any(name in origin_name(step) for name in _SMOOTHING):
            return True
        waiting += (found := set(random_operands(step)) - seen)
        seen |= found
    return False


def below_shared_masks(node: fx.Node) -> None:
    """A mask that is one draw for all the entries of a maximum commutes with it."""
    dropped: Any = node.args[0] if node.target == aten.amax.default else None
    if dropped is None or dropped.target != DROP or value(dropped.args[1]).ndim or len(dropped.users) > 1:
        return
    (x, keep, shared), (_, dim, keepdim) = dropped.args, arguments(node).values()
    axes = reduced_axes(value(dropped), dim)
    if axes and not keepdim and set(axes) <= set(shared):
        lower = emit(node, drop, emit(node, torch.amax, x, axes, True), keep, shared)
        lower.meta.update(provenance(dropped))
        replace(node, emit(node, torch.squeeze, lower, axes))


def order_statistics(node: fx.Node, origin_of: _Finder = _origin) -> None:
    call: Any = node.args[0] if node.target is operator.getitem and node.args[1] == 0 else None
    if call is None or call.target not in _RANKS:
        return
    named = arguments(call)
    operand, dim = call.args[0], named["dim"]
    sign = 1 if named.get("descending") or named.get("largest") else -1

    def statistics(
        dropped: Tensor, x: Tensor, keep: Any, side: int, zeros: Any, rising: Any, k: Any
    ) -> Tensor:
        def falling(t: Tensor) -> Tensor:
            return (t if sign == 1 else -t).movedim(dim, -1)

        first, count = _RANKS[call.target](x.shape[dim], k)
        common = common_part(falling(dropped)) if call.target == aten.topk.default and k != 1 else None
        masks = (
            (None, falling(x), None)
            if keep is None
            else (falling(dropped), falling(x), keep.movedim(dim, -1))
        )
        values = ranked(*masks, common, first, count)
        if side:
            bound = falling(zeros).sort(descending=True).values.narrow(-1, first, count)
            values = values.maximum(bound) if side == sign else values.minimum(bound)
        values = (values if sign == 1 else -values).movedim(-1, dim)
        values = values if rising is None else rising(values)
        return values if named.get("keepdim", True) else values.squeeze(dim)

    replace(node, emit(node, statistics, operand, *origin_of(operand, node), named.get("k")))


FOR_MOMENTS = below_shared_masks, over_many, over_groups, order_statistics
FOR_TAYLOR = partial(over_groups, origin_of=_as_it_is), partial(order_statistics, origin_of=_as_it_is)
