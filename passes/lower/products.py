"""Chooses the type of each traced product, for a model that has products in half precision.

| a product of | runs in |
|---|---|
| the marked operands themselves, which gives a mean | the model's type for it |
| anything from an operand that the model keeps in float32 | float32 |
| tiny matrices, which gain nothing | the type that it has |
| a tensor with itself, whose entries are later subtracted or factorised | bfloat16, with its sums kept |
| anything else: variances, squared weights, columns | bfloat16, which has the range of float32 |
"""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from avp_fx.core.precision import HALF_TYPES, Precision, coarse, fine, operand
from avp_fx.passes.analysis.cost import is_product
from avp_fx.passes.editing import aten, families, family
from avp_fx.passes.precisions import precision_of

_MOVES = families(
    "reshape view _unsafe_view expand permute transpose t unsqueeze squeeze select slice split "
    "split_with_sizes alias detach clone contiguous cat flip embedding"
)
_LONGEST_TINY_SIDE = 16
_FLOAT32 = Precision(torch.float32)


class Choices(NamedTuple):
    products: dict[fx.Node, Precision]
    derived: set[fx.Node]
    """What is computed from half-precision operands alone, such as a squared weight."""


class _Origin(NamedTuple):
    """Of a value that follows from marked operands and constants alone."""

    precision: Precision
    is_mean: bool
    is_unchanged: bool


def chosen_types(graph: fx.Graph, allows_bfloat16: bool) -> Choices:
    """Unless it `allows_bfloat16`, that is used only if the model uses it."""
    halves = {x.args[1] for x in graph.find_nodes(op="call_function", target=operand)} & set(HALF_TYPES)
    if not halves:
        return Choices({}, set())
    rounds = allows_bfloat16 or torch.bfloat16 in halves
    products: dict[fx.Node, Precision] = {}
    origins: dict[fx.Node, _Origin] = {}
    constants: set[fx.Node] = set()
    for node in graph.nodes:
        if node.target == operand:
            _, dtype, keeps_sums, is_mean = node.args
            origins[node] = _Origin(Precision(dtype, keeps_sums), is_mean, True)
            continue
        inputs = float_inputs(node)
        known = [origins[x] for x in inputs if x in origins]
        is_unchanged = len(known) == len(inputs) and all(x.is_unchanged for x in known)
        multiplies, is_mean = is_product(node) and is_float32(node), any(x.is_mean for x in known)
        if multiplies and (found := _chosen(node, known, is_unchanged, rounds)):
            products[node] = found
        if node.op == "placeholder" or not all(x in origins or x in constants for x in inputs):
            continue
        if not known:
            constants.add(node)
        elif not (multiplies and is_mean):
            origins[node] = _Origin(known[0].precision, is_mean, is_unchanged and moves(node))
    return Choices(products, {node for node, x in origins.items() if x.precision.dtype in HALF_TYPES})


def _chosen(node: fx.Node, known: list[_Origin], is_unchanged: bool, rounds: bool) -> Precision | None:
    if "random" in node.meta:  # of the prefix, where a rewrite may have put a part of a random product
        return _as_the_model(node, precision_of(node) or _FLOAT32)
    if any(x.precision == _FLOAT32 for x in known):
        return _FLOAT32
    if known and is_unchanged:
        return _as_the_model(node, known[0].precision)
    if not rounds or (not known and _is_tiny(node)):
        return None
    first, second = (_unmoved(x) for x in node.args[:2])
    return Precision(torch.bfloat16, keeps_sums=first is second and family(node) in (aten.mm, aten.bmm))


def _as_the_model(node: fx.Node, precision: Precision) -> Precision:
    # Scores may be beyond the range of float16.
    can_keep = precision.dtype == torch.bfloat16 and family(node) in (aten.mm, aten.bmm)
    return _FLOAT32 if precision.keeps_sums and not can_keep else precision


def _is_tiny(node: fx.Node) -> bool:
    second: Any = node.args[1]
    sides = second.meta["val"].shape[-2:]
    return family(node) != aten.convolution and all(
        isinstance(n, int) and n <= _LONGEST_TINY_SIDE for n in sides
    )


def _unmoved(node: Any) -> Any:
    while (moves(node) or node.target in (coarse, fine)) and len(inputs := float_inputs(node)) == 1:
        node = inputs[0]
    return node


def moves(node: fx.Node) -> bool:
    """Whether it only rearranges entries, so that it loses nothing in their own type."""
    source: Any = node.args[0] if node.target is operator.getitem else node
    return family(source) in _MOVES


def _type(node: fx.Node) -> torch.dtype | None:
    example = node.meta.get("val")
    example = example[0] if isinstance(example, list | tuple) and example else example
    return example.dtype if isinstance(example, Tensor) else None


def is_float32(node: fx.Node) -> bool:
    return _type(node) == torch.float32 and (isinstance(node.meta["val"], Tensor) or moves(node))


def float_inputs(node: fx.Node) -> list[fx.Node]:
    return [x for x in node.all_input_nodes if (dtype := _type(x)) is not None and dtype.is_floating_point]
