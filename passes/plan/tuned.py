"""Builds the design of a tuned plan, and finds its nodes again in another capture of the same model."""

import math
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from avp_fx.core.options import Options
from avp_fx.core.private import hint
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
from avp_fx.passes.editing import drop_rate, module_path, origin_name, value
from avp_fx.passes.plan.planner import Decision
from avp_fx.results.tuning import Tuning
from avp_fx.rules.pointwise import curve

# Of the number of positions that a fit pooled over: where it was solved at two lengths, and where at one.
_IF_SPANNED, _IF_NOT_SPANNED = (1 / 3, 4.0), (0.8, 1.25)


def design_for(graph: NoiseGraph, options: Options, recipe: Recipe) -> Design | None:
    """With no constants yet. None if the recipe does not apply."""
    design = Design(graph, replace(options, rank=None))
    wanted: dict[type[Estimator], bool] = {Sweeps: recipe.sweeps, Quadrature: recipe.quadrature}
    wanted |= {LastLayer: True, Deflation: bool(recipe.rank), Sketch: bool(recipe.rank)}
    for kind in filter(wanted.get, ESTIMATORS):
        offers = [] if kind.obstacle(design) else list(kind.offers(design))
        if not offers and kind not in (LastLayer, Deflation):
            return None
        if kind is Sketch:
            *earlier, least = offers[0].estimators
            design = replace(offers[0], estimators=(*earlier, replace(least, rank=recipe.rank)))  # type: ignore[call-arg]
        elif offers:
            design = offers[-1]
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


def graph_marks(facts: Dependence) -> dict[str, Tensor]:
    """By module: checksums of its noise sites' rates, and of its curves and kernels. Sizes play no part."""
    marks: dict[str, set[int]] = {}
    for node, step in zip(facts.nodes, facts.steps, strict=True):
        settings: list[Any] = [x for x in (*node.args, *node.kwargs.values()) if isinstance(x, float | str)]
        if step.kind == "noise":
            settings = [drop_rate(node), step.shared]
        elif step.has_kernel:
            settings = list(node.args[3:])
        elif step.kind == "linear":
            continue
        name = origin_name(node) if node.target is curve else getattr(node.target, "__name__", "")
        marks.setdefault(module_path(node) or "model", set()).add(zlib.crc32(f"{name} {settings}".encode()))
    return {path: torch.tensor(sorted(own), device="cpu") for path, own in marks.items()}


def _pooled(facts: Dependence, design: Design) -> dict[str, Any]:
    """For each fitted sum over positions: how many it sums. That may be symbolic."""
    counts, nodes = {}, design.graph.nodes
    for key, (n, role) in named(facts, design).items():
        if role == "mode gain" and n in fitted(design).pools:
            shape = value(facts.nodes[nodes[n].operands[0]]).shape
            counts[key.rpartition(".")[0]] = math.prod(shape[axis] for axis in facts.steps[n].reads[0].summed)
    return counts


def pooled_ranges(facts: Dependence, design: Design, spans_lengths: bool) -> dict[str, Tensor]:
    """The least and the most positions for which each such sum's constants hold.

    Correlation fades with distance in a way that only samples at another length can show.
    """
    factors = torch.tensor(_IF_SPANNED if spans_lengths else _IF_NOT_SPANNED, device="cpu")
    return {key: (hint(count) * factors).round().long() for key, count in _pooled(facts, design).items()}


def tuned(facts: Dependence, untuned: Decision, tuning: Tuning, others: Iterable[Tensor]) -> Decision:
    """The plan that `tuning` holds; or the untuned one, if it was fitted to something else.

    `others` are the capture's weights that are no parameter or buffer.
    """
    if (recipe := tuning.recipe) is None:
        return untuned
    design = design_for(untuned.design.graph, untuned.design.options, recipe)
    if not untuned.design.options.can_be_tuned:
        why = "it has a cov or a method of its own"
    elif not tuning.has_tensors(others):
        why = "it has other tensors outside the state_dict than net.tune saw"
    elif _listed(graph_marks(facts)) != _listed(tuning.group("graph")):
        why = "it has other rates or layers than net.tune saw"
    elif design is None or not _filled(facts, design, tuning):
        why = "it has other outputs than net.tune saw"
    elif not _is_in_range(facts, design, tuning):
        why = "it pools over far more or fewer positions than net.tune saw"
    else:
        return untuned.replaced(design, "", "the tuned plan does without it")
    return untuned._replace(notes=(*untuned.notes, f"This call is untuned, as {why}."))


def _listed(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: x.tolist() for name, x in tensors.items()}


def _is_in_range(facts: Dependence, design: Design, tuning: Tuning) -> bool:
    """Comparing a symbolic size adds a guard, so a length on the other side gets a capture of its own."""
    ranges = _listed(tuning.group("pooled"))
    return all(ranges[key][0] <= count <= ranges[key][1] for key, count in _pooled(facts, design).items())


def _filled(facts: Dependence, design: Design, tuning: Tuning) -> bool:
    own, names, given = fitted(design), named(facts, design), tuning.group("constants")
    if {key: own.shapes[n][role] for key, (n, role) in names.items()} != {
        k: x.shape for k, x in given.items()
    }:
        return False
    own.constants.update({n: {} for n in own.shapes})
    for key, (n, role) in names.items():
        like = value(facts.nodes[n])
        own.constants[n][role] = given[key].to(like.device, like.dtype)
    return True
