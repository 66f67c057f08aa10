"""The correlation between the entries of a result, in whichever form the plan produced it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Literal

import torch
from torch import Tensor

from avp_fx.core.entries import (
    batches,
    collapsed,
    has_repeats,
    is_constant,
    numbered,
    picked,
    picked_numbers,
    same,
    untracked,
)
from avp_fx.core.errors import PlanTooLargeError
from avp_fx.core.free_memory import free_memory
from avp_fx.core.layer_output import Arrangement, LayerOutput
from avp_fx.core.masked_layer import MaskedLayer, Window
from avp_fx.core.numerics import cholesky, root, widened
from avp_fx.core.private import hint, register_container
from avp_fx.core.probes import normal_points
from avp_fx.core.rows import Rows
from avp_fx.core.shrinkage import contrasts, trusted
from avp_fx.core.wide_head import WideHead

Kind = Literal["factor", "gram", "sketch", "samples", "layer", "head"]
_RELATIVE = "sketch", "samples"
_ELEMENTS_AT_ONCE = 2**22
_SURELY_FITS = 2**28
# With this many samples for each entry, their own covariance is far from singular, and is left as it is.
_SAMPLES_FOR_FULL_RANK = 1.25


@dataclass(frozen=True)
class Correlation:
    """The off-diagonal part of a covariance. The variance that it leaves over is independent.

    `columns` is (count, *shape), or broadcasts to it. By `kind`:
    "factor": the outer products of the columns, each times its `scales`, sum to the covariance;
    "sketch": they do so once each entry's row is scaled to the entry's variance;
    "samples": the same, and they are centred draws, which stand in for the Gaussian;
    "gram": column k is the covariance of each entry with the k-th entry of its block;
    "layer": `columns` and `scales` are the weight and the noise of a `MaskedLayer`;
    "head": they are the hidden columns and the weight of a `WideHead`, whose product is a sketch.

    A sketch and samples have a low rank, so `matrix` and `draws` use only what can be trusted of them.
    """

    columns: Tensor
    scales: Tensor | None = None
    gain: Tensor | None = None
    """Multiplies each entry's deviation."""
    labels: Tensor | None = None
    """Once indexed, (3, *shape): each entry's identity, its block, and its place on untracked axes.
    For a layer, (1, *shape): its place in the layer's output. For a head, those of its positions."""
    kind: Kind = "factor"
    independent: tuple[int, ...] = ()
    """Axes along which entries are independent, although they use the same columns."""
    untracked: tuple[int, ...] = ()
    resampling: tuple[Tensor, ...] | None = None
    settings: tuple[Any, ...] = ()
    """The rest of a layer and its arrangement, in plain values, which any pickle can hold."""

    @property
    def is_thin(self) -> bool:
        """Whether a few normal variables make up the deviation, or most of it as in a tuned result."""
        if self.kind == "factor" and self.scales is not None and self.gain is not None:
            return len(self.columns) <= 8
        return self.kind not in ("factor", "layer") and len(self.columns) <= 10

    def fourth_moment(self, var: Tensor) -> Tensor:
        if self.kind != "samples":
            return 3 * var.square()
        return self.as_factor(var).columns.pow(4).sum(0) * len(self.columns)

    def as_factor(self, var: Tensor) -> "Correlation":
        if self.kind == "factor":
            return self
        if self.kind == "layer":
            return self._layer_as_factor(var)
        if self.kind == "head":
            return self.multiplied_out().as_factor(var)
        if self.kind in _RELATIVE:
            columns = self.columns * (root(var) / root(self.columns.square().sum(0)))
        else:
            rows = Rows(tuple((size,) for size in var.shape), self.independent)
            columns = rows.scatter(cholesky(rows.gather(self.columns).movedim(0, -1)))
        return replace(self, columns=columns, kind="factor")

    @property
    def head(self) -> WideHead:
        assert self.kind == "head" and self.scales is not None
        return WideHead(self.columns, widened(self.scales))

    def multiplied_out(self) -> "Correlation":
        """A head as a plain sketch, which is as many times the result's size as it has columns."""
        if self.kind != "head":
            return self
        head, labels = self.head, self.labels
        if labels is not None:
            labels = _with_words(labels, torch.arange(len(head.weight), device=labels.device), head)
        return Correlation(self._gained(head.columns()), None, None, labels, "sketch", self.independent)

    def _indexed_head(self, index: Any, var: Tensor) -> "Correlation":
        head, gain = self.head, None if self.gain is None else self.gain[index]
        picks, shape = head.picks(index), var[index].shape
        labels = self.entry_labels(var[..., :1]).flatten(1)
        if (weight := head.weight_for(index, picks)) is not None:
            positions = picks.positions.expand(*shape[:-1], 1)
            return Correlation(head.at(positions[..., 0]), weight, gain, labels[:, positions], "head")
        columns = head.columns_for(index, picks)
        labels = _with_words(labels[:, picks.positions.expand(shape)], picks.words, head)
        return Correlation(columns if gain is None else columns * gain, labels=labels, kind="sketch")

    def rows_for(self, index: Any, var: Tensor) -> "tuple[Correlation, slice, Any] | None":
        """Its part for the few rows that an index picks from, those rows, and the index within them."""
        first, *others = index if isinstance(index, tuple) and index else (index,)
        is_plain = 0 in self.independent and self.can_be_cut(0)
        if not is_plain or torch.compiler.is_compiling() or type(first) not in (int, slice):
            return None
        rows = first if isinstance(first, slice) else slice(first, first + 1 or None)
        if not 0 < len(var[rows]) < len(var):
            return None
        return self.sliced(0, rows), rows, (slice(None) if isinstance(first, slice) else 0, *others)

    def can_be_cut(self, axis: int) -> bool:
        """Whether `sliced` keeps the covariance along each other axis."""
        is_plain = self.kind not in ("layer", "head") and self.labels is None
        return is_plain and (self.kind != "gram" or axis in self.independent)

    def sliced(self, axis: int, span: slice) -> "Correlation":
        def part(stack: Any) -> Any:
            is_broadcast = stack is None or stack.shape[axis + 1] == 1
            return stack if is_broadcast else stack[(slice(None),) * (axis + 1) + (span,)]

        gain = None if self.gain is None else part(self.gain[None])[0]
        return replace(self, columns=part(self.columns), scales=part(self.scales), gain=gain)

    def indexed(self, index: Any, var: Tensor) -> "Correlation":
        if self.kind == "head":
            return self._indexed_head(index, var)
        if found := self.rows_for(index, var):
            few, rows, within = found
            return few.indexed(within, var[rows])
        gain = None if self.gain is None else self.gain[index]
        if self.kind == "layer":
            places = self.layer_output(var).located()[index].clone()
            return replace(self, gain=gain, labels=places[None], independent=())
        whole = self if self.kind in _RELATIVE else self.as_factor(var)
        scales = None if whole.scales is None else picked(whole.scales, var.shape, index)
        if self.labels is None:
            labels = [picked_numbers(var.shape, axes, index, var.device) for axes in self._labelled(var)]
        else:
            labels = [own[index] for own in self.labels]
        columns = picked(whole.columns, var.shape, index)
        return Correlation(columns, scales, gain, torch.stack(labels), whole.kind)

    def times(self, gain: Tensor) -> "Correlation":
        """After a positive gain on each entry."""
        total = gain if self.gain is None else gain * self.gain
        return self if self.kind in (*_RELATIVE, "head") else replace(self, gain=total)

    def matrix(self, var: Tensor, dim: int) -> Tensor:
        """(..., n, n) for the n entries along `dim`."""
        if self.labels is None and dim in self.untracked:
            raise untracked()
        _require_room(var, dim)
        along = var.movedim(dim, -1)
        if dim in self.independent:
            return along.diag_embed()
        if self.kind == "head":
            return self.multiplied_out().matrix(var, dim)
        if self.kind == "gram" and self.gain is None and len(self.independent) == var.ndim - 1:
            return self.columns.movedim(0, -1).movedim(dim, -2)
        one_entry = torch.eye(var.shape[dim], dtype=torch.bool, device=var.device)
        if self.labels is not None:
            one_entry = same(self.labels[0], dim)
        if self.kind == "layer":
            between = self.layer_output(var).matrix(dim)
            gain = None if self.gain is None else self.gain.movedim(dim, -1)
            between = between if gain is None else between * gain[..., None] * gain[..., None, :]
        elif self.labels is None:
            between = self._outer_products(var, dim)
        else:
            one_block, one_place = (same(collapsed(x), dim) for x in self.labels[1:])
            if bool((one_block & ~one_place).any()):
                raise untracked()
            between = self._outer_products(var, dim) * one_block
        return torch.where(one_entry, along[..., None], between)

    def deviations(self, var: Tensor, dim: int, count: int) -> Iterator[Tensor]:
        """Cubature points of the centred Gaussian, right along `dim`, a few (points, *shape) at a time."""
        if self.kind == "samples":
            yield from batches(self.as_factor(var).columns * len(self.columns) ** 0.5, var.numel())
            return
        if dim in self.independent:
            yield from independent_deviations(var, dim, count)
            return
        if self.kind == "head":
            # The words of one position are one block, whatever its labels.
            own = replace(self, labels=None) if dim == var.ndim - 1 else self
            yield from own.multiplied_out().deviations(var, dim, count)
            return
        if self.kind == "layer":
            yield from self.layer_output(var).deviations(var, self.gain, dim, count)
            return
        if not self._is_one_block(dim):
            if self.labels is not None and not has_repeats(self.labels[1], dim):
                yield from independent_deviations(var, dim, count)
                return
            columns = cholesky(self.matrix(var, dim)).movedim(-1, dim + 1)
            yield from Correlation(columns).deviations(var, dim, count)
            return
        whole = self.as_factor(var)
        width, entries = whole.columns.shape[0], 0 if self.kind != "factor" else var.shape[dim]
        respond, rest = whole._responder(), root(whole._rest(var)) if entries else None
        for points in batches(normal_points(count, width + entries, var), var.numel()):
            deviation = respond(points[:, :width].reshape(-1, width, *[1] * var.ndim))
            yield deviation if rest is None else deviation.addcmul(_along(points[:, width:], dim, var), rest)

    def draws(self, var: Tensor, count: int) -> Tensor:
        """(count, *shape) random deviations with every tracked correlation."""
        if not count or not var.numel():
            return var.new_zeros(count, *var.shape)
        if self.kind == "layer":
            return self._gained(self.layer_output(var).draws(count))
        if self.kind == "head":
            return self.multiplied_out().draws(var, count)
        labels = self.entry_labels(var, expand=False)
        entry, block, place = (collapsed(x).unique(return_inverse=True)[1] for x in labels)
        if bool(place.any()):
            raise untracked()
        whole = self.as_factor(var)
        axes = [axis for axis, size in enumerate(block.shape) if size == 1 < var.shape[axis]]
        if self.kind in _RELATIVE and axes:
            # The classes are the channels of a batch of maps, and otherwise come last.
            axis = 1 if var.ndim > 3 and 1 in axes else axes[-1]
            whole = Correlation(self._trusted(var, axis).movedim(-2, axis).movedim(-1, 0))
        latent = var.new_empty(count, len(whole.columns), int(block.max()) + 1).normal_()
        own = torch.randn(count, int(entry.max()) + 1, dtype=var.dtype, device=var.device)[:, entry]
        return whole._responder()(latent[:, :, block]) + own * root(whole._rest(var))

    def layer_output(self, var: Tensor) -> LayerOutput:
        window, shared, reach, arrangement = self.settings
        assert self.scales is not None
        resampling = self.resampling or ()
        layer = MaskedLayer(self.columns, self.scales, window and Window(*window), shared, resampling, reach)
        places = None if self.labels is None else self.labels[0]
        return LayerOutput(layer, Arrangement(*arrangement), var.shape, places)

    def _layer_as_factor(self, var: Tensor) -> "Correlation":
        """It keeps the covariance of the classes at each position."""
        output = self.layer_output(var)
        layer = output.layer
        others = [a for a in range(layer.noise.ndim) if a != layer.class_axis]
        axes = range(layer.noise.ndim), layer.independent_axes, set(others) - set(layer.independent_axes)
        labels = torch.stack([output.number(own) for own in axes])
        if layer.window is None and not layer.shared:
            # As `from_matrix`, since the factor would hold the weight once for each row.
            columns = layer.weight[..., 0].T[:, collapsed(output.number([layer.class_axis]))]
            scales = layer.noise.reshape(-1, len(columns)).T[:, collapsed(output.number(others))]
            return Correlation(columns, scales, self.gain, labels)
        return Correlation(output.arranged(output.class_factor()), gain=self.gain, labels=labels)

    def _trusted(self, var: Tensor, dim: int) -> Tensor:
        """Of a sketch or of samples: (..., entries along `dim`, columns)."""
        columns = self.as_factor(var).columns
        columns = contrasts(columns) if self.kind == "samples" else columns
        factor = columns.movedim(0, -1).movedim(dim, -2)
        is_full = self.kind == "samples" and len(columns) >= _SAMPLES_FOR_FULL_RANK * var.shape[dim]
        return factor if is_full else trusted(factor)

    def _outer_products(self, var: Tensor, dim: int) -> Tensor:
        if self.kind in _RELATIVE:
            factor = self._trusted(var, dim)
            return factor @ factor.mT
        whole = self.as_factor(var)
        if whole.scales is None or torch.compiler.is_compiling():
            pieces = [whole]
        else:
            # The columns times their scales are far larger than either.
            at_once = max(var.shape[dim], _ELEMENTS_AT_ONCE // max(1, hint(var.numel())))
            pairs = zip(whole.columns.split(at_once), whole.scales.split(at_once), strict=True)
            pieces = [replace(whole, columns=columns, scales=scales) for columns, scales in pairs]
        factors = (x.scaled_columns().expand(-1, *var.shape).movedim(0, -1).movedim(dim, -2) for x in pieces)
        return reduce(torch.add, (factor @ factor.mT for factor in factors))

    def _gained(self, deviations: Tensor) -> Tensor:
        return deviations if self.gain is None else deviations * self.gain

    def scaled_columns(self) -> Tensor:
        return self._gained(self.columns if self.scales is None else self.columns * root(self.scales))

    def _responder(self) -> Callable[[Tensor], Tensor]:
        """From values (points, count, …) of the columns' variables to deviations."""
        factors = [self.columns] if self.scales is None else [self.columns, root(self.scales)]
        # The points are multiplied into the columns, unless those are long.
        *small, large = factors if self.scales is None or self.columns[0].numel() <= 64 else factors[::-1]

        def respond(latent: Tensor) -> Tensor:
            scaled = latent * small[0] if small else latent
            return self._gained(torch.einsum("pr...,r...->p...", scaled, large))

        return respond

    def _rest(self, var: Tensor) -> Tensor:
        squares = self.columns.square()
        scales = self.scales
        explained = squares.sum(0) if scales is None else torch.einsum("r...,r...->...", squares, scales)
        return (var - (explained if self.gain is None else explained * self.gain.square())).clamp_min(0)

    def entry_labels(self, var: Tensor, expand: bool = True) -> Any:
        if self.labels is not None:
            return self.labels
        labels = [numbered(var.shape, axes, var.device) for axes in self._labelled(var)]
        return torch.stack(torch.broadcast_tensors(*labels)) if expand else labels

    def _labelled(self, var: Tensor) -> tuple[tuple[int, ...], ...]:
        """The axes that each label counts along."""
        return tuple(range(var.ndim)), self.independent, self.untracked

    def _is_one_block(self, dim: int) -> bool:
        """Whether the entries along `dim` are different ones, whose columns stand for the same variables."""
        if self.labels is None:
            return dim not in self.untracked
        entry, block, place = self.labels
        return is_constant(block, dim) and is_constant(place, dim) and not has_repeats(entry, dim)


def _with_words(labels: Tensor, words: Tensor, head: WideHead) -> Tensor:
    """The labels of a head's entries, from those of their positions."""
    return torch.stack(torch.broadcast_tensors(labels[0] * len(head.weight) + words, labels[1], labels[2]))


def _require_room(var: Tensor, dim: int) -> None:
    if torch.compiler.is_compiling():
        return
    # The matrix, and one more while it is put together.
    needed = 2 * hint(var.numel()) * hint(var.shape[dim]) * var.element_size()
    free, where = free_memory(var.device) if needed > _SURELY_FITS else (math.inf, "")
    if needed > free:
        raise PlanTooLargeError(
            f"The covariance of {var.shape[dim]:,} entries needs about {needed / 2**30:,.2f} GiB, and "
            f"{free / 2**30:,.2f} GiB are free {where}. Index the result first, as in out[:, classes]."
        )


Estimate = tuple[Tensor, Tensor, Correlation | None]
"""A mean, a variance, and their correlation."""


_STATIC = "kind", "independent", "untracked", "settings"


def _flatten(correlation: Correlation) -> tuple[list[Any], tuple[Any, ...]]:
    tensors = {name: x for name, x in vars(correlation).items() if name not in _STATIC and x is not None}
    return list(tensors.values()), (tuple(tensors), *(getattr(correlation, name) for name in _STATIC))


def _unflatten(tensors: Any, context: Any) -> Correlation:
    names, *static = context
    return Correlation(**dict(zip((*names, *_STATIC), (*tensors, *static), strict=True)))


register_container(Correlation, _flatten, _unflatten)


def from_gram(gram: Tensor, rows: Rows) -> Correlation:
    return Correlation(rows.scatter(gram.movedim(-1, 0)), kind="gram", independent=rows.positions)


def from_matrix(matrix: Tensor, operand_var: Tensor, axis: int, independent: tuple[int, ...]) -> Correlation:
    """W D Wᵀ along `axis`, left unevaluated: it costs nothing until someone asks."""
    ndim = operand_var.ndim
    columns = matrix.mT.clone().reshape(matrix.shape[1], *[1] * axis, len(matrix), *[1] * (ndim - axis - 1))
    others = tuple(other for other in range(ndim) if other != axis and other not in independent)
    scales = operand_var.movedim(axis, 0).unsqueeze(axis + 1)
    return Correlation(columns, scales, independent=independent, untracked=others)


def from_layer(output: LayerOutput, gain: Tensor | None, independent: tuple[int, ...]) -> Correlation:
    """Left unevaluated too. `gain` is a factor, of either sign, on each entry of the result."""
    layer = output.layer
    settings = layer.window and tuple(layer.window), layer.shared, layer.reach, tuple(output.arrangement)
    whole = Correlation(layer.weight.clone(), layer.noise, gain, kind="layer", independent=independent)
    return replace(whole, resampling=layer.resampling or None, settings=settings)


def uncorrelated(var: Tensor) -> Correlation:
    return Correlation(var.new_zeros(1, *[1] * var.ndim), independent=tuple(range(var.ndim)))


def independent_deviations(var: Tensor, dim: int, count: int) -> Iterator[Tensor]:
    std = root(var)
    for points in batches(normal_points(count, var.shape[dim], var), var.numel()):
        yield _along(points, dim, var) * std


def _along(points: Tensor, dim: int, var: Tensor) -> Tensor:
    return points.reshape(len(points), *[1] * dim, -1, *[1] * (var.ndim - dim - 1))
