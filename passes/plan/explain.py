"""Puts what the estimators say of themselves into the `Plan` that users read, and works out what is exact."""

from collections.abc import Sequence

from torch import fx

from avp_fx.core.private import hint
from avp_fx.estimators.demand import SourceKey
from avp_fx.estimators.interface import Design
from avp_fx.passes.analysis.dependence import Dependence
from avp_fx.passes.editing import drop_rate, module_path, origin_name, site_name, source_line, value
from avp_fx.passes.plan.planner import Decision
from avp_fx.results.plan import EstimatorPlan, NodePlan, NoiseSite, Plan
from avp_fx.rules.noise import DROP, GAUSSIAN


def explain(facts: Dependence, decision: Decision, cost: float, exact: bool, notes: Sequence[str]) -> Plan:
    design, nodes, sites = decision.design, [], []
    for n, (node, step, sound) in enumerate(zip(facts.nodes, facts.steps, exactness(design), strict=True)):
        form, reason = next(filter(None, (estimator.form(design, n) for estimator in design.estimators)))
        reason += f"; {step.note}" * bool(step.note)
        nodes.append(NodePlan(module_path(node), origin_name(node), _shape(node), form, reason, sound))
        sites += [_site(node)] if step.kind == "noise" else []
    remarks = {f"{node.operator}: {s.note}.": 0 for node, s in zip(nodes, facts.steps, strict=True) if s.note}
    costs = {e: e.work(design) / design.graph.forward_work for e in design.estimators}
    estimators = [EstimatorPlan(e.name, costs[e], e.is_exact(design), e.reason(design)) for e in costs]
    estimators += [EstimatorPlan(name, None, None, reason) for name, reason in decision.left_out.items()]
    if exact and not has_exact_covariance(design):
        exact, notes = False, [*notes, "The means and variances are exact, and the correlations are not."]
    return Plan(tuple(sites), tuple(nodes), exact, cost, (*notes, *remarks), tuple(estimators))


def _shape(node: fx.Node) -> tuple[int, ...]:
    return tuple(map(hint, value(node).shape))


def _site(node: fx.Node) -> NoiseSite:
    kind = "Gaussian" if node.target == GAUSSIAN else "uniform"
    if node.target == DROP:
        kind = "shared dropout" if node.args[2] else "dropout"
    line = source_line(node.meta.get("stack_trace") or "")
    return NoiseSite(site_name(node), kind, drop_rate(node), _shape(node), line)


def exactness(design: Design) -> list[bool]:
    """For each node, whether its mean and variance are free of any approximation."""
    modelled, carried = _soundness(design)
    for n in design.demand.layer_outputs:
        head = design.graph.heads[n]
        sound = bool(head.before) or carried[design.graph.nodes[head.layer].operands[0]]
        inner = {*head.before, head.layer, *head.after}.difference(design.graph.outputs)
        for x in inner | {n}:
            carried[x] = sound
    return [modelled[n] if n in design.targets else carried[n] for n in range(len(carried))]


def has_exact_covariance(design: Design) -> bool:
    """Given exact variances, whether each correlation that the outputs track is exact too."""
    correlated = {n for n in design.graph.outputs if design.graph.nodes[n].correlated_axes}
    if design.diagonal_only:
        return not any(design.graph.nodes[n].size for n in correlated)
    modelled, carried = _soundness(design)[0], correlated & design.demand.column_outputs - set(design.tail)
    return all(modelled[n] and all(e.is_exact(design) for e in design.present(n)) for n in carried)


def _soundness(design: Design) -> tuple[list[bool], list[bool]]:
    """Whether each node's mean and linear sources are right, and whether the variance that it carries is."""
    nodes = design.graph.nodes
    exact = {estimator for estimator in design.estimators if estimator.is_exact(design)}
    modelled: list[bool] = []
    carried: list[bool] = []
    for n, node in enumerate(nodes):
        known, sound = (all(facts[x] for x in node.operands) for facts in (carried, modelled))
        if n in design.fixed or n in design.demand.certain:
            enumerated = n not in design.fixed or design.trackers[SourceKey(n, True)] in exact
            carried.append(known and enumerated)
            modelled.append(sound and enumerated)
            continue
        if node.kind == "nonlinear":
            apart = not node.combines_correlated and all(not nodes[x].correlated_axes for x in node.operands)
            carried.append(known and node.bilinear and apart and design.matches_moments)
            modelled.append(carried[n] and not node.correlated_axes)
            continue
        tracked = design.arriving[n] <= exact
        noise_is_right = known and (tracked or not node.masks_correlated)
        modelled.append(sound and (node.kind == "linear" or noise_is_right))
        restarts = sound and n in design.tail and node.operands[0] in design.targets
        carried.append(restarts or (known and (not node.breaks_diagonal or (sound and tracked))))
    return modelled, carried
