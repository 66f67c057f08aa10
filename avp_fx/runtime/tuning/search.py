"""Tries the recipes that apply, and keeps the best worth for its cost among those that stay sound.

Effort is counted in multiply-adds, never in time, so the same inputs give the same fit.
"""

import copy
import gc
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import chain, cycle, islice, repeat
from typing import Any, NamedTuple

import torch

from avp_fx.core.errors import OptionError
from avp_fx.core.private import pytree
from avp_fx.core.progress import counted
from avp_fx.estimators.fitted import Recipe
from avp_fx.estimators.interface import Design
from avp_fx.passes.analysis.cost import total_work
from avp_fx.passes.pipeline import Compilation, run_passes
from avp_fx.passes.plan.tuned import design_for, fitted
from avp_fx.results.result import Moments
from avp_fx.results.tuning import UNTUNED, Measured
from avp_fx.runtime.capturing_module import capturing
from avp_fx.runtime.runner import Runner
from avp_fx.runtime.tuning import closed_form, effort, refining
from avp_fx.runtime.tuning.closed_form import Targets
from avp_fx.runtime.tuning.examples import Example, Examples
from avp_fx.runtime.tuning.sampled import Teacher, class_axis
from avp_fx.runtime.tuning.scoring import Judged, KeptBack, score

# The cheap ones come first, as a good one spares the trial of the others.
_RECIPES = [Recipe(), Recipe(context=True, modes=True), Recipe(context=True)]
_RECIPES += [Recipe(sweeps=True), Recipe(sweeps=True, quadrature=True)]
_RECIPES += [Recipe(rank=8), Recipe(rank=16)]
# No fitted plan costs less than half of this.
_LEAST_COST_TO_TUNE = 3.5
# Columns are rounded, and a fitted plan mostly is not. A low figure errs toward the untuned plan.
_BFLOAT16_COST = 1 / 3
# Without a context, constants seldom raise the untuned plan's worth by more.
_MOST_GAIN_IN_WORTH = 1.5
# How far a lesson's copies are distorted, in turn; and those that were kept back.
_STRENGTHS, _UNLIKE = (0.3, 1.0, 0.1, 0.6, 0.3), 1.0
# A sum over positions is solved and judged at this many times the length, too.
_LONGEST_STRETCH = 4
# So many rows show the range that a distorted copy stays within.
_MOST_PEERS = 64


class Found(NamedTuple):
    design: Design | None
    """None where the untuned plan stays."""
    measured: dict[str, Measured]
    spans_lengths: bool = False
    """Whether its sums over positions were solved at two lengths."""


class _Lowered:
    """A design as it will run, but that it returns the logits behind any probabilities."""

    def __init__(self, state: Compilation, design: Design) -> None:
        if design is not state.decision.design or any(state.endings):
            state = copy.copy(state)
            state.decision, state.bfloat16 = state.decision.replaced(design, ""), True
            state.endings = [None] * len(state.endings)
            state.dtypes = [torch.promote_types(dtype, torch.float32) for dtype in state.dtypes]
            with capturing():
                run_passes(state, start="rewrite")
        self._state, self._runner, self._runs = state, Runner(state, compiles=False), dict[Any, Any]()
        self._places = [state.prefix.outputs.index(state.facts.nodes[n]) for n in state.facts.outputs]

    def __call__(self, example: Example) -> list[Moments]:
        if (shapes := tuple(x.shape for x in example)) not in self._runs:
            self._runs[shapes] = self._runner.for_sizes(self._state.captured.symbols(example))
        results = pytree.tree_unflatten(self._runs[shapes](*example), self._state.results)
        return [results[place] for place in self._places]

    @property
    def cost(self) -> float:
        nodes, rows = self._state.module.graph.nodes, self._state.facts.row_count
        rounded = total_work(node for node in nodes if node.meta.get("dtype") == torch.bfloat16)
        work = total_work(nodes).per_row(rows) - rounded.arithmetic / rows * (1 - _BFLOAT16_COST)
        return work / self._state.forward.per_row(rows)


