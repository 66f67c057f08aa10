"""Runs a schedule on tensors. The rewrite traces one such run into a graph."""

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from avp_fx import private
from avp_fx.covariance import cases, quadrature, stored, sweeps
from avp_fx.covariance.belief import Belief
from avp_fx.covariance.cases import Cases, Site
from avp_fx.covariance.forward import Forward
from avp_fx.covariance.linearization import Linearization
from avp_fx.covariance.numerics import cholesky, diagonal_of, widened
from avp_fx.covariance.rows import Rows
from avp_fx.options import Options
from avp_fx.passes.dependence import Dependence, shape_of
from avp_fx.passes.editing import is_random, value
from avp_fx.passes.outputs import Output
from avp_fx.passes.prefix import Prefix
from avp_fx.passes.schedule import Schedule
from avp_fx.passes.steps import applied
from avp_fx.result import Link, Moments
from avp_fx.rules.step import Random


@dataclass
class _Pass:
    forward: Forward
    beliefs: dict[int, Belief] = field(default_factory=dict)
    linear: dict[int, Linearization] = field(default_factory=dict)


@dataclass(frozen=True)
class Analysis:
    """All that the earlier passes found out about one capture."""

    prefix: Prefix
    facts: Dependence
    schedule: Schedule
    options: Options
    outputs: Sequence[Output]


