"""Low rank from the output side.

With K outputs in a row, only K directions of the noise can be seen. K transposed sweeps, stacked,
give each source's Jacobian J, and the sum of J Jᵀ is the full covariance of the outputs.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from avp_fx.covariance.forward import Forward
from avp_fx.covariance.linearization import Map
from avp_fx.covariance.numerics import gram, plus
from avp_fx.covariance.precision import coarse, fine
from avp_fx.covariance.rows import Rows


@dataclass(frozen=True)
class Record:
    """What a forward step leaves for the sweeps."""

    push: Map
    operands: tuple[int, ...]
    mean: Tensor


def cotangents(tape: Mapping[int, Record], anchors: Mapping[int, Rows]) -> Iterator[tuple[int, Tensor]]:
    """For each step, last first, the anchors' derivatives by its entries: (K, cases, *shape)."""
    sizes = [math.prod(rows.block) for rows in anchors.values()]
    like = tape[next(iter(anchors))].mean
    seeds = torch.eye(sum(sizes), dtype=like.dtype, device=like.device).split(sizes, 1)
    waiting: dict[int, Tensor] = {
        step: rows.tile(seed[:, None]).expand(sum(sizes), *tape[step].mean.shape)
        for (step, rows), seed in zip(anchors.items(), seeds, strict=True)
    }
    for step, record in reversed(list(tape.items())):
        if (cotangent := waiting.pop(step, None)) is None:
            continue
        yield step, cotangent
        pulled = _transposed(
            record.push, [tape[operand].mean for operand in record.operands], coarse(cotangent)
        )
        for operand, part in zip(record.operands, pulled, strict=True):
            waiting[operand] = fine(waiting[operand] + part if operand in waiting else part)


def _transposed(push: Map, means: Sequence[Tensor], cotangent: Tensor) -> Sequence[Tensor]:
    if not means:
        return ()
    # Nothing reads the forward half of this, so it is pruned from the traced graph.
    origins = [mean.new_empty(cotangent.shape[0], *mean.shape) for mean in means]
    return torch.func.vjp(push, *origins)[1](cotangent)


def covariance(
    cotangents: Iterable[tuple[int, Tensor]], forward: Forward
) -> tuple[Tensor, dict[int, Tensor]]:
    """The sum over all sources, (cases, *rows, K, K); and the Jacobian of each separate noise site."""
    total: Any = None
    sensitivities = {}
    for step, cotangent in cotangents:
        if step in forward.fresh:
            total = plus(total, forward.fresh[step].gram(cotangent))
        if step in forward.noise:
            sensitivities[step] = forward.noise[step].sensitivity(cotangent)
            total = plus(total, gram(sensitivities[step]))
    return total, sensitivities
