"""`check`: a transformed model against Monte-Carlo, on the user's own inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from avp_fx.api.sampling import MonteCarlo
from avp_fx.api.transformed import Transformed
from avp_fx.core.errors import OptionError
from avp_fx.core.options import require_count
from avp_fx.core.storage import Stored
from avp_fx.core.structure import split
from avp_fx.core.tables import Printable, Table
from avp_fx.results.result import Moments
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

    def blocks(self) -> Sequence[str | Table]:
        worth = f"{self.worth:,.0f}" + (" or more" if self.worth >= self.samples else "")
        rows = [(name, f"{getattr(self, name):.3f}", meaning) for name, meaning in _MEANINGS.items()]
        rows.append(("worth", worth, "independent samples with the same error"))
        title = f"avp_fx against {self.samples:,} Monte-Carlo samples"
        return [title, Table(("figure", "value", "meaning"), rows)]


@torch.no_grad()
def check(
    net: Transformed, /, *args: Any, samples: int = 1024, progress: bool = True, **kwargs: Any
) -> Report:
    """Compares `net(*args, **kwargs)`, before any calibration, with `samples` stratified runs."""
    if not isinstance(net, Transformed):
        raise OptionError(f"check takes the result of avp_fx.transform, not a {type(net).__name__}.")
    require_count("samples", samples, least=8)
    call = as_call(args, kwargs)
    sampler = MonteCarlo(net.source, samples // 2, True, progress, False, net.select, net.rates)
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
    ranks = torch.stack([x.argsort().argsort().double() for x in (std, true_std)])
    bias, low = float(ratios[len(ratios) // 2]), float(ratios[len(ratios) // 20])
    agreement = float(ranks.corrcoef()[0, 1]) if len(ratios) > 1 else 1.0
    worth = one_sample / max(sum(errors), one_sample / samples)
    return Report(errors[0] ** 0.5, errors[1] ** 0.5, bias, low, agreement, worth, samples, std, true_std)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.flatten().cpu().double() for x in tensors])
