"""Builds the design of a tuned plan, and finds its nodes again in another capture of the same model."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from avp_fx.core.options import Options
from avp_fx.estimators import ESTIMATORS
from avp_fx.estimators.deflation import Deflation
from avp_fx.estimators.diagonal import Diagonal
from avp_fx.estimators.fitted import Fitted, Recipe
from avp_fx.estimators.graph import NoiseGraph
from avp_fx.estimators.interface import Design, Estimator
from avp_fx.estimators.last_layer import LastLayer
from avp_fx.estimators.quadrature import Quadrature
from avp_fx.estimators.sketch import Sketch
from avp_fx.estimators.sweeps import Sweeps
from avp_fx.passes.analysis.dependence import Dependence
from avp_fx.passes.editing import drop_rate, module_path, site_name, value
from avp_fx.passes.plan.planner import Decision
from avp_fx.results.tuning import Tuning


def design_for(graph: NoiseGraph, options: Options, recipe: Recipe) -> Design | None:
    """With no constants yet. None if the recipe does not apply."""
    design = Design(graph, replace(options, rank=recipe.rank or None))
    wanted: dict[type[Estimator], bool] = {Sweeps: recipe.sweeps, Quadrature: recipe.quadrature}
    wanted |= {LastLayer: True, Deflation: bool(recipe.rank), Sketch: bool(recipe.rank)}
    for kind in filter(wanted.get, ESTIMATORS):
        offers = [] if kind.obstacle(design) else list(kind.offers(design))
        if not offers and kind not in (LastLayer, Deflation):
            return None
        design = offers[-1] if offers else design
    design = next(Diagonal.offers(next(Fitted.offers(design, recipe))))
    own = fitted(design)
    if not own.shapes or (recipe.sweeps and not design.targets_suffice):
        return None
    if recipe.modes and not any(graph.nodes[n].convolves for n in own.with_modes):
        return None
    return design if all(_keeps_classes(graph, n) for n in own.outputs) else None


def fitted(design: Design) -> Fitted:
    return next(estimator for estimator in design.estimators if isinstance(estimator, Fitted))


def _keeps_classes(graph: NoiseGraph, n: int) -> bool:
    """Constants correlate features alone. An output with none may have a softmax over its tokens."""
    node = graph.nodes[n]
    return bool(node.features or node.pooling.positions) or not node.correlated_axes


def named(facts: Dependence, design: Design) -> dict[str, tuple[int, str]]:
    """Each constant's node and role, by a name that holds at any size: its module, and its place there."""
    counts, found = Counter[str](), dict[str, tuple[int, str]]()
    for n, shapes in fitted(design).shapes.items():
        path = module_path(facts.nodes[n]) or "model"
        found |= {f"{path}.{counts[path]}.{role.replace(' ', '_')}": (n, role) for role in shapes}
        counts[path] += 1
    return found


def site_rates(facts: Dependence) -> dict[str, Tensor]:
    """By module: the rate of each noise site there, or 0 where it has no plain one."""
    rates: dict[str, list[float]] = {}
    for node, step in zip(facts.nodes, facts.steps, strict=True):
        if step.kind == "noise":
            rates.setdefault(site_name(node), []).append(drop_rate(node) or 0)
    return {name: torch.tensor(own, dtype=torch.float32, device="cpu") for name, own in rates.items()}


def tuned(facts: Dependence, untuned: Decision, tuning: Tuning, others: Iterable[Tensor]) -> Decision:
    """The plan that `tuning` holds; or the untuned one, if it was fitted to another graph.

    `others` are the capture's weights that are no parameter or buffer.
    """
    if (recipe := tuning.recipe) is None:
        return untuned
    design, rates = design_for(untuned.design.graph, untuned.design.options, recipe), site_rates(facts)
    why = ""
    if {k: x.tolist() for k, x in rates.items()} != {k: x.tolist() for k, x in tuning.rates.items()}:
        why = "other noise sites or rates"
    elif not tuning.has_tensors(others):
        why = "other tensors outside the state_dict"
    elif design is None or not _filled(facts, design, tuning):
        why = "other layers or outputs"
    if why or design is None:
        note = f"This call is untuned, as it has {why} than net.tune saw. Tune it again on such calls."
        return untuned._replace(notes=(*untuned.notes, note))
    return untuned.replaced(design, "", "the tuned plan does without it")


def _filled(facts: Dependence, design: Design, tuning: Tuning) -> bool:
    own, names, given = fitted(design), named(facts, design), tuning.constants
    if {key: own.shapes[n][role] for key, (n, role) in names.items()} != {
        k: x.shape for k, x in given.items()
    }:
        return False
    own.constants.update({n: {} for n in own.shapes})
    for key, (n, role) in names.items():
        like = value(facts.nodes[n])
        own.constants[n][role] = given[key].to(like.device, like.dtype)
    return True
