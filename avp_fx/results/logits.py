"""The distribution of a result's entries as logits, and the fixed points on which it is integrated.

A confident softmax varies in rare events alone, which a few hundred points of equal weight never meet. So
half of the points can be moved toward the boundaries with the closest rival classes. With uⱼ the standardised
gap to rival j, ℓⱼ the length of that move and αⱼ its share of the points, a point then has the weight

    1 / (½ + Σⱼ αⱼ exp(ℓⱼ uⱼ − ℓⱼ² / 2)).
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.core import precision
from avp_fx.core.constants import constant
from avp_fx.core.correlation import Correlation, from_gram, uncorrelated
from avp_fx.core.entries import batches as few_at_a_time
from avp_fx.core.entries import elements_at_once
from avp_fx.core.layout import Map
from avp_fx.core.numerics import TINY, diagonal_of, root
from avp_fx.core.private import hint
from avp_fx.core.probes import are_uncorrelated, normal_points
from avp_fx.core.rows import Rows
from avp_fx.core.skew import Skew, bent, stretch
from avp_fx.core.wide_head import WideHead

# A boundary this many deviations away is met by points that stay where they are.
_NEAR = 1.0
# With this, the points reach events of about one in a million.
_LONGEST_MOVE = 4.0
_MOST_RIVALS = 4
_MOST_ENTRIES_HELD = 2**24
# Of a wide head's columns, multiplied out. Fewer would leave its product waiting for the weight.
_MOST_COLUMN_ENTRIES = 2**23
# Where the device is fast at it, a head with so many weights is multiplied out in bfloat16, as in the call.
_LEAST_WEIGHTS_FOR_BFLOAT16 = 2**24
# Five points of a standard normal, and their weights.
_GAUSS_HERMITE = (
    (-2.856970013872806, -1.355626179974266, 0.0, 1.355626179974266, 2.856970013872806),
    (0.011257411327721, 0.222075922005613, 8 / 15, 0.222075922005613, 0.011257411327721),
)


class Points(NamedTuple):
    values: Tensor
    """(points, *shape), in memory of their own."""
    weights: Tensor | None = None
    """They broadcast to `values`, are the same for all classes, and need not sum to one. None: all equal."""


class Marginal(NamedTuple):
    """Each entry on its own: a mixture, along the first axis, of functions of a Gaussian."""

    mean: Tensor
    var: Tensor
    logit: Map
    chances: Tensor

    def mixed(self, values: Tensor) -> Tensor:
        return (values * self.chances).sum(0)


class _Gaussian(NamedTuple):
    """Normal variables along the class axis, of which the logits are a function."""

    batches: Callable[[], Iterable[Tensor]]
    first_class: int
    """Where the variables begin that are their deviations to first order."""
    logits: Map
    factor: Tensor | None = None
    """Columns with the very covariance that the points have, if such are known."""


@dataclass(frozen=True)
class Logits:
    mean: Tensor
    var: Tensor
    correlation: Correlation
    skew: Skew | None = None
    noise: Tensor | None = None
    """The variance of independent Gaussian noise on top."""
    points_in_a_row: int = 256
    """For a table of logits. A map, or very many classes, get fewer."""
    is_at_points: bool = False
    """Whether the columns, a sketch, have been mixed into one of each ± pair of the points."""

    @property
    def total_var(self) -> Tensor:
        return self.var if self.noise is None else self.var + self.noise

    def marginal(self) -> Marginal:
        if self.skew is None:
            return Marginal(self.mean[None], self.total_var[None], lambda x: x, self.var.new_ones(()))
        # Turn (t, R) so that z lies along the entry's own Gaussian. Little then depends on y, across it.
        y, chances = constant(_GAUSS_HERMITE, self.var).reshape(2, -1, *[1] * self.var.ndim)
        std, bend, finite = root(self.total_var), self.skew.bend, self.mean.nan_to_num(0, 0, 0)
        loading = self.skew.loading * root(self.var) / std

        def leaning(x: Tensor) -> Tensor:
            z = ((x - finite) / std).nan_to_num(0, 0, 0)
            t = loading * z + root(1 - loading.square()) * y
            return x + std * (loading * bent(t, bend) + (z - loading * t) * stretch(t, bend) - z)

        mean, var = (x.expand(len(_GAUSS_HERMITE[0]), *x.shape) for x in (self.mean, self.total_var))
        return Marginal(mean, var, leaning, chances)

    def count(self, dim: int) -> int:
        """It must not depend on the batch size, or a row's result would."""
        if self.correlation.kind == "samples" and self.noise is None:
            return len(self.correlation.columns)
        if self.mean.shape[dim] > 256:
            return 64
        if self.mean.ndim <= 2:
            return self.points_in_a_row
        if self.correlation.is_thin and self.skew is None:
            return 32
        # A token costs its model far more than a pixel does, so its few classes can have more points.
        return 128 if (self.mean.ndim, dim) == (3, 2) and self.mean.shape[dim] <= 32 else 64

    def by_positions(self) -> Iterator["Logits"]:
        """Of a wide head: runs of positions, in order, whose columns take little memory."""
        hidden, weight = self.correlation.head
        count = self.count(self.mean.ndim - 1)
        # With a column for each pair of points, the mixing is best done before the columns grow long.
        is_at_points = count == 2 * len(hidden) and self.noise is None
        if is_at_points:
            hidden = torch.einsum("pr,r...->p...", normal_points(count, len(hidden), hidden)[::2], hidden)
        is_large = weight.numel() >= _LEAST_WEIGHTS_FOR_BFLOAT16 and weight.dtype == torch.float32
        if is_large and precision.has_bfloat16(weight.device):
            hidden, weight = hidden.bfloat16(), weight.bfloat16()
        # Each keeps its number of axes, which the choice of points depends on.
        lead = [1] * (self.mean.ndim - 2)
        step = max(1, elements_at_once(weight.device, _MOST_COLUMN_ENTRIES) // (len(hidden) * len(weight)))
        whole = self.mean, self.var, self.noise, self.correlation.gain
        flat = [None if x is None else x.reshape(*lead, -1, len(weight)) for x in whole]
        hidden = hidden.reshape(len(hidden), *lead, -1, hidden.shape[-1])
        for start in range(0, hidden.shape[-2], step):
            own = ..., slice(start, start + step), slice(None)
            parts: Any = [None if x is None else x[own] for x in flat]
            mean, var, noise, gain = parts
            columns = WideHead(hidden[own], weight).columns().to(var.dtype)
            correlation = Correlation(columns if gain is None else columns * gain, kind="sketch")
            yield replace(
                self, mean=mean, var=var, noise=noise, correlation=correlation, is_at_points=is_at_points
            )

    def cut(self, dim: int) -> "tuple[int, Iterator[Logits]] | None":
        """An axis, and pieces along it that can take more of their points at once. Each is then read once."""
        shape = self.mean.shape
        if torch.compiler.is_compiling() or self.skew is not None:
            return None
        pieces = -(-self.mean.numel() * self.count(dim) // elements_at_once(self.mean.device))
        axes = [axis for axis, size in enumerate(shape) if axis != dim and size > 1]
        if pieces == 1 or not axes or not self.correlation.can_be_cut(axis := axes[0]):
            return None
        step = max(1, shape[axis] // pieces)

        def piece(start: int) -> Logits:
            span = slice(start, start + step)
            index, correlation = (slice(None),) * axis + (span,), self.correlation.sliced(axis, span)
            noise = None if self.noise is None else self.noise[index]
            return replace(
                self, mean=self.mean[index], var=self.var[index], noise=noise, correlation=correlation
            )

        return axis, map(piece, range(0, shape[axis], step))

    def points(self, dim: int, tails: bool = False) -> Iterator[Points]:
        """For the entries along `dim`, in batches. With `tails`, the later half seeks out rare events."""
        gaussian, count = self._gaussian(dim), self.count(dim)
        if tails and self.correlation.kind != "samples" and self.mean.shape[dim] > 1:
            batches = self._toward_rivals(gaussian, dim, count)
        else:
            batches = map(Points, gaussian.batches())
        return (Points(gaussian.logits(values), weights) for values, weights in batches)

    def separate_points(self) -> Iterator[Points]:
        """For each entry on its own, as a Gaussian unless there are samples."""
        var, correlation = self.total_var[..., None], self.correlation
        if correlation.kind == "samples":
            correlation = Correlation(correlation.columns[..., None], kind="samples")
        else:
            correlation = uncorrelated(var)
        lone = Logits(self.mean[..., None], var, correlation).points(self.mean.ndim)
        return (Points(values[..., 0]) for values, _ in lone)

    def _gaussian(self, dim: int) -> _Gaussian:
        if self.skew is not None and self.skew.is_one_row(dim):
            return self._with_t(self.skew, dim)
        if self.is_at_points:
            return _Gaussian(self._pairs, 0, self.mean.add)
        # Only a factor leaves the variance that it does not explain to each entry on its own.
        correlation = self.correlation if self.noise is None else self.correlation.as_factor(self.var)
        batches = partial(correlation.deviations, self.total_var, dim, self.count(dim))
        if self.skew is None:
            return _Gaussian(batches, 0, self.mean.add)
        # Entries of different rows each lean on their own.
        std = root(self.total_var)
        bend = self.skew.own_bend * (root(self.var) / std) ** 3
        return _Gaussian(batches, 0, lambda values: self.mean + std * bent(values / std, bend))

    def _pairs(self) -> Iterator[Tensor]:
        columns = self.correlation.columns
        scale = root(self.var) / root(columns.square().mean(0))
        both = torch.stack([scale, -scale])
        return ((some[:, None] * both).flatten(0, 1) for some in few_at_a_time(columns, scale.numel()))

    def _with_t(self, skew: Skew, dim: int) -> _Gaussian:
        """The variables are the skew's t, the entries' own Gaussian, and any noise."""
        size, loading, bend = self.mean.shape[dim], skew.loading * root(self.var), skew.bend.narrow(dim, 0, 1)
        extra = 0 if self.noise is None else size
        with_t = F.pad(loading.movedim(dim, -1), [1, 0], value=1.0)
        matrix = torch.cat([with_t[..., None, 1:], self.correlation.matrix(self.var, dim)], -2)
        matrix = torch.cat([with_t[..., None], matrix], -1)
        if self.noise is not None:
            noise = F.pad(self.noise.movedim(dim, -1), [1 + size, 0])
            matrix = F.pad(matrix, [0, extra] * 2) + noise.diag_embed()
        var = diagonal_of(matrix).movedim(-1, dim)
        others = tuple(axis for axis in range(var.ndim) if axis != dim)
        factor = from_gram(matrix, Rows(tuple((n,) for n in var.shape), others)).as_factor(var).columns
        count, width = self.count(dim), factor.shape[0]

        def batches() -> Iterator[Tensor]:
            for points in few_at_a_time(normal_points(count, width, var), var.numel()):
                yield torch.einsum("pr,r...->p...", points, factor)

        def logits(values: Tensor) -> Tensor:
            t, own, noise = values.split([1, size, extra], dim + 1)
            gain = stretch(t, bend)
            leaning = self.mean.addcmul(loading, bent(t, bend) - t * gain).addcmul(own, gain)
            return leaning + noise if extra else leaning

        return _Gaussian(batches, 1, logits, factor if are_uncorrelated(count, width) else None)

    def _toward_rivals(self, gaussian: _Gaussian, dim: int, count: int) -> Iterator[Points]:
        held, size = None, self.mean.shape[dim]
        is_small = torch.compiler.is_compiling() or hint(self.mean.numel()) * count <= _MOST_ENTRIES_HELD
        if gaussian.factor is None and is_small:
            held = list(gaussian.batches())
        rivals = min(_MOST_RIVALS, count // 32)
        while rivals > size - 1:
            rivals //= 2
        top = self.mean.argmax(dim, keepdim=True)
        reach = self.mean.add(root(self.var), alpha=3).scatter(dim, top, -torch.inf)
        classes = torch.cat([top, reach.topk(rivals, dim).indices], dim)

        def gaps(values: Tensor, first: int) -> Tensor:
            """Each rival's lead over the top class: (rivals, points, *shape), of size 1 along `dim`."""
            picked = values.narrow(dim + 1, first, size).gather(
                dim + 1, classes.expand(values.shape[0], *classes.shape)
            )
            picked = picked.movedim(dim + 1, 0).unsqueeze(dim + 2)
            return picked[1:] - picked[:1]

        def times_gaps(values: Tensor) -> Tensor:
            found = gaps(values, gaussian.first_class)
            if self.mean.ndim <= 2:  # a product for each pixel of a map would not pay
                return torch.einsum("jp...,p...->j...", found, values)
            return torch.stack([(x * values).sum(0) for x in found])

        # Each variable's covariance with each gap, which the points themselves give for any correlation.
        if gaussian.factor is None:
            shared = reduce(torch.add, map(times_gaps, held or gaussian.batches())) / count
        else:
            shared = times_gaps(gaussian.factor)
        std = root(diagonal_of(gaps(shared, gaussian.first_class).movedim((0, 1), (-2, -1))).movedim(-1, 0))
        distance = -gaps(self.mean[None], 0)[:, 0].nan_to_num(0, 0, 0) / std
        # Short of the boundary, a probability is exp(gap), whose square has most of its mean at 2 std.
        far = torch.minimum(distance, 2 * std).clamp_max(_LONGEST_MOVE)
        length = torch.minimum(far, 2 * (far - _NEAR)).clamp_min(0)
        rate, offset = (length / (std + TINY))[:, None], (length.square() / -2)[:, None]
        moves = F.pad(shared * rate[:, 0], [0, 0] * self.mean.ndim + [1, 0])
        # The first half of the points stays, and the rivals share the second.
        groups = (torch.arange(count, device=top.device) // (count // 2 // rivals) - (rivals - 1)).clamp_min(
            0
        )
        done = 0
        for values in held or gaussian.batches():
            moved = values + moves.index_select(0, groups[done : done + values.shape[0]])
            done += values.shape[0]
            ratios = offset.addcmul(rate, gaps(moved, gaussian.first_class)).exp()
            yield Points(moved, (1 + ratios.mean(0)).reciprocal())