class Search:
    def __init__(
        self, state: Compilation, examples: Examples, calls: Sequence[Example], progress: bool
    ) -> None:
        self._state, self._examples, self._progress = state, examples, progress
        self._teacher = Teacher(state, examples)
        self._axes = [class_axis(state, n) for n in state.facts.outputs]
        self._effort = effort.shared_out(state, examples, calls)
        pools = any(node.pools for node in state.untuned.design.graph.nodes)
        self._stretches = (_LONGEST_STRETCH if pools else 2, 1 / 2, 1, 1)

    def _bar(self, items: Iterable[Any], task: str, total: int | None = None) -> Iterable[Any]:
        return counted(items, f"Tuning: {task}", self._progress, total)

    def best(self) -> Found:
        state, untuned = self._state, _Lowered(self._state, self._state.decision.design)
        if state.is_exact or untuned.cost < _LEAST_COST_TO_TUNE or not (designs := dict(self._designs())):
            return Found(None, {})
        baseline = best = self._judged(untuned)
        chosen, measured = None, {UNTUNED: baseline.measured()}
        targets = cache(lambda: self._targets(list(designs.values())))
        for recipe, design in self._bar(designs.items(), "plans"):
            hope = _MOST_GAIN_IN_WORTH * baseline.familiar.moments.worth() / (design.cost * _BFLOAT16_COST)
            if not recipe.context and chosen is not None and hope < best.worth_for_cost():
                continue
            closed_form.solve(state, design, *targets())
            judged = self._judged(self._refined(design) if recipe.context else _Lowered(state, design))
            measured[str(recipe)] = judged.measured()
            gc.collect()  # A graph is a cycle, and this one holds copies of the weights.
            is_best = chosen is None or judged.worth_for_cost() > best.worth_for_cost()
            if is_best and judged.replaces(baseline):
                chosen, best = design, judged
        return Found(chosen, measured, targets()[1] is not None)

    def _designs(self) -> Iterator[tuple[Recipe, Design]]:
        untuned, has_context = self._state.decision.design, False
        for recipe in _RECIPES:
            design = design_for(untuned.graph, untuned.options, recipe)
            if design is None or design.own_cost >= untuned.own_cost:
                continue
            if recipe.context and (has_context or not self._effort.steps or not fitted(design).contexts):
                continue
            has_context |= recipe.context
            yield recipe, design

    def _alike(self, example: Example) -> Example:
        """It, and as many of the other rows as fit with it."""
        alike = (x for x in self._effort.groups if x is not example and self._examples.are_alike(example, x))
        return self._examples.joined([example, *islice(alike, _MOST_PEERS // self._examples.rows(example))])

    def _distorted(self, place: int, strength: float, stretch: float) -> Example:
        group = self._effort.groups[place]
        return self._examples.distorted(group, self._alike(group), strength, stretch)

    @cached_property
    def _kept_back(self) -> tuple[list[KeptBack], list[KeptBack]]:
        """As they were given, and distorted."""
        places, count = self._effort.kept_back, self._effort.judging_samples
        given = [self._effort.groups[place] for place in places]
        unlike = list(
            map(self._distorted, places[:: 1 + (len(places) > 2)], repeat(_UNLIKE), cycle(self._stretches))
        )
        found = [
            KeptBack(example, [self._teacher.outputs(example, count, informs=True) for _ in range(2)], count)
            for example in self._bar([*given, *unlike], "samples to judge by")
        ]
        if any(_has_nan(kept.halves[0]) for kept in found[: len(given)]):
            raise OptionError(
                "The model returns NaN on these inputs, so there is nothing to fit. Leave such rows out."
            )
        return found[: len(given)], [kept for kept in found[len(given) :] if not _has_nan(kept.halves[0])]

    def _judged(self, lowered: _Lowered) -> Judged:
        return Judged(lowered.cost, *(score(lowered, kept, self._axes) for kept in self._kept_back))

    def _targets(self, designs: Sequence[Design]) -> tuple[Targets, Targets | None]:
        first, *others = (self._effort.groups[place] for place in self._effort.taught)
        alike = [x for x in others if self._examples.are_alike(first, x)]
        joined = self._examples.joined([first, *alike])
        stride = math.ceil(self._examples.rows(joined) / self._effort.solving_rows)
        example = self._examples.picked(joined, slice(None, None, stride))
        example = example if self._examples.takes(example) else first

        def sampled(numbers: set[int], example: Example) -> Targets:
            count = self._effort.solving_samples
            return closed_form.targets(self._state, self._teacher, sorted(numbers), example, count)

        given = sampled({n for design in designs for n in fitted(design).shapes}, example)
        pools = {n for design in designs for n in fitted(design).pools}
        longer = self._lengthened(example) if pools else None
        return given, None if longer is None else sampled(pools, longer)

    def _lengthened(self, example: Example) -> Example | None:
        """Fewer rows, of which each holds several of these. None if the model takes no such rows."""
        longer = self._examples.stretched(example, _LONGEST_STRETCH)
        if all(a.shape == b.shape for a, b in zip(longer, example, strict=True)):
            return None
        stride = max(1, min(_LONGEST_STRETCH, self._examples.rows(longer) // 2))
        longer = self._examples.picked(longer, slice(None, None, stride))
        return longer if self._examples.is_valid(longer) else None

    def _refined(self, design: Design) -> _Lowered:
        own, tensors = self._effort, refining.learnt(design, self._examples.rows(self._effort.groups[0]))
        copies = map(self._distorted, cycle(own.taught), cycle(_STRENGTHS), cycle(self._stretches))
        examples = islice(chain((own.groups[place] for place in own.taught), copies), own.lessons)
        lessons = [
            refining.Lesson(example, self._teacher.outputs(example, own.lesson_samples, informs=False))
            for example in self._bar(examples, "samples to learn from", own.lessons)
        ]
        nodes = (fitted(design).shapes.get(n, ()) for n in self._state.facts.outputs)
        axes = [axis if "factors" in shapes else None for axis, shapes in zip(self._axes, nodes, strict=True)]
        lessons = [lesson for lesson in lessons if not _has_nan(lesson.outputs)]
        for x, _ in tensors:
            x.requires_grad_()
        lowered, steps = _Lowered(self._state, design), own.steps

        def error() -> float:
            scores = (score(lowered, kept, self._axes, informs=False) for kept in self._kept_back)
            return math.prod(one.moments.value for one in scores if one.moments.value > 0)

        for _ in self._bar(refining.refine(lowered, tensors, lessons, axes, steps, error), "steps", steps):
            pass
        return lowered


def _has_nan(outputs: Sequence[Any]) -> bool:
    return any(bool(output.mean.isnan().any()) for output in outputs)
