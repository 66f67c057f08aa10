"""`check`: a transformed model against Monte-Carlo, on the user's own inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch import Tensor

from avp_fx.api.sampling import MonteCarlo
from avp_fx.api.transformed import Transformed
from avp_fx.core.devices import precise
from avp_fx.core.errors import OptionError, UntrackedAxisError
from avp_fx.core.numerics import TINY, widened
from avp_fx.core.options import require_count
from avp_fx.core.progress import stages_shown
from avp_fx.core.storage import Stored
from avp_fx.core.structure import split
from avp_fx.core.tables import Printable, Table
from avp_fx.results.result import Moments, class_axis, sampled_probabilities
from avp_fx.runtime.capturing_module import as_call

_MEANINGS = {
    "mean_err": "error of the mean, in true deviations",
    "std_err": "error of the deviation, in true deviations",
    "bias": "median of deviation / true deviation; 1 is right",
    "low": "5th percentile of that ratio",
    "rank_correlation": "whether the same entries are the uncertain ones",
}


@dataclass(frozen=True, repr=False)
class Report(Printable, Stored):
    """Over all the output entries that vary. The sampling's own noise is taken out of the errors."""

    mean_err: float
    """The root-mean-square error of the mean, over the true deviation."""
    std_err: float
    """The same, of the deviation."""
    bias: float
    """The median of the deviation over the true one."""
    low: float
    """The 5th percentile of that ratio: how overconfident the worst entries are."""
    rank_correlation: float
    """Spearman's, between the deviations and the true ones."""
    worth: float
    """How many independent samples have the same total error; at most `samples`."""
    samples: int
    std: Tensor = field(compare=False)
    sampled_std: Tensor = field(compare=False)
    probs_err: float | None = None
    """With the first output read as a classifier's: the error of `probs`, over its true deviation."""
    probs_worth: float | None = None
    info_err: float | None = None
    """The root-mean-square error of `mutual_information`, over its true root mean square."""
    info_worth: float | None = None
    class_dim: int | None = None
    """The axis that was taken to hold the classes. None: each entry is a binary label."""

    def blocks(self) -> Sequence[str | Table]:
        header = "figure", "value", "meaning"
        rows = [(name, f"{getattr(self, name):.3f}", meaning) for name, meaning in _MEANINGS.items()]
        rows.append(self._worth("worth", "mean and deviation"))
        title = f"avp_fx against {self.samples:,} Monte-Carlo samples"
        blocks: list[str | Table] = [title, Table(header, rows)]
        if self.info_err is None:
            return blocks
        rows = [
            ("probs_err", f"{self.probs_err:.3f}", "error of the probabilities, in true deviations"),
            self._worth("probs_worth", "probabilities"),
            ("info_err", f"{self.info_err:.3f}", "error of the mutual information, over its true size"),
            self._worth("info_worth", "mutual information"),
        ]
        return [
            *blocks,
            f"If the model is a classifier, read with dim={self.class_dim}:",
            Table(header, rows),
        ]

    def _worth(self, name: str, of_what: str) -> tuple[str, str, str]:
        worth = getattr(self, name)
        shown = f"{worth:,.0f}" + (" or more" if worth >= self.samples else "")
        return name, shown, f"independent samples with the same error in the {of_what}"


