"""The plan as users read it: each noise site, each node's form and the reason, and what is exact."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from avp_fx.passes.editing import is_random, module_path, origin_name, site_name, source_line, value
from avp_fx.passes.propagate import Analysis
from avp_fx.private import hint
from avp_fx.rules.noise import DROP, GAUSSIAN
from avp_fx.tables import Printable, Table


@dataclass(frozen=True)
class NoiseSite:
    name: str
    """Its module's name, which `rates` and `attribute` use too."""
    kind: str
    rate: float | None
    shape: tuple[int, ...]
    source: str


@dataclass(frozen=True)
class NodePlan:
    module: str
    operator: str
    shape: tuple[int, ...]
    form: str
    reason: str
    exact: bool
    """Whether its mean and variance are free of any approximation."""


@dataclass(frozen=True, repr=False)
class Plan(Printable):
    """What a transformed model does. Shapes are those of the call that was captured."""

    sites: tuple[NoiseSite, ...]
    nodes: tuple[NodePlan, ...]
    exact: bool
    """Whether the mean and variance of every output are."""
    cost: float
    """The arithmetic of one call, in forward passes."""
    notes: tuple[str, ...]

    def blocks(self) -> Sequence[str | Table]:
        verdict = "exact" if self.exact else "approximate"
        sites = [
            (s.name, s.kind, "" if s.rate is None else f"{s.rate:.3g}", list(s.shape), s.source)
            for s in self.sites
        ]
        nodes = [
            (n.module, n.operator, list(n.shape), n.form, "exact" if n.exact else "approximate", n.reason)
            for n in self.nodes
        ]
        return [
            f"avp_fx plan: {verdict}, at the arithmetic of about {self.cost:.1f} forward passes",
            *self.notes,
            Table(("noise site", "kind", "rate", "shape", "source"), sites),
            Table(("module", "operator", "shape", "form", "result", "why"), nodes),
        ]


def explain(analysis: Analysis, cost: float, rejected: Mapping[str, str], narrowed: bool) -> Plan:
    facts, schedule = analysis.facts, analysis.schedule
    exact = exactness(analysis)
    forms = _forms(analysis)
    nodes = [
        NodePlan(module_path(node), origin_name(node), _shape(node), *forms[n], exact[n])
        for n, node in enumerate(facts.nodes)
    ]
    sites = [_site(node) for node, step in zip(facts.nodes, facts.steps, strict=True) if step.kind == "noise"]
    notes = [
        f"{name} stays in eval mode, because in train mode {reason}." for name, reason in rejected.items()
    ]
    given = schedule.conditioning
    if given.kind == "quadrature":
        notes.append("The mean is run again on both sides of the direction that moves the output most.")
    elif given.kind == "masks":
        notes.append(
            f"The {given.count} likeliest patterns of a few masks are propagated apart, with their weights."
        )
    if narrowed:
        notes.append("Sketches, sweeps and the variances of large products are computed in bfloat16.")
    endings = [output.ending for output in analysis.outputs if output.ending and output.ending.detached]
    notes += [
        f"The final {kind} is integrated over its logits' Gaussian."
        for kind in dict.fromkeys(e.kind for e in endings)
    ]
    whole = not endings and all(exact[facts.number[o.node]] for o in analysis.outputs if is_random(o.node))
    return Plan(tuple(sites), tuple(nodes), whole, cost, tuple(notes))


def _shape(node: fx.Node) -> tuple[int, ...]:
    return tuple(map(hint, value(node).shape))


def _site(node: fx.Node) -> NoiseSite:
    rate = None
    if node.target == DROP:
        kind = "shared dropout" if node.args[2] else "dropout"
        keep: Any = node.args[1]
        if _is_number(keep):
            rate = round(1 - keep.args[1], 12)
    else:
        kind = "Gaussian" if node.target == GAUSSIAN else "uniform"
    return NoiseSite(
        site_name(node), kind, rate, _shape(node), source_line(node.meta.get("stack_trace") or "")
    )


def _is_number(node: fx.Node) -> bool:
    return str(node.target) == "aten.full.default" and isinstance(node.args[1], float)


