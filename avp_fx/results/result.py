"""`Moments`: what users get back, and what they pass as an uncertain input."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, TypeAlias

import torch
from torch import Tensor, distributions

from avp_fx.core.autocast import reads_without_autocast
from avp_fx.core.correlation import Correlation, uncorrelated
from avp_fx.core.errors import OptionError
from avp_fx.core.joining import joined
from avp_fx.core.numerics import plus, root, widened
from avp_fx.core.options import as_variance, require_fit
from avp_fx.core.private import no_autocast, pytree, register_container
from avp_fx.core.skew import Skew
from avp_fx.core.storage import FORMAT, checked
from avp_fx.core.structure import Leaf
from avp_fx.core.tables import Table
from avp_fx.results import classification, last_read, links
from avp_fx.results.links import LinkKind
from avp_fx.results.logits import Logits
from avp_fx.results.tally import Tally, Tallying

_Noise: TypeAlias = "Moments | Tensor | float | None"


@dataclass(frozen=True)
class Link:
    """Marks a result as probabilities, or their logarithms, so that no softmax is applied twice."""

    kind: LinkKind
    dim: int | None = None
    """The class axis of a softmax, while it is whole."""
    logits: "Moments | None" = None


@reads_without_autocast
class Moments(Leaf):
    """The mean and variance of a tensor, with the correlations that the plan kept.

    One that you build yourself has independent entries, and can be passed to a transformed model
    in place of any floating-point tensor.
    """

    __slots__ = ("_aleatoric", "_correlation", "_epistemic", "_link", "_scores", "_skew", "_tally", "mean")
    # Otherwise `mean, var = out` would quietly unpack a batch of two.
    __iter__ = None

    mean: Tensor
    _epistemic: Tensor
    _aleatoric: Tensor | None
    _correlation: Correlation | None
    _link: Link | None
    _scores: Tensor | None
    """Sorted conformal scores, in deviations."""
    _skew: Skew | Tensor | None
    """A call gives only the skewness of each row's margin. `_full_skew` works out the rest on request."""
    _tally: Tally | None
    """Present where the correlation holds only some of the samples that were drawn."""

    def __init__(self, mean: Tensor, var: Tensor | float) -> None:
        if not isinstance(mean, Tensor) or not mean.is_floating_point():
            raise OptionError("The mean of a Moments must be a floating-point tensor.")
        self.mean, self._epistemic = mean, as_variance("var", var, mean)
        self._aleatoric = self._correlation = self._link = self._scores = self._skew = self._tally = None

    @classmethod
    def trusted(
        cls,
        mean: Tensor,
        var: Tensor,
        correlation: Correlation | None = None,
        link: Link | None = None,
        aleatoric: Tensor | None = None,
        scores: Tensor | None = None,
        skew: Skew | Tensor | None = None,
        tally: Tally | None = None,
    ) -> "Moments":
        """For the library's own results: no checks, and so no wait for the device."""
        self = object.__new__(cls)
        self.mean, self._epistemic, self._aleatoric = mean, var, aleatoric
        self._correlation, self._link, self._scores = correlation, link, scores
        self._skew, self._tally = skew, tally
        return self

    @classmethod
    def of(cls, fixed: "Tensor | Moments") -> "Tensor | Moments":
        """A floating-point tensor as one of no variance. Anything else is returned as it is."""
        if isinstance(fixed, Moments) or not fixed.is_floating_point():
            return fixed
        return cls.trusted(fixed, torch.zeros_like(widened(fixed)))

    @property
    def var(self) -> Tensor:
        """The total variance: `epistemic_var` + `aleatoric_var`."""
        return self._epistemic if self._aleatoric is None else self._epistemic + self._aleatoric

    @property
    def epistemic_var(self) -> Tensor:
        """The part that comes from the noise in the graph."""
        return self._epistemic

    @property
    def aleatoric_var(self) -> Tensor:
        """The part added by `with_aleatoric`."""
        return torch.zeros_like(self._epistemic) if self._aleatoric is None else self._aleatoric

    @property
    def std(self) -> Tensor:
        var = self.var
        # The square root's gradient is infinite at zero.
        return var.masked_fill(var == 0, 1).sqrt() * (var != 0) if var.requires_grad else var.sqrt()

    @property
    def shape(self) -> torch.Size:
        return self.mean.shape

    @property
    def is_independent(self) -> bool:
        """Whether the entries are known, or were declared, to be independent."""
        return self._correlation is None

    @property
    def is_probability(self) -> bool:
        """Whether the model ended in a softmax or a sigmoid, or in the logarithm of one."""
        return self._link is not None

    def covariance(self, dim: int = -1) -> Tensor:
        """The covariance of the n entries along `dim`: the other axes in order, then (n, n)."""
        dim = self._axis(dim)
        if self._tally is None:
            matrix = self._structure.matrix(self._epistemic, dim)
        else:
            matrix = self._tally.covariance(self._epistemic, dim)
        return matrix if self._aleatoric is None else matrix + self._aleatoric.movedim(dim, -1).diag_embed()

    def fourth_moment(self) -> Tensor:
        """The fourth central moment: that of the samples, if there are any, and otherwise a Gaussian's."""
        return self._structure.fourth_moment(self.var)

    def with_aleatoric(self, var: _Noise = None, *, log_var: _Noise = None) -> "Moments":
        """With independent observation noise of this (log-)variance. An uncertain one is averaged over.

        It adds to any noise that the result has, such as a calibration's.
        """
        if (var is None) == (log_var is None):
            raise OptionError("Give with_aleatoric either var or log_var, and not both.")
        if self._link is not None:
            raise OptionError(
                "These are probabilities: their aleatoric part is entropy() − mutual_information()."
            )
        if self._scores is not None:
            raise OptionError(
                "This result has conformal intervals, which hold only for the deviation that calibrate saw. "
                "They cover the labels' noise already: leave with_aleatoric out, or calibrate without "
                "conformal=True."
            )
        if isinstance(log_var, Moments):
            var = (log_var.mean + log_var.var / 2).exp()
        elif log_var is not None:
            var = log_var.exp() if isinstance(log_var, Tensor) else math.exp(log_var)
        added = var.mean if isinstance(var, Moments) else var
        return self.with_noise(as_variance("The aleatoric variance", added, self.mean))

    def scaled(self, mean: Tensor | float = 1.0, std: Tensor | float = 1.0) -> "Moments":
        """With the mean and the epistemic deviation (of the logits, if any) times positive factors."""
        if self._link is not None:
            return self._logits().scaled(mean, std).linked(self._link.kind, self._link.dim)
        gain = torch.as_tensor(std, dtype=self._epistemic.dtype, device=self.mean.device).expand(self.shape)
        correlation = self._correlation and self._correlation.times(gain)
        var = self._epistemic * gain.square()
        tally = self._tally and Tally()
        return Moments.trusted(
            self.mean * mean, var, correlation, None, self._aleatoric, None, self._full_skew, tally
        )

    def linked(self, kind: LinkKind, dim: int | None = None) -> "Moments":
        """The moments of a softmax along `dim`, or of a sigmoid, of these logits."""
        through = links.through_sigmoid if dim is None else links.through_softmax
        mean, var, correlation = through(kind, dim, self._as_logits)
        return Moments.trusted(mean.to(self.mean.dtype), var, correlation, Link(kind, dim, self))

    def marked(self, link: Link) -> "Moments":
        """The same moments, known to be those of probabilities."""
        return Moments.trusted(self.mean, self._epistemic, self._correlation, link, tally=self._tally)

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The central interval that holds `level` of the mass. That of a probability stays within [0, 1]."""
        if not 0 < level < 1:
            raise OptionError(f"level={level!r} must lie between 0 and 1, such as 0.9.")
        link = self._link
        if link is not None and link.logits is not None:
            return links.interval(link.kind, link.dim, link.logits._as_logits, level)
        reach = self._quantile(level) * self.std
        if link is None:
            return self.mean - reach, self.mean + reach
        if link.kind.startswith("log"):
            return self.mean - reach, (self.mean + reach).clamp_max(0)
        return classification.probability_interval(self.mean, self.var, level)

    def _quantile(self, level: float) -> Tensor | float:
        if self._scores is None:
            return NormalDist().inv_cdf(0.5 + level / 2)
        place = math.ceil((len(self._scores) + 1) * level - 1e-9)
        if place > len(self._scores):
            raise OptionError(
                f"A conformal interval at level {level} needs more than {len(self._scores)} calibration rows."
            )
        return self._scores[place - 1]

    def with_noise(self, var: Tensor, scores: Tensor | None = None) -> "Moments":
        """`with_aleatoric` unchecked. `scores`, sorted |label − mean| / std, make intervals conformal."""
        noise = plus(self._aleatoric, widened(var).expand(self.shape))
        parts = self.mean, self._epistemic, self._correlation
        return Moments.trusted(*parts, None, noise, scores, self._skew, self._tally)

    def log_prob(self, y: Tensor) -> Tensor:
        """The Gaussian log-density of each entry of `y` on its own."""
        require_fit("y", y, self.mean, exact=True)
        var = self.var.clamp_min(torch.finfo(self.var.dtype).tiny ** 0.5)
        return -0.5 * ((y - self.mean).square() / var + var.log() + math.log(2 * math.pi))

    def sample(self, n: int) -> Tensor:
        """(n, *shape) draws, with the correlations and any skew. Probabilities are drawn as logits."""
        if self._link is not None and self._link.logits is not None:
            dim = self._link.dim
            logits = self._link.logits.sample(n)
            return links.FUNCTIONS[self._link.kind](logits, None if dim is None else dim + 1)
        if (skew := self._full_skew) is None:
            draws = self.mean + self._structure.draws(self._epistemic, n)
        else:
            draws = self.mean + root(self._epistemic) * skew.draws(n)
        if self._link is not None:
            return draws.clamp_max(0) if self._link.kind.startswith("log") else draws.clamp(0, 1)
        return draws if self._aleatoric is None else draws + torch.randn_like(draws) * self._aleatoric.sqrt()

    def to_distribution(self, dim: int | None = None) -> distributions.Distribution:
        """A `Normal` for each entry on its own, or with `dim` a `MultivariateNormal` along that axis."""
        tiny = torch.finfo(self.var.dtype).tiny ** 0.5
        if dim is None:
            return distributions.Normal(widened(self.mean), self.std.clamp_min(tiny))
        mean, covariance = widened(self.mean).movedim(dim, -1), self.covariance(dim)
        jitter = (self.var.movedim(dim, -1) * 1e-5 + tiny).diag_embed()
        return distributions.MultivariateNormal(mean, covariance + jitter)

    def probs(self, dim: int | None = -1) -> Tensor:
        """Mean class probabilities along `dim`. With `dim=None`, each entry is a binary label of its own."""
        if self._link is not None and not self._link.kind.startswith("log"):
            self._class_axis(dim)
            return self.mean
        return self._classes(dim, informs=False).probs.clone()

    def entropy(self, dim: int | None = -1) -> Tensor:
        """The entropy of `probs`, in nats: total uncertainty."""
        axis = self._class_axis(dim)
        found = classification.entropy(widened(self.probs(dim)), axis)
        return self._per_row(found if axis is None else found.squeeze(axis), dim)

    def mutual_information(self, dim: int | None = -1) -> Tensor:
        """The part of `entropy` that the noise causes: epistemic uncertainty (BALD)."""
        return self._per_row(self._classes(dim, informs=True).mutual_information(), dim)

    def _per_row(self, found: Tensor, dim: int | None) -> Tensor:
        """A lone binary logit loses its axis, as several classes do."""
        return found.squeeze(dim) if dim is not None and found.ndim == self.mean.ndim > 1 else found

    def _classes(self, dim: int | None, informs: bool) -> classification.Averaged:
        axis, link = self._class_axis(dim), self._link
        if self._tally is not None:
            # Noise that was added later is in no tally.
            return (self._tally if self._aleatoric is None else Tally()).classes(axis)
        source = self if link is None or link.logits is None else link.logits

        def read(informs: bool) -> classification.Averaged:
            return classification.integrated(source._as_logits, axis, source._kind, informs)

        if torch.compiler.is_compiling():
            return read(informs)
        with no_autocast():
            if not last_read.can_share(pytree.tree_leaves(source)):
                return read(informs)
            return last_read.shared(self, axis, source._exposed, lambda: read(True))

    @property
    def _exposed(self) -> list[Tensor]:
        """The tensors that a user can write to. `covariance` gives a view of a gram."""
        own = self._correlation
        gram = own.columns if own is not None and own.kind == "gram" else None
        return [x for x in (self.mean, self._epistemic, self._aleatoric, gram) if x is not None]

    @property
    def _kind(self) -> LinkKind | None:
        return None if self._link is None else self._link.kind

    @property
    def _as_logits(self) -> Logits:
        return Logits(widened(self.mean), self._epistemic, self._structure, self._full_skew, self._aleatoric)

    def _class_axis(self, dim: int | None) -> int | None:
        """The axis that a softmax runs along, or None where each entry is a binary label."""
        link = self._link
        if link is None:
            axis = None if dim is None or not self.mean.ndim else self._axis(dim)
            return None if axis is None or self.shape[axis] == 1 else axis
        if link.dim is not None and (dim is None or self._axis(dim) != link.dim):
            raise OptionError(
                f"The model's softmax runs along axis {link.dim}, so pass dim={link.dim}, not {dim}."
            )
        return link.dim

    def _logits(self) -> "Moments":
        if self._link is None or self._link.logits is None:
            raise OptionError(
                "The logits behind these probabilities were not kept. Have the model return its logits."
            )
        return self._link.logits

    @property
    def _full_skew(self) -> Skew | None:
        if not isinstance(self._skew, Tensor):
            return self._skew
        return Skew.of(widened(self.mean), self._epistemic, self._structure, self._skew)

    @property
    def _structure(self) -> Correlation:
        return self._correlation or uncorrelated(self._epistemic)

    def _axis(self, dim: int) -> int:
        if not -self.mean.ndim <= dim < self.mean.ndim:
            raise OptionError(f"dim={dim} is out of range for shape {tuple(self.shape)}.")
        return dim % self.mean.ndim

    def _repr_html_(self) -> str:
        shown = itertools.islice(itertools.product(*map(range, self.shape)), 12)
        rows = [(list(at), f"{self.mean[at]:.4g}", f"{self.var[at].sqrt():.4g}") for at in shown]
        more = [("…", "", "")] * (self.mean.numel() > len(rows))
        table = Table(("index", "mean", "std"), rows + more)
        return f"<p>Moments of shape {list(self.shape)}</p>{table.html()}"

    def __getstate__(self) -> dict[str, Any]:
        plain = {"correlation": self._correlation, "link": self._link, "tally": self._tally}
        state = _parts(self) | {name: x and vars(x) for name, x in plain.items()}
        skew = self._full_skew
        return state | {"skew": skew and skew.state(), "format": FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        correlation, link, skew, tally = map(checked(state).get, ("correlation", "link", "skew", "tally"))
        self._skew, self._tally = skew and Skew.from_state(skew), tally and Tally(**tally)
        self.mean, self._epistemic = state["mean"], state["var"]
        self._aleatoric, self._scores = state["aleatoric_var"], state["scores"]
        self._correlation, self._link = correlation and Correlation(**correlation), link and Link(**link)

    def __len__(self) -> int:
        return len(self.mean)

    def __getitem__(self, index: Any) -> "Moments":
        mean, var = self.mean[index], self._epistemic[index]
        indices = index if isinstance(index, tuple) else [index]
        plain = all(isinstance(i, int | slice | None) or i is ... for i in indices)
        correlation = (
            None if plain and self.is_independent else self._structure.indexed(index, self._epistemic)
        )
        aleatoric = None if self._aleatoric is None else self._aleatoric[index]
        link = self._link and self._indexed_link(self._link, index)
        skew = self._indexed_skew(index)
        tally = self._tally and self._tally.indexed(index, self.mean)
        return Moments.trusted(mean, var, correlation, link, aleatoric, self._scores, skew, tally)

    def _indexed_skew(self, index: Any) -> Skew | None:
        if isinstance(self._skew, Tensor) and (found := self._structure.rows_for(index, self._epistemic)):
            few, rows, within = found
            skewness = self._skew.expand(self.shape)[rows]
            return Skew.of(widened(self.mean[rows]), self._epistemic[rows], few, skewness).indexed(within)
        return (whole := self._full_skew) and whole.indexed(index)

    def _indexed_link(self, link: Link, index: Any) -> Link:
        dim = None if link.dim is None else classification.surviving_axis(self.mean, link.dim, index)
        if link.dim is not None and dim is None:
            return Link("sigmoid" if link.kind == "softmax" else "log_sigmoid")
        return replace(link, dim=dim, logits=None if link.logits is None else link.logits[index])

    def to(self, *args: Any, **kwargs: Any) -> "Moments":
        """Like `Tensor.to`. Variances stay in at least float32."""
        mean = self.mean.to(*args, **kwargs)
        dtype = widened(mean.new_empty(0)).dtype
        moved = pytree.tree_map(lambda t: t.to(mean.device, dtype if t.is_floating_point() else None), self)
        moved.mean = mean
        return moved

    def detach(self) -> "Moments":
        return pytree.tree_map(Tensor.detach, self)

    def __repr__(self) -> str:
        fields = {"mean": self.mean, "std": self.std}
        if self._aleatoric is not None:
            fields |= {"epistemic_var": self._epistemic, "aleatoric_var": self._aleatoric}
        lines = (f"  {k}={x.detach()!r},".replace("\n", "\n" + " " * (len(k) + 3)) for k, x in fields.items())
        return "\n".join(["Moments(", *lines, ")"])


def concatenated(parts: Sequence[Moments]) -> Moments:
    """Results of separate calls, joined along their first axis."""
    first, link = parts[0], parts[0]._link
    if link is not None and link.logits is not None:
        link = replace(link, logits=concatenated([part._logits() for part in parts]))
    independent = all(part.is_independent for part in parts)
    variances = [part._epistemic for part in parts]
    correlation = None if independent else joined([part._structure for part in parts], variances)
    mean, var = torch.cat([part.mean for part in parts]), torch.cat(variances)
    noisy = any(part._aleatoric is not None for part in parts)
    aleatoric = torch.cat([part.aleatoric_var for part in parts]) if noisy else None
    skew = tally = None
    # Each capture has its own plan, and each batch its own size, so the parts may differ in what they keep.
    if any(part._skew is not None for part in parts):
        skew = Skew.joined([part._full_skew or Skew.none(part._epistemic, part._structure) for part in parts])
    if any(part._tally for part in parts):
        tally = Tally.joined([part._tally or _tallied(part) for part in parts])
    return Moments.trusted(mean, var, correlation, link, aleatoric, first._scores, skew, tally)


def _tallied(whole: Moments) -> Tally:
    """Of a result that kept all its samples."""
    correlation, tallying = whole._structure, Tallying(whole.shape, whole._kind, class_axis(whole, None))
    for apart in correlation.deviations(whole._epistemic, 0, len(correlation.columns)):
        tallying.add(widened(whole.mean) + apart, apart)
    return tallying.tally(torch.zeros_like(whole._epistemic), len(correlation.columns))


def class_axis(result: Moments, default: int | None) -> int | None:
    """The `dim` to pass to `probs`: the one that a final softmax or sigmoid fixes, or else `default`."""
    return default if result._link is None else result._link.dim


def sampled_probabilities(result: Moments, dim: int | None) -> Iterator[Tensor]:
    """The class probabilities of the samples that a result of `monte_carlo` kept, in batches."""
    axis, kind = result._class_axis(dim), result._kind
    return (values for values, _ in classification.probability_points(result._as_logits, axis, kind))


def _parts(x: Moments) -> dict[str, Any]:
    parts: dict[str, Any] = {"mean": x.mean, "var": x._epistemic, "correlation": x._correlation}
    parts |= {"aleatoric_var": x._aleatoric, "logits": x._link and x._link.logits, "scores": x._scores}
    return parts | {"skew": x._skew, "tally": x._tally}


def _flatten(moments: Moments) -> tuple[list[Any], tuple[Any, ...]]:
    present, link = {name: x for name, x in _parts(moments).items() if x is not None}, moments._link
    return list(present.values()), (tuple(present), None if link is None else (link.kind, link.dim))


def _unflatten(children: Any, context: Any) -> Moments:
    part: Any = dict(zip(context[0], children, strict=True)).get
    link = None if context[1] is None else Link(*context[1], logits=part("logits"))  # type: ignore[misc]
    mean, var, correlation = map(part, ("mean", "var", "correlation"))
    others = map(part, ("aleatoric_var", "scores", "skew", "tally"))
    return Moments.trusted(mean, var, correlation, link, *others)


register_container(Moments, _flatten, _unflatten)
