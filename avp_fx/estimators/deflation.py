"""Takes two parts out of the sketch of a per-token head, and works them out exactly.

**The tail.** After the last attention, noise stays in its token. So one transposed sweep for each class, with
all tokens seeded at once, gives the variance that it causes.

**The leading directions.** A few doubtful tokens get most of the earlier noise, each along one direction.
A sketch S has its largest errors there, but it does show where that is. For such a direction q, one pass back
and one forward give y = Σ q. With m = q·y, Nyström's split is then

    Σ = y yᵀ / m + (Σ − y yᵀ / m),

and the second term has the sketch S − y (qᵀS) / m.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from avp_fx.core.numerics import root, top_eigenvector
from avp_fx.core.precision import coarse, coarsely, fine
from avp_fx.core.rows import Rows
from avp_fx.estimators import heuristics
from avp_fx.estimators.graph import TokenTail
from avp_fx.estimators.interface import Design, Estimator, SourceKey
from avp_fx.estimators.run import Run
from avp_fx.estimators.sweeps import pulled_back, unit_seeds

# A direction with less than this share of the first one's variance may be mere rounding.
_LEAST_SHARE = 1e-3
# Small beside any variance that matters, with a power of −2 that float32 still holds.
_LEAST_VARIANCE = 1e-12


class Deflation(Estimator):
    """Its tensors are (count, 1, *rows, tokens, classes), with the classes of all outputs side by side."""

    name = "deflation"

    @classmethod
    def obstacle(cls, design: Design) -> str:
        graph, tail = design.graph, design.graph.token_tail
        if tail is None or tail.classes > heuristics.MOST_TOKEN_CLASSES:
            return "the outputs are not a few for each token of an attention"
        if design.estimators or not design.untracked or design.demand.column_outputs != set(graph.outputs):
            return "it serves a sketch of all the noise"
        # The columns must be the plain response to one probe of each entry.
        is_plain = not any(node.shared or node.pooling.positions for node in graph.nodes)
        return "" if is_plain else "noise is shared between entries, or goes through a convolution"

    @classmethod
    def error_without(cls, design: Design) -> float:
        return 0.0 if cls.obstacle(design) else heuristics.UNDEFLATED_ERROR

    def work(self, design: Design) -> float:
        nodes, tail, count = design.graph.nodes, _tail(design), heuristics.DEFLATED_DIRECTIONS
        work = sum(node.pushes(2 * count) for node in nodes)
        work += sum(
            nodes[n].pushes(tail.classes) for n in tail.places if tail.places.keys() & nodes[n].operands
        )
        for node, is_late in ((nodes[key.node], key.node in tail.places) for key in design.demand.sources):
            late = node.passes(4, tail.classes) + design.width * node.size * (
                tail.classes + heuristics.ENTRY_WORK
            )
            work += late if is_late else node.passes(2, count)
        squarings = 4 * design.width**2 * (design.width + 4 * heuristics.ENTRY_WORK)
        each = squarings + sum(nodes[n].passes(20, design.width) for n in design.graph.outputs)
        return work + count * each

    def is_exact(self, design: Design) -> bool:
        return False

    def reason(self, design: Design) -> str:
        return "sweeps give the noise after the last attention, and the sketch's leading directions"

    def finish(self, run: Run) -> None:
        ((name, _),) = run.beliefs[run.design.graph.outputs[0]].parts.items()
        parts: dict[int, Any] = {n: run.beliefs[n].parts[name] for n in run.design.graph.outputs}
        sketch = _joined(run, {n: part.columns for n, part in parts.items()})
        var, late = _of_the_tail(run)
        rest = sketch - late
        directions = _leading(rest.detach().where(_is_read(run), 0))
        rest, factors, mixed = _deflated(rest, directions, _times_covariance(run, directions))
        variances = _parted(run, var + torch.cat([rest, factors]).square().sum(0, keepdim=True))
        # The columns give only the correlations, so they still hold all of the noise.
        for n, columns in _parted(run, late + rest + mixed).items():
            moved = replace(parts[n], columns=columns)
            run.beliefs[n] = run.beliefs[n].with_part(name, moved, diagonal=variances[n][0])


def _tail(design: Design) -> TokenTail:
    assert design.graph.token_tail is not None
    return design.graph.token_tail


def _by_token(run: Run, n: int) -> Rows:
    """The node's rows, with the token as one more index."""
    rows = run.rows(n)
    return replace(rows, positions=(*rows.positions, _tail(run.design).places[n]))


