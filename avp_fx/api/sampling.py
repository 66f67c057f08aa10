"""`stochastic` and `monte_carlo`: one sample, and the results of `transform` by sampling."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from avp_fx.core.options import Select, require_count
from avp_fx.passes.capture.export import Call, Captured
from avp_fx.passes.capture.modes import Modes
from avp_fx.runtime.capturing_module import CapturingModule
from avp_fx.runtime.noisy_view import Stochastic, require_module
from avp_fx.runtime.sampler import Sampler


class MonteCarlo(CapturingModule):
    def __init__(self, model: nn.Module, samples: int, stratified: bool, shows: bool, *settings: Any) -> None:
        super().__init__(model, *settings)
        require_count("samples", samples, least=2)
        self.samples, self.stratified, self.shows = samples, stratified, shows

    def build(self, captured: Captured, call: Call, modes: Modes, compiles: bool | None) -> Sampler:
        return Sampler(captured, self.samples, self.stratified, compiles, self.shows)


def monte_carlo(
    model: nn.Module,
    samples: int = 100,
    *,
    stratified: bool = True,
    compile: bool | None = None,
    select: Select = None,
    rates: Mapping[str, float] | None = None,
    progress: bool = False,
) -> MonteCarlo:
    """A module with the output of `transform`, from `samples` runs of `model` with its noise on.

    What comes before the first noise runs once, and the samples stream through in bounded memory.
    With `stratified`, each entry of each mask is dropped in its fair share of the runs (a Latin
    hypercube), which is worth about twice as many independent samples.
    """
    return MonteCarlo(model, samples, stratified, progress, compile, select, rates)


def stochastic(model: nn.Module, *, modes: Mapping[type, bool] | None = None) -> Stochastic:
    """A view of `model` in which each call is one Monte-Carlo sample, whatever mode `model` is in.

    `modes` sets the train flag of whole classes, where the automatic choice is not the one you want.
    """
    require_module(model)
    inherited = model.overrides if isinstance(model, Stochastic) else {}
    return Stochastic(model.model if isinstance(model, Stochastic) else model, {**inherited, **(modes or {})})