class Propagation:
    def __init__(self, analysis: Analysis, fixed: Sequence[Any], muted: Container[int] = ()) -> None:
        """`fixed` is what the prefix returned. The `muted` sites are replaced by their means."""
        prefix = analysis.prefix
        self.facts, self.schedule, self.options = analysis.facts, analysis.schedule, analysis.options
        self.outputs, self.muted = analysis.outputs, muted
        self.env = dict(zip(prefix.nodes, fixed, strict=False))
        self.symbols = dict(zip(prefix.symbols, fixed[len(prefix.nodes) :], strict=True))
        self.rows = cache(self._rows)

    def results(self) -> list[Moments | Tensor]:
        """One for each output of the graph: `Moments` if it is floating-point."""
        schedule = self.schedule
        body = [n for n in range(len(self.facts.nodes)) if n not in schedule.tail]
        main = self._forward(body, self._cases(body))
        found = {
            n: self._read(n, main)
            for n, readout in schedule.readouts.items()
            if readout.form != "sweeps" and n in body
        }
        if schedule.anchors:
            found |= self._swept(main)
        return [self._result(output, found) for output in self.outputs]

    def _fixed(self, node: fx.Node) -> Any:
        if node in self.env:
            return widened(self.env[node]) if isinstance(self.env[node], Tensor) else self.env[node]
        if not isinstance(example := value(node), Tensor):
            return private.evaluate(private.expression(example), self.symbols)
        # A random node, of which only the shape is read.
        shape = [private.evaluate(size, self.symbols) for size in shape_of(node)]
        return torch.empty((), dtype=example.dtype, device=example.device).expand(shape)

    def _rows(self, number: int) -> Rows:
        layout = self.facts.layouts[number]
        parts = tuple(tuple(private.evaluate(size, self.symbols) for size in sizes) for sizes in layout.parts)
        return Rows(parts, layout.positions)

    def _forward(
        self,
        numbers: Iterable[int],
        given: Cases,
        start: _Pass | None = None,
    ) -> _Pass:
        run = start or _Pass(Forward(self.schedule.rank, given))
        for number in numbers:
            linear = given.conditioned(number, self._linearized(number, run.beliefs), self.rows(number))
            operands = [run.beliefs[x] for x in self.facts.operands[number]]
            run.linear[number] = linear
            run.beliefs[number] = run.forward.advance(
                number, linear, operands, self.schedule.treatments[number], self.rows(number)
            )
        return run

    def _linearized(self, number: int, beliefs: Mapping[int, Belief]) -> Linearization:
        bound, first_order = self.facts.bound[number], self.options.method == "taylor"
        related = self.schedule.related[number] and self.options.cov != "diag"

        def load(node: fx.Node) -> Any:
            if node not in bound.operands:
                return self._fixed(node)
            x = self.facts.number[node]
            return Random(
                beliefs[x].mean.shape[1:],
                beliefs[x],
                related,
                self.schedule.treatments[x].pooling,
                first_order,
            )

        step = applied(bound.rule, bound.call, load, silenced=self.facts.site_of(number) in self.muted)
        linear = step.linearize()
        if number in self.muted and linear.noise is not None:
            return replace(linear, noise=linear.noise * 0)
        return replace(linear, fresh=None) if first_order and step.kind == "nonlinear" else linear

    def _cases(self, body: Sequence[int]) -> Cases:
        wanted = self.schedule.conditioning
        if wanted.kind != "masks":
            return Cases()
        # Only the sites' rates and shapes are read, so the rest of this pass is pruned.
        scout = self._forward([n for n in body if n <= max(wanted.sites)], Cases())
        return cases.over_masks(wanted.depth, self._sites(scout))

    def _sites(self, run: _Pass) -> dict[int, Site]:
        return {n: Site(run.forward.noise[n], run.linear[n].gain) for n in self.schedule.conditioning.sites}

    def _anchor_means(self, beliefs: Mapping[int, Belief]) -> Tensor:
        return torch.cat([self.rows(n).gather(beliefs[n].mean) for n in self.schedule.anchors], -1)

    def _anchor_moments(self, run: _Pass) -> tuple[Tensor, Tensor]:
        tape = {n: sweeps.Record(x.push, self.facts.operands[n], x.mean) for n, x in run.linear.items()}
        cotangents = dict(sweeps.cotangents(tape, {n: self.rows(n) for n in self.schedule.anchors}))
        means = self._anchor_means(run.beliefs)
        gram, sensitivities = sweeps.covariance(cotangents.items(), run.forward)
        if self.schedule.conditioning.kind != "quadrature":
            return run.forward.cases.combined(means, gram)
        rule = quadrature.along_dominant(self._sites(run), sensitivities, gram, run.forward)
        sides: dict[int, Belief] = {}
        for n, belief in run.beliefs.items():
            linear = rule.sides.conditioned(n, self._linearized(n, sides), self.rows(n))
            sides[n] = rule.given(belief, linear.mean, self.schedule.treatments[n], self.rows(n))
            if self.facts.steps[n].kind == "nonlinear" and (fresh := run.linear[n].fresh) is not None:
                operands = [(run.beliefs[x], sides[x]) for x in self.facts.operands[n]]
                gram = gram - quadrature.counted_twice(fresh, operands, cotangents[n], self.rows(n))
        return rule.combined(means, gram, self._anchor_means(sides))

    def _swept(self, run: _Pass) -> dict[int, Moments]:
        anchors, (mean, gram) = self.schedule.anchors, self._anchor_moments(run)
        found, start = {}, 0
        for n in anchors:
            rows = self.rows(n)
            own = slice(start, start + math.prod(rows.block))
            start, block, centre = own.stop, gram[..., own, own], rows.scatter(mean[..., own])
            if n in self.schedule.readouts:
                var = rows.scatter(diagonal_of(block)).clamp_min(0)
                found[n] = Moments.trusted(centre, var, stored.from_gram(block, rows))
            if below := [m for m in self.schedule.tail if self._anchor_of(m) == n]:
                factor = rows.scatter(cholesky(block))[:, None]
                start_from = _Pass(Forward(0, Cases(), factor.shape[0]), {n: Belief(centre[None], factor)})
                tail = self._forward(below, Cases(), start_from)
                found |= {m: self._read(m, tail) for m in below if m in self.schedule.readouts}
        return found

    def _anchor_of(self, number: int) -> int:
        while number in self.schedule.tail:
            (number,) = self.facts.operands[number]
        return number

    def _read(self, number: int, run: _Pass) -> Moments:
        readout, belief, correlation = self.schedule.readouts[number], run.beliefs[number], None
        if readout.form == "columns":
            correlation = stored.from_columns(belief, readout.independent)
        elif readout.form == "matrix" and (matrix := run.linear[number].matrix) is not None:
            (operand,), (reads,) = self.facts.operands[number], self.facts.steps[number].reads
            axis = belief.mean.ndim - 1 + min(reads.summed)
            correlation = stored.from_matrix(matrix, run.beliefs[operand].var[0], axis, readout.independent)
        return Moments.trusted(belief.mean[0], belief.var[0], correlation)

    def _result(self, output: Output, found: Mapping[int, Moments]) -> Moments | Tensor:
        if not is_random(output.node):
            return Moments.of(self.env[output.node])
        result, ending = found[self.facts.number[output.node]], output.ending
        if ending is not None:
            result = (
                result.linked(ending.kind, ending.dim)
                if ending.detached
                else result.marked(Link(ending.kind, ending.dim))
            )
        return result.to(output.dtype)