@torch.no_grad()
def check(
    net: Transformed,
    /,
    *args: Any,
    samples: int = 1024,
    progress: bool = True,
    class_dim: int | Literal["auto"] | None = "auto",
    **kwargs: Any,
) -> Report:
    """Compares `net(*args, **kwargs)`, before any calibration, with `samples` stratified runs.

    The first output that varies is also read as a classifier's, with `class_dim` as the `dim` of its `probs`.
    By default that is the axis of a final softmax, or axis 1 of a map, or else the last.
    """
    if not isinstance(net, Transformed):
        raise OptionError(f"check takes the result of avp_fx.transform, not a {type(net).__name__}.")
    require_count("samples", samples, least=8)
    call = as_call(args, kwargs)
    sampler = MonteCarlo(net.source, samples // 2, True, progress, False, net.select, net.rates)
    with stages_shown(progress):
        outputs = [net.prepared(call)(call.tensors), sampler(*args, **kwargs), sampler(*args, **kwargs)]
    ours, *halves = ([x for x in split(output, "output")[0] if isinstance(x, Moments)] for output in outputs)

    mean, first_mean, second_mean = (_joined([x.mean for x in run]) for run in (ours, *halves))
    std, first_std, second_std = (_joined([x.std for x in run]) for run in (ours, *halves))
    fourth = _joined([x.fourth_moment() for x in halves[0]])
    true_std = ((first_std.square() + second_std.square()) / 2).sqrt()
    # Sampling a constant leaves a deviation of the size of its rounding.
    varies = true_std > 1e-6 * first_mean.abs()
    if not bool(varies.any()):
        raise OptionError("No output varies under sampling on these inputs, so there is nothing to compare.")
    scale = true_std[varies].square().sum()

    def squared_error(found: Tensor, first: Tensor, second: Tensor) -> float:
        # The two halves err independently, so their noise drops out of this product.
        return max(0.0, float(((found - first) * (found - second))[varies].sum() / scale))

    errors = squared_error(mean, first_mean, second_mean), squared_error(std, first_std, second_std)
    # T independent samples miss the mean by var / T and the deviation by (μ₄ / var − var) / 4T, squared.
    var = first_std[varies].square()
    one_sample = 1 + float((fourth[varies] / var - var).nan_to_num(0).sum() / (4 * scale))
    std, true_std = std[varies], true_std[varies]
    ratios = (std / true_std).sort().values
    ranks = torch.stack([precise(x.argsort().argsort()) for x in (std, true_std)])
    bias, low = float(ratios[len(ratios) // 2]), float(ratios[len(ratios) // 20])
    agreement = float(ranks.corrcoef()[0, 1]) if len(ratios) > 1 else 1.0
    worth = one_sample / max(sum(errors), one_sample / samples)
    report = Report(errors[0] ** 0.5, errors[1] ** 0.5, bias, low, agreement, worth, samples, std, true_std)
    if class_dim == "auto" and net.calibration is not None and net.calibration.temperature is None:
        return report  # It was calibrated as a regression.
    found, *sampled = next(runs for runs in zip(ours, *halves, strict=True) if bool(runs[1].var.any()))
    return replace(report, **_as_classifier(found, sampled, class_dim, samples))


def _as_classifier(found: Moments, halves: Sequence[Moments], dim: Any, samples: int) -> dict[str, Any]:
    if dim == "auto":
        ndim = found.mean.ndim
        dim = class_axis(found, None if ndim < 2 else 1 if ndim > 3 else -1)
    try:
        probs = [precise(x.probs(dim)) for x in (found, *halves)]
        information = [precise(x.mutual_information(dim)) for x in (found, *halves)]
    except UntrackedAxisError:
        return {}
    probs_var, info_var, info_bias = _errors_of_one_sample(halves[0], dim)
    info_size = float((information[1] * information[2]).sum())
    if not (probs_var > 0 and info_size > 0):
        return {}
    probs_error, info_error = (max(0.0, float(((x - a) * (x - b)).sum())) for x, a, b in (probs, information))
    # T samples have the squared error var / T + bias / T². This solves for 1 / T.
    inverse = 2 * info_error / (info_var + math.sqrt(info_var**2 + 4 * info_bias * info_error) + TINY)
    return {
        "probs_err": math.sqrt(probs_error / probs_var),
        "probs_worth": 1 / max(probs_error / probs_var, 1 / samples),
        "info_err": math.sqrt(info_error / info_size),
        "info_worth": 1 / min(1, max(inverse, 1 / samples)),
        "class_dim": dim,
    }


def _errors_of_one_sample(sampled: Moments, dim: int | None) -> tuple[float, float, float]:
    """Summed over the rows: the variance of `probs`, and the information's variance and squared bias.

    The information is the mean of each sample's divergence from the mean probabilities p. Taking p from the
    same T samples lowers it by Σ Var(pₖ) / 2 T pₖ.
    """
    mean, count = widened(sampled.probs(dim)), 0
    is_binary = dim is None or sampled.shape[dim] == 1 or class_axis(sampled, dim) is None
    axis = -1 if is_binary else dim % mean.ndim - mean.ndim  # type: ignore[operator]

    def whole(probs: Tensor) -> Tensor:
        return precise(torch.stack([probs, 1 - probs], -1) if is_binary else probs).clamp_min(TINY)

    centre = whole(mean)
    var = first = second = centre.new_zeros(())
    for probs in map(whole, sampled_probabilities(sampled, dim)):
        divergence, count = (probs * (probs / centre).log()).sum(axis), count + len(probs)
        var = var + (probs - centre).square().sum(0)
        first, second = first + divergence.sum(0), second + divergence.square().sum(0)
    bias = (var / count / (2 * centre)).sum(axis)
    info_var = (second / count - (first / count).square()).sum()
    return float(var.sum()) / count / (1 + is_binary), float(info_var), float(bias.square().sum())


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([precise(x.flatten()) for x in tensors])
