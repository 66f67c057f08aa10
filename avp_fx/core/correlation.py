"""The correlation between the entries of a result, in whichever form the plan produced it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Literal

import torch
from torch import Tensor

from avp_fx.core.errors import UntrackedAxisError
from avp_fx.core.numerics import cholesky, root, with_columns
from avp_fx.core.private import hint, register_container
from avp_fx.core.probes import normal_points
from avp_fx.core.rows import Rows

Kind = Literal["factor", "gram", "sketch", "samples"]
_RELATIVE = "sketch", "samples"
_ELEMENTS_AT_ONCE = 2**20


@dataclass(frozen=True)
class Correlation:
    """The off-diagonal part of a covariance. The variance that it leaves over is independent.

    `columns` is (count, *shape), or broadcasts to it. By `kind`:
    "factor": the outer products of the columns, each times its `scales`, sum to the covariance;
    "sketch": they do so once each entry's row is scaled to the entry's variance;
    "samples": the same, and they are centred draws, which stand in for the Gaussian;
    "gram": column k is the covariance of each entry with the k-th entry of its block.
    """

    columns: Tensor
    scales: Tensor | None = None
    gain: Tensor | None = None
    """Multiplies each entry's deviation."""
    labels: Tensor | None = None
    """Once indexed, (3, *shape): each entry's identity, its block, and its place on untracked axes."""
    kind: Kind = "factor"
    independent: tuple[int, ...] = ()
    """Axes along which entries are independent, although they use the same columns."""
    untracked: tuple[int, ...] = ()

    @property
    def is_thin(self) -> bool:
        """Whether a few normal variables make up all of the deviation."""
        return self.kind != "factor" and len(self.columns) <= 10

    def fourth_moment(self, var: Tensor) -> Tensor:
        if self.kind != "samples":
            return 3 * var.square()
        return self.as_factor(var).columns.pow(4).sum(0) * len(self.columns)

    def as_factor(self, var: Tensor) -> "Correlation":
        if self.kind == "factor":
            return self
        if self.kind in _RELATIVE:
            columns = self.columns * (root(var) / root(self.columns.square().sum(0)))
        else:
            rows = Rows(tuple((size,) for size in var.shape), self.independent)
            columns = rows.scatter(cholesky(rows.gather(self.columns).movedim(0, -1)))
        return replace(self, columns=columns, kind="factor")

    def indexed(self, index: Any, var: Tensor) -> "Correlation":
        def pick(stack: Tensor) -> Tensor:
            where = (*index, slice(None)) if isinstance(index, tuple) else (index, slice(None))
            return stack.expand(len(stack), *var.shape).movedim(0, -1)[where].movedim(-1, 0)

        whole = self if self.kind in _RELATIVE else self.as_factor(var)
        scales = None if whole.scales is None else pick(whole.scales)
        gain = None if whole.gain is None else whole.gain[index]
        return Correlation(pick(whole.columns), scales, gain, pick(self._labels(var)), whole.kind)

    def times(self, gain: Tensor) -> "Correlation":
        """After a positive gain on each entry."""
        total = gain if self.gain is None else gain * self.gain
        return self if self.kind in _RELATIVE else replace(self, gain=total)

    def matrix(self, var: Tensor, dim: int) -> Tensor:
        """(..., n, n) for the n entries along `dim`."""
        same_entry, same_block = self._relations(var, dim)
        one_block = len(self.independent) == var.ndim - 1 and dim not in self.independent
        if self.kind == "gram" and self.gain is None and one_block:
            return self.columns.movedim(0, -1).movedim(dim, -2)
        factor = self.as_factor(var)._scaled().expand(-1, *var.shape).movedim(0, -1).movedim(dim, -2)
        between = (factor @ factor.mT) * same_block
        return torch.where(same_entry, var.movedim(dim, -1)[..., None], between)

    def deviations(self, var: Tensor, dim: int, count: int) -> Iterator[Tensor]:
        """Cubature points of the centred Gaussian, right along `dim`, a few (points, *shape) at a time."""
        if self.kind == "samples":
            yield from _batches(self.as_factor(var).columns * len(self.columns) ** 0.5, var)
            return
        if dim in self.independent:
            yield from independent_deviations(var, dim, count)
            return
        if self.labels is not None or dim in self.untracked:
            same_entry, same_block = self._relations(var, dim)
            if not bool(same_block.all()) or bool((same_entry.sum(-1) > 1).any()):
                columns = cholesky(self.matrix(var, dim)).movedim(-1, dim + 1)
                yield from Correlation(columns).deviations(var, dim, count)
                return
        whole = self.as_factor(var)
        width, entries = whole.columns.shape[0], 0 if self.kind != "factor" else var.shape[dim]
        respond, rest = whole._responder(), root(whole._rest(var)) if entries else None
        for points in _batches(normal_points(count, width + entries, var), var):
            deviation = respond(points[:, :width].reshape(-1, width, *[1] * var.ndim))
            yield deviation if rest is None else deviation.addcmul(_along(points[:, width:], dim, var), rest)

    def draws(self, var: Tensor, count: int) -> Tensor:
        """(count, *shape) random deviations with every tracked correlation."""
        whole = self.as_factor(var)
        entry, block, place = (x.unique(return_inverse=True)[1] for x in self._labels(var, expand=False))
        if bool(place.any()):
            raise _untracked()
        latent = var.new_empty(count, len(whole.columns), int(block.max()) + 1).normal_()
        own = torch.randn(count, var.numel(), dtype=var.dtype, device=var.device)[:, entry]
        return whole._responder()(latent[:, :, block]) + own * root(whole._rest(var))

    def _scaled(self) -> Tensor:
        scaled = self.columns if self.scales is None else self.columns * root(self.scales)
        return scaled if self.gain is None else scaled * self.gain

    def _responder(self) -> Callable[[Tensor], Tensor]:
        """From values (points, count, …) of the columns' variables to deviations."""
        factors = [self.columns] if self.scales is None else [self.columns, root(self.scales)]
        # The points are multiplied into the columns, unless those are long.
        *small, large = factors if self.scales is None or self.columns[0].numel() <= 64 else factors[::-1]

        def respond(latent: Tensor) -> Tensor:
            response = torch.einsum("pr...,r...->p...", latent * small[0] if small else latent, large)
            return response if self.gain is None else response * self.gain

        return respond

    def _rest(self, var: Tensor) -> Tensor:
        squares = self.columns.square()
        scales = self.scales
        explained = squares.sum(0) if scales is None else torch.einsum("r...,r...->...", squares, scales)
        return (var - (explained if self.gain is None else explained * self.gain.square())).clamp_min(0)

    def _labels(self, var: Tensor, expand: bool = True) -> Any:
        if self.labels is not None:
            return self.labels
        labels = [_numbered(var, axes) for axes in (tuple(range(var.ndim)), self.independent, self.untracked)]
        return torch.stack(torch.broadcast_tensors(*labels)) if expand else labels

    def _relations(self, var: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """For pairs of entries along `dim`: whether they are one entry, and whether they share a block."""
        if self.labels is None:
            if dim in self.untracked:
                raise _untracked()
            eye = torch.eye(var.shape[dim], dtype=torch.bool, device=var.device)
            return eye, eye if dim in self.independent else eye.new_ones(())
        entry, block, place = (x[..., None] == x[..., None, :] for x in self.labels.movedim(dim + 1, -1))
        if bool((block & ~place).any()):
            raise _untracked()
        return entry, block


Estimate = tuple[Tensor, Tensor, Correlation | None]
"""A mean, a variance, and their correlation."""


def _flatten(correlation: Correlation) -> tuple[list[Tensor], tuple[Any, ...]]:
    tensors = {name: value for name, value in vars(correlation).items() if isinstance(value, Tensor)}
    context = tuple(tensors), correlation.kind, correlation.independent, correlation.untracked
    return list(tensors.values()), context


def _unflatten(tensors: Any, context: Any) -> Correlation:
    names, kind, independent, untracked = context
    named = dict(zip(names, tensors, strict=True))
    return Correlation(**named, kind=kind, independent=tuple(independent), untracked=tuple(untracked))


register_container(Correlation, _flatten, _unflatten)


def from_gram(gram: Tensor, rows: Rows) -> Correlation:
    return Correlation(rows.scatter(gram.movedim(-1, 0)), kind="gram", independent=rows.positions)


def from_matrix(matrix: Tensor, operand_var: Tensor, axis: int, independent: tuple[int, ...]) -> Correlation:
    """W D Wᵀ along `axis`, left unevaluated: it costs nothing until someone asks."""
    ndim = operand_var.ndim
    columns = matrix.mT.clone().reshape(matrix.shape[1], *[1] * axis, len(matrix), *[1] * (ndim - axis - 1))
    untracked = tuple(other for other in range(ndim) if other != axis and other not in independent)
    scales = operand_var.movedim(axis, 0).unsqueeze(axis + 1)
    return Correlation(columns, scales, independent=independent, untracked=untracked)


def uncorrelated(var: Tensor) -> Correlation:
    return Correlation(var.new_zeros(1, *[1] * var.ndim), independent=tuple(range(var.ndim)))


def joined(parts: Sequence[Correlation], variances: Sequence[Tensor]) -> Correlation:
    """Of separate calls, along the first axis."""
    first, shapes = parts[0], [var.shape for var in variances]

    def cat(stacks: Sequence[Any]) -> Tensor:
        return torch.cat([x.expand(len(x), *shape) for x, shape in zip(stacks, shapes, strict=True)], 1)

    if first.kind == "samples":
        count = min(len(part.columns) for part in parts)
        return Correlation(cat([part.columns[:count] for part in parts]), kind="samples")
    alike = len({(p.kind, p.independent, p.untracked, len(p.columns), p.scales is None) for p in parts}) == 1
    if alike and 0 in first.independent and first.labels is None:
        gain = None if first.gain is None else torch.cat([part.gain for part in parts])  # type: ignore[misc]
        if first.scales is None:
            return replace(first, columns=cat([part.columns for part in parts]), gain=gain)
        return replace(first, scales=torch.cat([part.scales for part in parts], 1), gain=gain)  # type: ignore[misc]
    factors = [part.as_factor(var)._scaled() for part, var in zip(parts, variances, strict=True)]
    count = max(map(len, factors))
    labels = [part._labels(var) for part, var in zip(parts, variances, strict=True)]
    starts = accumulate((int(own.max()) + 1 for own in labels), initial=0)
    labels = [torch.cat([own[:2] + start, own[2:]]) for own, start in zip(labels, starts, strict=False)]
    return Correlation(cat([with_columns(x, count) for x in factors]), labels=cat(labels))


def independent_deviations(var: Tensor, dim: int, count: int) -> Iterator[Tensor]:
    std = root(var)
    for points in _batches(normal_points(count, var.shape[dim], var), var):
        yield _along(points, dim, var) * std


def _along(points: Tensor, dim: int, var: Tensor) -> Tensor:
    return points.reshape(len(points), *[1] * dim, -1, *[1] * (var.ndim - dim - 1))


def _batches(points: Tensor, var: Tensor) -> tuple[Tensor, ...]:
    if torch.compiler.is_compiling():  # the split must not depend on a symbolic batch
        return points.split(64)
    return points.split(max(1, _ELEMENTS_AT_ONCE // max(1, hint(var.numel()))))


def _numbered(var: Tensor, axes: tuple[int, ...]) -> Tensor:
    shape = [size if axis in axes else 1 for axis, size in enumerate(var.shape)]
    return torch.arange(math.prod(shape), device=var.device).reshape(shape)


def _untracked() -> UntrackedAxisError:
    return UntrackedAxisError(
        "The entries asked for are correlated, and the plan kept the correlation along the channels only. "
        'Pass the function of the output that you need as transform(model, select=...), or use cov="full".'
    )