def _inherited(analysis: Analysis) -> list[set[str]]:
    """For each node, how the sources in its operands are tracked when they reach it."""
    facts, found = analysis.facts, []
    after: list[set[str]] = []
    for n, (step, how) in enumerate(zip(facts.steps, analysis.schedule.treatments, strict=True)):
        kinds = set().union(*(after[x] for x in facts.operands[n]))
        if n in analysis.schedule.tail and facts.operands[n][0] in analysis.schedule.anchors:
            kinds = {"exact"}
        found.append(kinds if how.columns or not kinds else {"diagonal"})
        held = any(analysis.schedule.treatments[x].defers for x in facts.operands[n])
        adds = (
            held
            or step.kind == "nonlinear"
            or (step.kind == "noise" and (bool(facts.operands[n]) or not how.separate))
        )
        own = {how.fresh} if adds and not how.defers else set()
        after.append(found[n] | own | ({how.noise} if how.separate else set()))
    return found


def exactness(analysis: Analysis) -> list[bool]:
    facts, schedule, inherited = analysis.facts, analysis.schedule, _inherited(analysis)
    # Whether a node's mean and linear sources are right, and whether the variance that it carries is too.
    modelled: list[bool] = []
    carried: list[bool] = []
    for n, step in enumerate(facts.steps):
        operands, tracked = facts.operands[n], inherited[n] <= {"exact"}
        known = all(carried[x] for x in operands)
        if step.kind == "nonlinear":
            apart = all(len(facts.independent_axes(x)) == len(facts.shapes[x]) for x in operands)
            sound = (
                known
                and step.bilinear
                and apart
                and not schedule.related[n]
                and analysis.options.method == "moments"
            )
            spreads = len(facts.independent_axes(n)) < len(facts.shapes[n])
            modelled.append(sound and not spreads)
            carried.append(sound)
            continue
        echoes = any(not facts.is_independent(x, axis) for x in operands for axis in step.shared)
        sound = all(modelled[x] for x in operands)
        modelled.append(sound and (step.kind == "linear" or (known and (tracked or not echoes))))
        swept = n in schedule.tail and operands[0] in schedule.anchors and sound
        carried.append(swept or (known and (not schedule.breaks[n] or (sound and tracked))))
    return [modelled[n] if n in schedule.anchors else carried[n] for n in range(len(carried))]


def _forms(analysis: Analysis) -> list[tuple[str, str]]:
    facts, schedule, inherited = analysis.facts, analysis.schedule, _inherited(analysis)
    swept = facts.upstream(schedule.anchors)
    forms = []
    for n, (step, how) in enumerate(zip(facts.steps, schedule.treatments, strict=True)):
        kinds = inherited[n] | {how.fresh, how.noise}
        readout = schedule.readouts.get(n)
        if n in schedule.anchors:
            count = facts.layouts[n].block()
            form, reason = (
                "full",
                f"a row has {count} entries here, so as many transposed sweeps give its covariance",
            )
        elif readout is not None and readout.form == "matrix":
            form, reason = "diagonal", "its input is independent; W D Wᵀ is worked out on request"
        elif how.subspace and len(facts.independent_axes(n)) < len(facts.shapes[n]):
            form, reason = f"low-rank {schedule.rank}", "a weight's leading directions carry its correlations"
        elif "sketch" in kinds:
            form = f"low-rank {schedule.rank}"
            reason = (
                "the sketch corrects the diagonal's scale"
                if how.rescales
                else "a later step sums correlated entries"
            )
        elif "exact" in kinds:
            form = "full" if "diagonal" not in inherited[n] else "low-rank"
            reason = "each source has columns of its own"
        elif schedule.breaks[n] and n in swept:
            form, reason = "diagonal", "the sweeps account for its correlations"
        elif schedule.breaks[n]:
            form, reason = "diagonal", 'cov="diag" drops its correlations'
        else:
            form, reason = "diagonal", "it sums no correlated entries"
        forms.append((form, f"{reason}; {step.note}" if step.note else reason))
    return forms
