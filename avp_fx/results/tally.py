"""What is read from all the samples of an output that is too large to keep them.

Nobody has said yet which axis holds the classes, so each is tallied as the samples stream by.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from avp_fx.core.errors import AvpError
from avp_fx.core.numerics import TINY
from avp_fx.core.private import register_container
from avp_fx.results import classification
from avp_fx.results.links import LinkKind

# A covariance takes as much memory as this many samples.
_LONGEST_AXIS_WITH_COVARIANCE = 32
_TOO_LARGE = "monte_carlo could not keep all the samples of so large an output"
_WAY_OUT = "Have it return only the entries that you need, with select=, or pass fewer rows at a time."


@dataclass(frozen=True)
class Tally:
    """Means over all samples, by names such as "probs 1", or "probs None" for binary entries.

    Each is (count, *shape). "covariance k" has a layer for each index along axis k, and the others have one.
    """

    means: Mapping[str, Tensor] = field(default_factory=dict)

    def classes(self, axis: int | None) -> classification.Averaged:
        probs, entropy = (self._mean(name, axis)[0] for name in ("probs", "entropy"))
        return classification.Averaged(probs, entropy if axis is None else entropy.narrow(axis, 0, 1), axis)

    def covariance(self, var: Tensor, axis: int) -> Tensor:
        if var.shape[axis] == 1:
            return var.movedim(axis, -1)[..., None]
        return self._mean("covariance", axis).movedim(0, -1).movedim(axis, -2)

    def _mean(self, name: str, axis: int | None) -> Tensor:
        if (found := self.means.get(f"{name} {axis}")) is None:
            raise AvpError(f"{_TOO_LARGE}, and what it kept does not give {name} with dim={axis}. {_WAY_OUT}")
        return found

    def indexed(self, index: Any, like: Tensor) -> "Tally":
        """What still holds: that of each axis which the index leaves whole."""
        where = (*index, slice(None)) if isinstance(index, tuple) else (index, slice(None))
        axes = {str(axis): classification.surviving_axis(like, axis, index) for axis in range(like.ndim)}
        means = {}
        for key, mean in self.means.items():
            name, axis = key.split()
            if axis == "None" or axes[axis] is not None:
                means[f"{name} {axes.get(axis)}"] = mean.movedim(0, -1)[where].movedim(-1, 0)
        return Tally(means)

    @classmethod
    def joined(cls, parts: Sequence["Tally"]) -> "Tally":
        """Of separate calls, along the first axis."""
        common = [key for key in parts[0].means if all(key in part.means for part in parts)]
        keys = [key for key in common if not key.endswith(" 0")]
        return cls({key: torch.cat([part.means[key] for part in parts], 1) for key in keys})


class Tallying:
    """Streams samples into a `Tally`. With a `kind`, they are probabilities along `dim`, or logarithms."""

    def __init__(self, shape: Sequence[int], kind: LinkKind | None, dim: int | None) -> None:
        self._shape, self._kind, self._count = shape, kind, 0
        long = [axis for axis, size in enumerate(shape) if size > 1]
        self._axes = {None, *long} if kind is None else {None, dim}
        short = [axis for axis in long if axis and shape[axis] <= _LONGEST_AXIS_WITH_COVARIANCE]
        # Unless the model says which, the classes or channels are most likely the shortest axis of a row.
        self._joint = dim if dim in short else min(short, key=shape.__getitem__, default=None)
        self._sums: dict[str, Any] = {}
        self._scratch: list[Tensor] = []

    @torch.no_grad()
    def add(self, samples: Tensor, apart: Tensor) -> None:
        """`apart` is `samples` less any fixed centre."""
        self._count += len(samples)
        # Temporaries of this size take longer to allocate than to fill.
        self._scratch = self._scratch or [samples.new_empty(0) for _ in range(3)]
        contiguous, probs, work = (x.resize_(samples.shape) for x in self._scratch)
        samples = contiguous.copy_(samples)
        for axis in self._axes:
            self._as_probabilities(samples, axis, probs)
            self._add(f"probs {axis}", probs)
            self._add_entropy(probs, axis, work)
            if axis is None:
                self._add_entropy(probs.neg_().add_(1), axis, work)
        if (axis := self._joint) is not None:
            key = f"covariance {axis}"
            if key not in self._sums:
                self._sums[key] = apart.new_zeros(self._shape[axis], *self._shape)
            for sample in work.copy_(apart):
                self._sums[key].addcmul_(_layers(sample, axis), sample)

    def _as_probabilities(self, samples: Tensor, axis: int | None, out: Tensor) -> Tensor:
        if self._kind is not None:
            return torch.exp(samples, out=out) if self._kind.startswith("log") else out.copy_(samples)
        return torch.sigmoid(samples, out=out) if axis is None else torch.softmax(samples, axis + 1, out=out)

    def _add_entropy(self, probs: Tensor, axis: int | None, work: Tensor) -> None:
        terms = torch.clamp_min(probs, TINY, out=work).log_().mul_(probs)
        self._add(f"entropy {axis}", terms if axis is None else terms.sum(axis + 1, keepdim=True), sign=-1)

    def _add(self, key: str, terms: Tensor, sign: int = 1) -> None:
        if key not in self._sums:
            self._sums[key] = torch.zeros_like(terms[:1])
        self._sums[key].add_(terms if len(terms) == 1 else terms.sum(0), alpha=sign)

    def tally(self, shift: Tensor, freedom: int) -> Tally:
        """`shift` is the mean of `apart`, and `freedom` what divides the variance."""
        means = {key: (total / self._count).expand(-1, *self._shape) for key, total in self._sums.items()}
        tracked, shift = shift, shift.detach()
        if (axis := self._joint) is not None:
            centred = means[f"covariance {axis}"].addcmul(_layers(shift, axis), shift, value=-1)
            means[f"covariance {axis}"] = centred.nan_to_num(0, 0, 0) * (self._count / freedom)
        if tracked.requires_grad:
            means = {key: _Undifferentiable.apply(mean, tracked) for key, mean in means.items()}
        return Tally(means)


class _Undifferentiable(torch.autograd.Function):
    """A tally's gradient would need every sample's activations. It is refused, and not taken as zero."""

    @staticmethod
    def forward(ctx: Any, mean: Tensor, _: Tensor) -> Tensor:
        return mean.detach()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise AvpError(f"{_TOO_LARGE}, so its probabilities and covariance have no gradient. {_WAY_OUT}")


def _layers(tensor: Tensor, axis: int) -> Tensor:
    return tensor.movedim(axis, 0).unsqueeze(axis + 1)


def _flatten(tally: Tally) -> tuple[list[Tensor], tuple[Any, ...]]:
    return list(tally.means.values()), (tuple(tally.means),)


register_container(Tally, _flatten, lambda means, context: Tally(dict(zip(context[0], means, strict=True))))
