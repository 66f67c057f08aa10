"""Carries a belief through one linearised step, in the form that the plan chose for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.covariance.belief import Belief
from avp_fx.covariance.cases import Cases
from avp_fx.covariance.layout import stored_like
from avp_fx.covariance.linearization import Linearization
from avp_fx.covariance.numerics import plus
from avp_fx.covariance.precision import coarse, coarsely, fine
from avp_fx.covariance.probes import probes
from avp_fx.covariance.rows import Rows
from avp_fx.covariance.sketch import Pooling, refitted, rescaled
from avp_fx.covariance.source import Source
from avp_fx.covariance.subspace import through

Tracking = Literal["diagonal", "sketch", "exact"]


@dataclass(frozen=True)
class Treatment:
    """The planner's choices for one node."""

    columns: bool = False
    """Whether it carries the columns of earlier sources."""
    rescales: bool = False
    """Whether its diagonal is corrected by the sketch."""
    subspace: bool = False
    """Whether it carries correlations within a weight's leading directions, and no columns."""
    defers: bool = False
    """Whether its independent variance joins the next step's."""
    noise: Tracking = "diagonal"
    fresh: Tracking = "diagonal"
    separate: bool = False
    """Whether its noise is a source apart from its fresh variance."""
    shared: tuple[int, ...] = ()
    """The axes along which its noise is one variable."""
    echoes: bool = False
    """Whether that noise multiplies a deviation that is itself correlated along those axes."""
    heavy: bool = False
    """Whether it is a large product, whose variance is worth rounding."""
    pooling: Pooling = field(default_factory=Pooling)


class Forward:
    """One pass over the steps, in order. It numbers the exact columns and keeps the sources it meets."""

    def __init__(self, rank: int, cases: Cases, exact_columns: int = 0) -> None:
        self.rank, self.cases = rank, cases
        self.noise: dict[int, Source] = {}
        self.fresh: dict[int, Source] = {}
        self._exact_columns = exact_columns
        self.directions: dict[int, tuple[Tracking, Tensor]] = {}
        """By noise site: the value of each of its variables in each column."""

    def advance(
        self, step: int, linear: Linearization, operands: Sequence[Belief], how: Treatment, rows: Rows
    ) -> Belief:
        belief = _carried(linear, operands, how, self.rank)
        fresh = plus(linear.fresh, belief.private)
        belief = replace(belief, private=None)
        if linear.noise is not None and how.separate:
            self.noise[step] = Source(linear.noise.square(), rows, linear.noise[None], how.shared)
            belief = self._joined(belief, self.noise[step], how.noise, step, is_noise=True)
        elif linear.noise is not None:
            fresh = plus(fresh, linear.noise.square())
        if fresh is None:
            return belief
        if how.defers:
            return replace(belief, private=fresh)
        self.fresh[step] = Source(fresh, rows)
        if how.echoes and linear.gain is not None and (columns := operands[0].columns()) is not None:
            self.fresh[step] = Source(fresh, rows, columns * linear.gain, how.shared)
        return self._joined(belief, self.fresh[step], how.fresh, step, is_noise=False)

    def _joined(
        self, belief: Belief, source: Source, tracking: Tracking, step: int, is_noise: bool
    ) -> Belief:
        if tracking != "exact":
            belief = replace(belief, diagonal=plus(belief.diagonal, source.var))
        if tracking == "diagonal":
            return belief
        if tracking == "sketch":
            directions = probes(source.block, self.rank, 2 * step + is_noise, belief.mean)
        else:
            identity = torch.eye(math.prod(source.block), dtype=belief.mean.dtype, device=belief.mean.device)
            directions = F.pad(identity, [0, 0, self._exact_columns, 0])
            self._exact_columns = directions.shape[0]
        if is_noise:
            self.directions[step] = tracking, directions
        values = stored_like(source.arranged(directions), belief.mean)
        if tracking == "sketch":
            probed = source.response(coarse(values))
            return replace(belief, sketch=fine(probed if belief.sketch is None else belief.sketch + probed))
        response = source.response(values)
        earlier = None if belief.factor is None else _padded(belief, self._exact_columns)
        return replace(belief, factor=plus(earlier, response))


def _carried(linear: Linearization, operands: Sequence[Belief], how: Treatment, rank: int) -> Belief:
    """The part of the output's covariance that comes from its operands."""
    if how.subspace and linear.matrix is not None:
        var, found = through(linear.matrix, operands[0].var, operands[0].subspace, rank)
        return Belief(linear.mean, diagonal=var, subspace=found)
    subspace = operands[0].subspace if how.subspace and operands else None
    if not how.columns:
        operands = [operand.without_columns() for operand in operands]
    factor = diagonal = sketch = private = None
    if widths := [x.factor.shape[0] for x in operands if x.factor is not None]:
        width: Any = reduce(torch.sym_max, widths)  # type: ignore[arg-type]
        factor = linear.push(*(_padded(x, width) for x in operands))
    if any(x.diagonal is not None for x in operands):
        variances = [x.zeros() if x.diagonal is None else x.diagonal for x in operands]
        diagonal = coarsely(linear.spread, *variances) if how.heavy else linear.spread(*variances)
    if ranks := [x.sketch.shape[0] for x in operands if x.sketch is not None]:
        sketch = coarsely(
            linear.push, *(x.zeros(ranks[0]) if x.sketch is None else x.sketch for x in operands)
        )
    if any(x.private is not None for x in operands):
        private = linear.spread(operands[0].private)
    if how.rescales and diagonal is not None and sketch is not None:
        diagonal = rescaled(diagonal, sketch, how.pooling)
        sketch = refitted(sketch, diagonal, how.pooling)
    return Belief(linear.mean, factor, diagonal, sketch, private, subspace and subspace.scaled(linear.push))


def _padded(belief: Belief, width: int) -> Tensor:
    if belief.factor is None:
        return belief.zeros(width)
    missing = width - belief.factor.shape[0]
    if isinstance(missing, int) and missing == 0:
        return belief.factor
    return F.pad(belief.factor, [0, 0] * belief.mean.ndim + [0, missing])
