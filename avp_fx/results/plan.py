"""`Plan`: what a transformed model does, and how that is folded to fit on a screen."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import mode
from typing import Any

from avp_fx.core.storage import Stored
from avp_fx.core.tables import Printable, Table

_MOST_SITE_ROWS, _MOST_NODE_ROWS = 8, 16


@dataclass(frozen=True)
class NoiseSite(Stored):
    name: str
    """Its module's name, which `rates` and `attribute` use too."""
    kind: str
    rate: float | None
    shape: tuple[int, ...]
    source: str


@dataclass(frozen=True)
class NodePlan(Stored):
    module: str
    operator: str
    shape: tuple[int, ...]
    form: str
    reason: str
    exact: bool
    """Whether its mean and variance are free of any approximation."""


@dataclass(frozen=True)
class EstimatorPlan(Stored):
    name: str
    cost: float | None
    """The planner's estimate, in forward passes. None if the plan does without it."""
    exact: bool | None
    reason: str


@dataclass(frozen=True, repr=False)
class Plan(Printable, Stored):
    """What a transformed model does. Shapes are those of the call that was captured."""

    sites: tuple[NoiseSite, ...]
    nodes: tuple[NodePlan, ...]
    exact: bool
    """Whether the mean and variance of every output are."""
    cost: float
    """The work of one call, in forward passes."""
    notes: tuple[str, ...]
    estimators: tuple[EstimatorPlan, ...] = ()

    def blocks(self) -> Sequence[str | Table]:
        estimators = [(e.name, *_outcome(e), e.reason) for e in self.estimators]
        sites = _folded(self.sites, [site.name for site in self.sites], _site_row, _MOST_SITE_ROWS)
        nodes = _folded(self.nodes, [node.module for node in self.nodes], _node_row, _MOST_NODE_ROWS)
        return [
            f"avp_fx plan: {_verdict(self.exact)}, at the work of about {self.cost:.1f} forward passes",
            *self.notes,
            Table(("estimator", "passes", "result", "why"), estimators),
            Table(("noise site", "count", "kind", "rate", "source"), sites),
            Table(("module", "nodes", "form", "result", "why"), nodes),
        ]


def _verdict(exact: bool | None) -> str:
    return "exact" if exact else "approximate"


def _outcome(estimator: EstimatorPlan) -> tuple[str, str]:
    return ("unused", "") if estimator.cost is None else (f"{estimator.cost:.1f}", _verdict(estimator.exact))


def _site_row(name: str, sites: Sequence[NoiseSite]) -> tuple[Any, ...]:
    rates = _listed((f"{site.rate:.3g}" for site in sites if site.rate is not None), 12)
    lines = _listed((match[0] for site in sites if (match := re.search(r"[^/\\]+?:\d+", site.source))), 28)
    return _shortened(name, 42), len(sites), _listed((site.kind for site in sites), 23), rates, lines


def _node_row(name: str, nodes: Sequence[NodePlan]) -> tuple[Any, ...]:
    what = _listed([nodes[0].operator], 12) if len(nodes) == 1 else len(nodes)
    form, reason = mode((node.form, node.reason.partition(";")[0]) for node in nodes)
    return _shortened(name or "model", 38), what, form, _verdict(all(node.exact for node in nodes)), reason


def _shortened(path: str, width: int) -> str:
    return path if len(path) <= width else f"…{path[1 - width :]}"


def _listed(words: Iterable[str], width: int) -> str:
    text = ", ".join(dict.fromkeys(words))
    return text if len(text) <= width else f"{text[: width - 1]}…"


def _folded(items: Sequence[Any], paths: Sequence[str], row: Callable[..., Any], most: int) -> list[Any]:
    """A row for each item; or, if that is too many, for modules whose paths differ only in their numbers."""
    groups: dict[Any, list[int]] = {place: [place] for place in range(len(items))}
    parts = [path.split(".") for path in paths]
    depth = max(map(len, parts), default=0)
    shown = depth
    while len(groups) > most:
        groups, shown, depth = {}, depth, depth - 1
        for place, path in enumerate(parts):
            groups.setdefault(re.sub(r"\d+", "*", ".".join(path[:shown])), []).append(place)
    rows = []
    for pattern, places in groups.items():
        names = {".".join(parts[place][:shown]) for place in places}
        rows.append(row(names.pop() if len(names) == 1 else pattern, [items[place] for place in places]))
    return rows
