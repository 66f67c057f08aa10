"""Marks the operands of the model's own products as they enter a rule, for `products.py` to read."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.core.precision import HALF_TYPES, Precision, operand
from avp_fx.passes.analysis.binding import Bound
from avp_fx.passes.analysis.cost import is_product
from avp_fx.passes.precisions import precision_of
from avp_fx.rules.noise import DROP
from avp_fx.rules.registry import RULES
from avp_fx.rules.step import Random

Load = Callable[[fx.Node], Any]


def is_rounded(bound: Bound) -> bool:
    return (found := _precision(bound)) is not None and found.dtype in HALF_TYPES


def marking(bound: Bound, load: Load) -> Load:
    """`load`, with marks. An untraced run takes none, and stays in float32."""
    if (precision := _precision(bound)) is None:
        return load

    def marked(x: Any, is_mean: bool) -> Any:
        is_traced = isinstance(x, Tensor) and private.is_fake(x) and x.dtype == torch.float32
        return operand(x, *precision, is_mean) if is_traced and x.layout == torch.strided else x

    def loaded(node: fx.Node) -> Any:
        if isinstance(x := load(node), Random):
            return replace(x, belief=replace(x.known, mean=marked(x.mean, True)))
        return marked(x, False)

    return loaded


def _precision(bound: Bound) -> Precision | None:
    call = bound.call
    if (noted := precision_of(call)) is None:
        return None
    if is_product(call):
        return noted._replace(keeps_sums=False) if noted.keeps_sums and _reads_a_softmax(call) else noted
    # The other rules that may multiply matrices were written for float32.
    is_plain = call.target in RULES and getattr(call.target, "namespace", "") == "aten"
    return None if is_plain or not any(x.summed for x in bound.step.reads) else Precision(torch.float32)


def _reads_a_softmax(product: fx.Node) -> bool:
    """The second product of an attention."""
    weights: Any = product.args[0]
    return weights.target == DROP or "softmax" in str(weights.target)
