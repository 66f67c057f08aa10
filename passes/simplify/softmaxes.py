"""Recognises a softmax that is written as exponentials over their sum, along an axis or within groups.

Exponentials have tails that no variance describes, although their ratio is bounded. There are many ways to
write that ratio, so a rewrite is proposed from its outline, and kept if both forms agree on test values.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from avp_fx.core.private import hint
from avp_fx.passes.editing import (
    arguments,
    aten,
    draws,
    emit,
    families,
    family,
    is_random,
    random_operands,
    replace,
    value,
)
from avp_fx.rules.affine import reduced_axes
from avp_fx.rules.normalising import group_softmax
from avp_fx.rules.quadratic import LARGEST_IDLE_FLOOR
from avp_fx.rules.ratio import ratio

_MOVES = families(
    "view reshape _unsafe_view squeeze unsqueeze expand expand_as view_as clone _to_copy detach"
)
_MOVES |= families("transpose t permute to select slice repeat index index_select gather")
_FLOORS = families("add clamp clamp_min")
_MASKS = families("mul masked_fill where")
_SCATTERS = families("scatter_add index_add scatter_reduce")
_TOTALS = families("sum mean linalg_vector_norm")
_SUMS = _SCATTERS | families("sum mean cumsum")
_FACTORIES = families("zeros ones full arange new_zeros new_ones new_full zeros_like ones_like full_like")
_FACTORIES |= families("scalar_tensor log add cat remainder")
# Their level, and how far one stands out. The extremes show floors, clamps and shifts that groups share.
_TEST_LOGITS = (0.0, 0.0), (-6.0, 0.0), (-60.0, 0.0), (0.0, 40.0)
_FAR_BELOW = -1e30
_SAME_VALUES: dict[Any, Any] = {aten.view.default: aten.reshape.default}


def common_spellings(node: fx.Node) -> None:
    """A product with a reciprocal as a division, and an accumulating `index_put` as an `index_add`."""
    if node.target == aten.mul.Tensor and all(map(is_random, node.args)):
        factors: Any = node.args
        for x, inverse in (factors, factors[::-1]):
            # Python's 1 / b arrives as the reciprocal times 1.
            inverse = inverse.args[0] if family(inverse) == aten.mul and inverse.args[1] == 1 else inverse
            is_power = inverse.target == aten.pow.Tensor_Scalar and inverse.args[1] == -1
            if inverse.target == aten.reciprocal.default or is_power:
                return replace(node, emit(node, torch.div, x, inverse.args[0]))
    elif node.target == aten.index_put.default and node.args[3:] == (True,):
        base, (index, *others), added = value(node.args[:3])
        is_plain = not others and index is not None and index.ndim == 1 and index.dtype == torch.long
        if (
            is_plain
            and str(added.shape[1:]) == str(base.shape[1:])
            and hint(added.shape[0]) == hint(index.shape[0])
        ):
            replace(node, emit(node, lambda b, i, v: b.index_add(0, i[0] % b.shape[0], v), *node.args[:3]))
    return None


def two_way_softmaxes(node: fx.Node) -> None:
    """exp a / (exp a + exp b) = sigmoid(a − b)."""
    operands: Any = node.args if node.target == aten.div.Tensor else (None, None)
    own, total = operands
    if is_random(total) and total.target == aten.add.Tensor and not total.kwargs and own in total.args:
        powers = own, total.args[total.args[0] is own]
        if all(getattr(x, "target", None) == aten.exp.default for x in powers):
            replace(node, emit(node, lambda a, b: (a - b).sigmoid(), *(x.args[0] for x in powers)))


def softmaxes(node: fx.Node) -> None:
    if node.target != aten.div.Tensor or not all(map(is_random, node.args)):
        return None
    total: Any = node.args[1]
    floor = 0.0
    while family(total) in _MOVES or _is_floor(total):
        floor, total = floor if family(total) in _MOVES else total.args[1], total.args[0]
    if family(total) not in _TOTALS | _SCATTERS:
        return None
    weights = total.args[3 if family(total) in _SCATTERS else 0]
    if not is_random(weights) or (power := _exponential(weights)) is None or not value(weights).ndim:
        return None
    exponent: Any = power.args[0]
    is_shifted = exponent.target == aten.sub.Tensor and all(map(is_random, exponent.args))
    # Beside the largest term, which a shift makes 1, a tiny floor counts only in a group that is all masked.
    offers = [(exponent.args[0], _FAR_BELOW)] * is_shifted + [(exponent, math.log(floor or 1))]
    for logits, extra in offers:
        shares = _shares(node, _masked(node, logits, power, weights), total, extra if floor else None)
        result = shares and _rebuilt(node, node.args[0], weights, shares)
        if result and _agree(node, result, logits, total):
            return replace(node, result)
    return None


def ratios_of_sums(node: fx.Node) -> None:
    """Other weights over their total, once a division has become a product with a reciprocal."""
    inverse: Any = node.args[1] if node.target == aten.mul.Tensor and is_random(node.args[0]) else None
    if not is_random(inverse) or (total := _inverted(inverse)) is None:
        return
    summed = total
    while family(summed) in _MOVES | _FLOORS | {aten.mul} and len(varying := random_operands(summed)) == 1:
        summed = varying[0]
    if family(summed) in _SUMS and len(varying := random_operands(summed)) > 0:
        terms = [x for x in varying if family(x) not in _FACTORIES - {aten.add, aten.log}]
        if any(_leads_to(_unmoved(x), node.args[0]) for x in terms):  # type: ignore[arg-type]
            replace(node, emit(node, ratio, node.args[0], total))


def _inverted(node: fx.Node) -> Any:
    return node.args[0] if node.target == aten.reciprocal.default else None


def _unmoved(node: Any) -> fx.Node:
    return _unmoved(node.args[0]) if family(node) in _MOVES else node


def log_sums(node: fx.Node) -> None:
    total: Any = node.args[0] if node.target == aten.log.default else None
    if total is not None and family(total) == aten.sum and total.args[0].target == aten.exp.default:
        named, logits = arguments(total), total.args[0].args[0]
        if (axes := reduced_axes(value(logits), named.get("dim"))) and value(logits).dtype == value(
            node
        ).dtype:
            replace(node, emit(node, torch.logsumexp, logits, axes, named.get("keepdim", False)))


def _is_floor(node: fx.Node) -> bool:
    """A number that is added, or a clamp that is low enough to be taken for one."""
    number = node.args[1] if family(node) in _FLOORS else None
    most = math.inf if family(node) == aten.add else LARGEST_IDLE_FLOOR
    return isinstance(number, int | float) and 0 <= number <= most


def _exponential(node: fx.Node) -> fx.Node | None:
    """The exp that `node` is, up to fixed masks."""
    while family(node) in _MASKS and len(varying := list(filter(is_random, node.all_input_nodes))) == 1:
        node = varying[0]
    return node if node.target == aten.exp.default else None


def _masked(at: fx.Node, logits: fx.Node, power: fx.Node, weights: fx.Node) -> fx.Node:
    if weights is power:
        return logits
    factors = _rebuilt(at, weights, power, emit(at, torch.ones_like, logits))
    return emit(at, lambda z, w: z + w.log(), logits, factors)


def _rebuilt(at: fx.Node, end: Any, old: fx.Node, new: fx.Node) -> Any:
    """`end` with `new` in place of `old`, or None if it does not depend on that."""
    copies, node = {old: new}, old
    while node is not end and node is not at:
        node = node.next
        if node is not at and not copies.keys().isdisjoint(node.all_input_nodes) and _leads_to(node, end):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x: copies.get(x, x))
            if not isinstance(value(node), Tensor):
                continue
            copies[node] = emit(at, _SAME_VALUES.get(node.target, node.target), *args, **kwargs)
    return copies.get(end)


def _leads_to(node: fx.Node, end: fx.Node) -> bool:
    seen, waiting = {node}, [node]
    while waiting and end not in seen:
        found = {user for user in waiting.pop().users if user <= end} - seen
        seen |= found
        waiting += found
    return end in seen


def _shares(at: fx.Node, logits: fx.Node, total: fx.Node, extra: float | None) -> fx.Node | None:
    """The softmax over what `total` sums, with one more logit in each group if there is an `extra`."""
    if family(total) in _TOTALS:
        axes = reduced_axes(value(logits), arguments(total).get("dim"))
        if family(total) != aten.mean:
            return emit(at, lambda z: _along(z, axes, extra), logits)
        count = math.prod(int(value(logits).shape[axis]) for axis in axes)
        return emit(
            at, lambda z: _along(z, axes, None if extra is None else extra + math.log(count)) * count, logits
        )
    base, dim, index = value(total.args[:3])
    if is_random(total.args[2]) or (family(total) != aten.index_add and index.ndim != value(logits).ndim):
        return None

    def grouped(z: Tensor, index: Tensor, like: Tensor) -> Tensor:
        axis, size = dim % z.ndim - z.ndim, z.shape[dim]
        along = [-1, *[1] * (-1 - axis)]
        index = (index.reshape(along) if index.ndim < z.ndim else index).long().expand(z.shape)
        if extra is None:
            return group_softmax(z, index, axis, like.shape[dim])
        shape = [like.shape[dim] if a == axis else z.shape[a] for a in range(-z.ndim, 0)]
        each = torch.arange(like.shape[dim], device=z.device).reshape(along).expand(shape)
        z, index = torch.cat([z, z.new_full(shape, _within(extra, z))], axis), torch.cat([index, each], axis)
        return group_softmax(z, index, axis, like.shape[dim]).narrow(axis, 0, size)

    return (
        emit(at, grouped, logits, total.args[2], total.args[0]) if base.ndim == value(logits).ndim else None
    )


def _along(z: Tensor, axes: list[int], extra: float | None) -> Tensor:
    ends = list(range(-len(axes), 0))
    moved = z.movedim(axes, ends)
    flat = moved.flatten(ends[0])
    padded = flat if extra is None else F.pad(flat, [0, 1], value=_within(extra, z))
    shares = padded.softmax(-1)
    return (shares if extra is None else shares[..., :-1]).reshape(moved.shape).movedim(ends, axes)


def _within(logit: float, like: Tensor) -> float:
    return max(logit, torch.finfo(like.dtype).min / 4)


def _agree(first: fx.Node, second: fx.Node, logits: fx.Node, total: fx.Node) -> bool:
    groups = hint(value(total).shape[total.args[1]]) if family(total) in _SCATTERS else 1
    return all(_agree_at(first, second, _on_test_values(logits, min(groups, 3), *x)) for x in _TEST_LOGITS)


def _agree_at(first: fx.Node, second: fx.Node, evaluate: Callable[[fx.Node], Any]) -> bool:
    try:
        expected, found = evaluate(first), evaluate(second)
    except (RuntimeError, IndexError):
        return False
    # An empty group has no shares.
    defined, tolerance = expected.isfinite(), max(1e-3, 8 * torch.finfo(expected.dtype).eps)
    if expected.shape != found.shape or not bool(defined.any()):
        return False
    return torch.allclose(expected[defined], found[defined].to(expected.dtype), tolerance, tolerance)


def _on_test_values(logits: fx.Node, groups: int, level: float, spike: float) -> Callable[[fx.Node], Any]:
    """Evaluates what follows from the logits, with arbitrary values for them and all else it reads."""
    generator, known = torch.Generator().manual_seed(0), dict[fx.Node, Any]()
    follows, node = {logits}, logits
    while (node := node.next).op != "output":
        if not draws(node) and not follows.isdisjoint(node.all_input_nodes):
            follows.add(node)

    def evaluate(node: fx.Node) -> Any:
        if node not in known:
            known[node] = computed(node)
        return known[node]

    def computed(node: fx.Node) -> Any:
        example = value(node)
        if isinstance(example, int | torch.SymInt):
            return hint(example)
        is_plain = family(node) in _MOVES | _FACTORIES and not is_random(node)
        if node is not logits and (node in follows or is_plain):
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), evaluate)
            on_cpu = {"device": "cpu"} if "device" in kwargs else {}
            op: Any = _SAME_VALUES.get(node.target, node.target)
            return op(*args, **{**kwargs, **on_cpu})
        drawn = torch.rand([*map(hint, example.shape)], generator=generator, device="cpu")
        if node is logits:
            drawn.view(-1)[:1] += spike
            return (drawn + level).to(example.dtype)
        if example.is_floating_point():
            return (drawn + 0.5).to(example.dtype)
        return drawn < 0.7 if example.dtype == torch.bool else (drawn * groups).to(example.dtype)

    return evaluate


REWRITES = common_spellings, two_way_softmaxes, softmaxes, log_sums
