"""A `MaskedLayer`'s covariance between the entries of a result, which may have been moved and indexed."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from avp_fx.core.entries import batches, is_constant, numbered, same, untracked
from avp_fx.core.masked_layer import MaskedLayer
from avp_fx.core.numerics import root
from avp_fx.core.probes import normal_points, signed_columns

# A factor is as many times the result's size as it has columns. So few get cubature points of their own.
_MOST_FACTOR_COLUMNS = 32
# Otherwise the layer's variables share this many coordinates of the points, with fixed signs.
_COORDINATES = 1021


class Arrangement(NamedTuple):
    """From the layer's output to the result: split the classes, permute, and reshape."""

    classes: tuple[int, ...]
    order: tuple[int, ...]
    class_axis: int | None
    """The axis of the result that holds the classes in order and nothing else, if there is one."""
    keeps_rows: bool
    """Whether the first axis is still the same."""


@dataclass(frozen=True)
class LayerOutput:
    layer: MaskedLayer
    arrangement: Arrangement
    shape: Sequence[int]
    places: Tensor | None = None
    """Once indexed: where each entry lies in the layer's flat output."""

    def arranged(self, stack: Tensor) -> Tensor:
        """From (count, *layer.shape) to (count, *shape)."""
        if self.places is not None:
            return stack.flatten(1)[:, self.places]
        split = stack.unflatten(self.layer.class_axis + 1, self.arrangement.classes)
        return split.permute(0, *(1 + a for a in self.arrangement.order)).reshape(stack.shape[0], *self.shape)

    def located(self) -> Tensor:
        if self.places is not None:
            return self.places
        shape = self.layer.shape
        return self.arranged(numbered(shape, range(len(shape)), self.layer.noise.device)[None])[0]

    def matrix(self, dim: int) -> Tensor:
        if self.places is None and dim == self.arrangement.class_axis:
            return self.arranged(self.layer.gram()).movedim(0, -1).movedim(dim, -2)
        if not math.prod(self.shape):
            return self.layer.noise.new_zeros(*self.located().movedim(dim, -1).shape, self.shape[dim])
        own = self._on_its_rows()
        layer, together = own.layer, same(own._blocks(), dim)
        sliding = own.number(layer.sliding_axes)
        slides = not is_constant(sliding, dim) and bool((together & ~same(sliding, dim)).any())
        if layer.has_fields and not layer.shared and not (slides and layer.resampling):
            return own._from_fields(dim, together, slides)
        if slides:
            raise untracked()
        if layer.has_fields and own._runs_along_classes(dim):
            return own._from_fields(dim, together, False)
        factors = (own.arranged(columns).movedim(0, -1).movedim(dim, -2) for columns in layer.columns())
        return reduce(torch.add, (x @ x.mT for x in factors)) * together

    def draws(self, count: int) -> Tensor:
        own = self._on_its_rows()
        noise, sizes = own.layer.noise, own._variables()
        pieces = own._batches(noise.new_empty(count))
        return torch.cat(
            [own.arranged(own.layer.response(x.new_empty(len(x), *sizes).normal_())) for x in pieces]
        )

    def deviations(self, var: Tensor, gain: Tensor | None, dim: int, count: int) -> Iterator[Tensor]:
        """Cubature points, right along `dim`. They are the same in each row, unless `dim` crosses rows."""
        along_classes = self._runs_along_classes(dim)
        own = self._on_its_rows(merges=along_classes)
        layer, classes, axis = own.layer, own.layer.weight.shape[0], own.layer.class_axis
        if (
            along_classes
            and min(classes, layer.width if layer.blocks == 1 else classes) <= _MOST_FACTOR_COLUMNS
        ):
            factor = own.arranged(own.class_factor())
            factor = factor if gain is None else factor * gain
            for points in batches(normal_points(count, factor.shape[0], var), var.numel()):
                yield torch.einsum("pr,r...->p...", points, factor)
            return
        if own.places is None:
            crosses_rows = dim == 0 or not own.arrangement.keeps_rows
        else:
            crosses_rows = not is_constant(own.number([0]), dim)
        alike = range(axis if along_classes else 0 if crosses_rows else min(axis, 1))
        sizes = [1 if a in alike else size for a, size in enumerate(own._variables())]
        varying = [size for size in sizes if not (isinstance(size, int) and size == 1)]
        signed = signed_columns(varying, _COORDINATES, 0, var.device)
        coordinate, sign = signed.abs().long() - 1, signed.sign()

        def responses() -> Iterator[Tensor]:
            for points in own._batches(normal_points(count, _COORDINATES, var)[::2]):
                yield own.arranged(
                    layer.response((points[:, coordinate] * sign).reshape(len(points), *sizes))
                )

        # So few points get each variance only roughly right. They are made twice, so that none is stored.
        seen = reduce(torch.add, (x.square().sum(0) for x in responses())) / (count // 2)
        scale = root(var) / root(seen) * (1 if gain is None else gain.sign())
        for response in responses():
            yield torch.stack([response * scale, response * -scale], 1).flatten(0, 1)

    def _runs_along_classes(self, dim: int) -> bool:
        """Whether the entries along `dim` lie at one position of one row."""
        if self.places is None:
            return dim == self.arrangement.class_axis
        return is_constant(self.number(set(range(self.layer.noise.ndim)) - {self.layer.class_axis}), dim)

    def class_factor(self) -> Tensor:
        """(count, *layer.shape): at most a column for each class. They are right at each position."""
        if self.layer.blocks == 1 and self.layer.width <= self.layer.weight.shape[0]:
            return torch.cat(list(self.layer.columns()))
        # Cholesky's method a column at a time, as `numerics.cholesky` copies the whole matrix at each step.
        axis = self.layer.class_axis
        columns: list[Tensor] = []
        for k, column in enumerate(self.layer.gram().contiguous().unbind()):
            floor = column.narrow(axis, k, 1) * (8 * torch.finfo(column.dtype).eps)
            for earlier in columns:
                column = column.addcmul(earlier, earlier.narrow(axis, k, 1), value=-1)
            columns.append(column / root(column.narrow(axis, k, 1).clamp_min(0) + floor.abs()))
        return torch.stack(columns)

    def _variables(self) -> list[int]:
        noise = self.layer.noise
        return [1 if a in self.layer.shared else size for a, size in enumerate(noise.shape, -noise.ndim)]

    def _on_its_rows(self, merges: bool = True) -> "LayerOutput":
        """Without the rows of the layer that an index has left out. If it `merges`, so are tokens."""
        layer = self.layer
        if self.places is None or not layer.class_axis or not self.places.numel():
            return self
        merges = merges and all(axis >= -layer.space - 1 for axis in layer.shared)
        last = layer.class_axis - 1 if merges else 0
        noise, size = layer.noise.flatten(0, last), math.prod(layer.shape[last + 1 :])
        used = torch.zeros(len(noise), dtype=torch.bool, device=self.places.device)
        used[row := self.places // size] = True
        places = (used.cumsum(0) - 1)[row] * size + self.places % size
        return replace(self, layer=replace(layer, noise=noise[used]), places=places)

    def _batches(self, points: Tensor) -> tuple[Tensor, ...]:
        """So few at a time that the layer's inputs and outputs for them take little memory."""
        return batches(points, self.layer.noise.numel() + math.prod(self.layer.shape))

    def number(self, axes: Iterable[int]) -> Tensor:
        """For each entry, a number for its place along these axes of the layer's output."""
        shape = self.layer.shape
        return self.arranged(numbered(shape, axes, self.layer.noise.device).expand(1, *shape))[0]

    def _blocks(self) -> Tensor:
        layer = self.layer
        group = self.number([layer.class_axis]) // (layer.weight.shape[0] // layer.blocks)
        return self.number(layer.independent_axes) * layer.blocks + group

    def _from_fields(self, dim: int, together: Tensor, slides: bool) -> Tensor:
        """One convolution for each class, and for each offset at which it has a partner."""
        layer, size = self.layer, self.shape[dim]
        assert layer.window is not None
        span = layer.window.span(layer.weight.shape[2:])

        def lines(numbers: Tensor) -> Tensor:
            return numbers.movedim(dim, -1).reshape(-1, size)

        places, classes = lines(self.located()), lines(self.number([layer.class_axis]))
        space = range(layer.class_axis + 1, layer.noise.ndim)
        positions = torch.stack([lines(self.number([a])) for a in space], -1) if slides else None
        found = layer.noise.new_zeros(len(places), size, size)
        for partner in classes.unique().tolist():
            line, slot = (classes == partner).nonzero(as_tuple=True)
            if positions is None:
                field = layer.field(partner)
                assert field is not None
                found[line, slot] = field.flatten()[places[line]]
                continue
            offsets = positions[line, slot][:, None] - positions[line]
            near = together.reshape(-1, size, size)[line, slot] & (offsets.abs() <= span).all(-1)
            pair, other = near.nonzero(as_tuple=True)
            offsets, covariance = offsets[near], found.new_zeros(len(pair))
            codes = reduce(lambda code, n: code * (2 * span + 1) + n, offsets.unbind(-1))
            for code in codes.unique():
                chosen = codes == code
                if (field := layer.field(partner, tuple(offsets[chosen][0].tolist()))) is not None:
                    covariance[chosen] = field.flatten()[places[line[pair[chosen]], other[chosen]]]
            found[line[pair], slot[pair], other] = covariance
        return found.reshape(together.shape) * together
