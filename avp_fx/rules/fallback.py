"""A first-order rule, by autodiff, for a differentiable operator that has no rule of its own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from avp_fx.core.layout import Map
from avp_fx.core.private import pytree
from avp_fx.estimators.linearization import Linearization
from avp_fx.rules.step import Random, Reads, Step, lead, randoms


def by_autodiff(function: Map, carried: Sequence[dict[int, int]], *args: Any, **kwargs: Any) -> Step:
    """`carried` gives, for each random operand, the axes that the operator is known to leave apart."""
    given = args, kwargs
    operands = randoms(*pytree.tree_leaves(given))

    def call(*values: Tensor) -> Tensor:
        queue = iter(values)
        args, kwargs = pytree.tree_map_only(Random, lambda _: next(queue), given)
        return function(*args, **kwargs)

    def linearize() -> Linearization:
        by_case = zip(*(x.mean.unbind() for x in operands), strict=True)
        cases = [torch.func.vjp(call, *means) for means in by_case]
        # Forward mode is missing for many operators; the transpose of the transpose is not.
        tangents = [torch.func.vjp(case[1], case[0])[1] for case in cases]

        def push(*deviations: Tensor) -> Tensor:
            front = lead(deviations[0], operands[0])
            flat = zip(*(d.flatten(0, len(front) - 1).unbind() for d in deviations), strict=True)
            pushed = torch.stack([tangents[index % len(cases)](parts)[0] for index, parts in enumerate(flat)])
            return pushed.unflatten(0, front)

        mean = torch.stack([case[0] for case in cases])
        return Linearization(mean, push, lambda *_: torch.ones_like(mean))

    pairs = zip(operands, carried, strict=True)
    reads = [Reads(axes, summed=frozenset(range(-x.ndim, 0)) - set(axes.values())) for x, axes in pairs]
    return Step("nonlinear", reads, linearize, rough_spread=True, note="no rule: linearised by autodiff")
