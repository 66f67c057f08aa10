"""Recognises unit vectors and sums of products, whose parts alone would lose their second-order variance."""

import math
from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.passes.editing import (
    arguments,
    aten,
    emit,
    families,
    family,
    is_random,
    only_user,
    random_operands,
    replace,
    substitute,
    value,
)
from avp_fx.rules.affine import reduced_axes
from avp_fx.rules.quadratic import (
    LARGEST_IDLE_FLOOR,
    RADIAL_FACTOR,
    cosine,
    cosines,
    inner,
    squared_length,
    taxicab_length,
    unit_vector,
)

_SUMS = aten.sum.dim_IntList, aten.sum.default, aten.mean.dim, aten.mean.default
_FLOORS = families("add clamp clamp_min")
_PRODUCTS = aten.linear.default, aten.matmul.default, aten.bmm.default
_MOVES = families("t transpose permute view reshape _unsafe_view unsqueeze squeeze expand slice select")
_HOLD_A_NORM = aten.norm.ScalarOpt_dim, aten.linalg_norm.default


def squares(node: fx.Node) -> None:
    """x · x and square(x), as a power."""
    if not isinstance(value(node), Tensor) or not value(node).is_floating_point():
        return
    if node.target == aten.square.default or (
        node.target == aten.mul.Tensor and node.args[0] is node.args[1]
    ):
        replace(node, emit(node, aten.pow.Tensor_Scalar, node.args[0], 2))


def open_norms(node: fx.Node) -> None:
    """Spells out the operators that hold a vector's length, so that `unit_vectors` sees it."""
    if node.target == aten.cosine_similarity.default:
        substitute(node, cosine)
    elif node.target in _HOLD_A_NORM:
        x, order, dims, keepdim, *_ = arguments(node).values()
        if order in (None, 2) and dims is not None and len(dims) == 1 and value(x).dtype == value(node).dtype:
            replace(node, emit(node, torch.linalg.vector_norm, x, 2, dims, keepdim))


def unit_vectors(node: fx.Node) -> None:
    """x / ‖x‖, with a tiny floor under the norm or without."""
    if node.target != aten.div.Tensor or not is_random(node.args[1]):
        return
    x, floor = node.args[0], 0.0
    length: Any = node.args[1]
    while family(length) in (aten.expand, aten.expand_as) or _is_floored(length):
        floor, length = max(floor, length.args[1]) if _is_floored(length) else floor, length.args[0]
    if length.target != aten.linalg_vector_norm.default or length.args[0] is not x:
        return
    named = arguments(length)
    if named["ord"] == 2 and named["keepdim"] and value(x).ndim and value(x).dtype == value(node).dtype:
        replace(node, emit(node, unit_vector, x, reduced_axes(value(x), named["dim"]), floor))


def _is_floored(node: fx.Node) -> bool:
    is_floor = family(node) in _FLOORS and not node.kwargs and node.args[2:] in ((), (None,))
    return is_floor and isinstance(node.args[1], float) and 0 <= node.args[1] <= LARGEST_IDLE_FLOOR


def sums_of_products(node: fx.Node) -> None:
    term: Any = node.args[0] if node.target in _SUMS else None
    if term is None or only_user(term) is not node or value(term).dtype != value(node).dtype:
        return
    named = arguments(node)
    axes = reduced_axes(value(term), named.get("dim"))
    if not axes:
        return

    def finished(total: Tensor, like: Tensor) -> Tensor:
        total = total if named.get("keepdim") else total.squeeze(axes)
        return total * (1 / math.prod(like.shape[a] for a in axes)) if family(node) == aten.mean else total

    if term.target == aten.pow.Tensor_Scalar and term.args[1] == 2:
        replace(node, emit(node, lambda x: finished(squared_length(x, axes), x), term.args[0]))
    elif term.target == aten.abs.default:
        replace(node, emit(node, lambda x: finished(taxicab_length(x, axes), x), term.args[0]))
    elif term.target == aten.mul.Tensor and all(map(is_random, term.args)):
        # A weight that is broadcast over the features makes a pooling, in which the first order dominates.
        shapes = {
            (x.ndim, *(str(x.shape[axis]) for axis in {-1, *axes} if x.ndim >= -axis))
            for x in value(term.args)
        }
        if len(shapes) == 1:
            replace(node, emit(node, lambda a, b: finished(inner(a, b, axes), a), *term.args))


def products_of_unit_vectors(node: fx.Node) -> None:
    if (
        node.target not in _PRODUCTS
        or node.args[2:] not in ((), (None,))
        or not all(map(_is_unit, node.args[:2]))
    ):
        return

    def product(a: Tensor, b: Tensor) -> Tensor:
        if node.target != aten.linear.default:
            return cosines(a, b)
        return cosines(a.reshape(-1, a.shape[-1]), b.t()).reshape(*a.shape[:-1], b.shape[0])

    replace(node, emit(node, product, *node.args[:2]))


def _is_unit(node: Any) -> bool:
    """Up to a fixed factor, such as a temperature."""
    operands = random_operands(node) if is_random(node) else []
    if len(operands) == 1 and family(node) in {aten.mul, *_MOVES}:
        return _is_unit(operands[0])
    return any(x.target == RADIAL_FACTOR for x in operands)
