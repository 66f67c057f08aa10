"""The planner's decisions, as data for the rewrite. Nodes are named by their numbers in `Dependence`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from avp_fx.covariance.forward import Treatment


@dataclass(frozen=True)
class Readout:
    """How an output's covariance is obtained."""

    form: Literal["diagonal", "matrix", "sweeps", "columns"]
    independent: tuple[int, ...]


@dataclass(frozen=True)
class Conditioning:
    kind: Literal["none", "quadrature", "masks"] = "none"
    sites: tuple[int, ...] = ()
    count: int = 1
    depth: int = 0
    """For masks: how many drops are placed exactly."""


@dataclass(frozen=True)
class Schedule:
    treatments: tuple[Treatment, ...]
    related: tuple[bool, ...]
    """Whether entries that the step combines may be correlated."""
    breaks: tuple[bool, ...]
    """Whether the diagonal's formula is wrong at the step."""
    readouts: Mapping[int, Readout]
    anchors: tuple[int, ...]
    """Where the sweeps start."""
    tail: tuple[int, ...]
    """The steps below the anchors, which carry the sweeps' covariance on to the outputs."""
    conditioning: Conditioning
    rank: int
    coarse: bool
    """Whether the model is large enough for bfloat16 columns to save time."""