def _joined(run: Run, stacks: Mapping[int, Tensor]) -> Tensor:
    return torch.cat([_by_token(run, n).gather(stacks[n]) for n in run.design.graph.outputs], -1)


def _parted(run: Run, joined: Tensor) -> dict[int, Tensor]:
    """The inverse of `_joined`."""
    rows = {n: _by_token(run, n) for n in run.design.graph.outputs}
    parts = joined.split([math.prod(own.block) for own in rows.values()], -1)
    return {n: rows[n].scatter(part) for n, part in zip(rows, parts, strict=True)}


def _of_the_tail(run: Run) -> tuple[Tensor | float, Tensor | float]:
    """The variance that the tail's sources cause, and their part of the sketch."""
    seeds = unit_seeds(run, {n: _by_token(run, n) for n in run.design.graph.outputs})
    var: Tensor | float = 0.0
    columns: Tensor | float = 0.0
    for n, cotangent in pulled_back(run, seeds, _tail(run.design).places):
        if (source := run.sources.get(key := SourceKey(n, False))) is not None:
            rows = _by_token(run, n)
            jacobian = rows.gather(cotangent * root(source.var)).movedim(0, -1)
            probes = rows.gather(source.arranged(run.directions[key]())[:, 0]).movedim(0, -2)
            var = var + jacobian.square().sum(-2)[None]
            columns = columns + coarsely(torch.matmul, probes, jacobian).movedim(-2, 0)
    return var, columns


def _is_read(run: Run) -> Tensor:
    """Whether any token attends to each one. Padding must not steer the directions."""
    n = _tail(run.design).attention
    weights, rows = run.beliefs[n].mean, run.rows(n)
    # A query that is masked itself weighs all keys alike.
    weights = weights.where(weights.amax(-1, keepdim=True) > weights.amin(-1, keepdim=True), 0)
    by_key = replace(rows, positions=(*rows.positions, sum(map(len, rows.parts)) - 1))
    return by_key.gather(weights).sum(-1, keepdim=True) > 0


def _leading(sketch: Tensor) -> Tensor:
    """Unit directions along which each row of the sketch is widest."""
    directions = []
    for _ in range(heuristics.DEFLATED_DIRECTIONS):
        flat = sketch.flatten(-2).movedim(0, -2)
        direction = (sketch * top_eigenvector(flat @ flat.mT).movedim(-1, 0)[..., None, None]).sum(0)
        directions.append(direction / root(_inner(direction, direction)))
        sketch = sketch - directions[-1] * _inner(directions[-1], sketch)
    return torch.stack(directions)


def _times_covariance(run: Run, directions: Tensor) -> Tensor:
    """Σ q, for the sources before the tail."""
    cotangents, tail = dict(pulled_back(run, _parted(run, directions))), _tail(run.design)
    tangents: dict[int, Tensor] = {}  # all coarse
    for n, linear in run.linear.items():
        given = [tangents[x] for x in run.design.graph.nodes[n].operands]
        tangent = linear.push(*given) if given else coarse(run.beliefs[n].zeros(directions.shape[0]))
        if n not in tail.places and (source := run.sources.get(SourceKey(n, False))) is not None:
            tangent = tangent.addcmul(coarse(cotangents[n]), source.var)
        tangents[n] = tangent
    return _joined(run, {n: fine(tangents[n]) for n in run.design.graph.outputs})


def _deflated(sketch: Tensor, directions: Tensor, responses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The rest of the sketch; exact columns for what is taken out; and those, spread over the sketch's."""
    floor = _LEAST_SHARE * _inner(directions[0], responses[0]).clamp_min(0) + _LEAST_VARIANCE
    factors, mixed = [], torch.zeros_like(sketch)
    for j, direction in enumerate(directions.unbind()):
        response, seen = responses[j], _inner(direction, sketch)
        own = _inner(direction, response).clamp_min(0)
        divisor = own + floor
        sketch = sketch - response * (seen / divisor)
        # With this factor the two parts sum to Σ, whatever the floor.
        factors.append(response * ((own + 2 * floor).sqrt() / divisor))
        responses = responses - factors[-1] * _inner(factors[-1], directions)
        mixed = mixed + factors[-1] * (seen * (seen.square().sum(0) + _LEAST_VARIANCE).rsqrt())
    return sketch, torch.stack(factors), mixed


def _inner(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum((-2, -1), keepdim=True)
