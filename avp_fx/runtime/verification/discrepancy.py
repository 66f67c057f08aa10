"""How far a mean and a variance are from some samples, and how sure of that the samples make us.

Both figures are over all the entries of one output. With V the samples' summed variance:

    ratio = √(Σ var / V),    shift = √((Σ (mean − the samples' mean)² − V / n) / V)
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

# Enough for an overall figure, and few enough to keep a thousand samples of them.
_MOST_ENTRIES = 2**13
_LEAST_DEVIATION = 1e-6
_MOST_UNSEEN_EVENTS = 5
_ENOUGH_FOR_A_TAIL, _ERROR_OF_A_HEAVY_TAIL = 256, 0.12


class Limits(NamedTuple):
    ratio: float
    shift: float

    def widened(self, factor: float) -> "Limits":
        return Limits(self.ratio**factor, self.shift * factor)


class Discrepancy(NamedTuple):
    ratio: float = 1.0
    """Of the deviation to the samples'."""
    shift: float = 0.0
    """Of the mean, in deviations."""
    ratio_error: float = 0.0
    """The standard error of the ratio's logarithm."""
    shift_error: float = 0.0

    def share(self, limits: Limits, doubt: float = 0.0) -> float:
        """How much of the limits it uses up, after `doubt` standard errors are taken off."""
        ratio = (abs(math.log(self.ratio)) - doubt * self.ratio_error) / math.log(limits.ratio)
        return max(ratio, (self.shift - doubt * self.shift_error) / limits.shift)

    def __str__(self) -> str:
        if math.isinf(self.shift):
            return "it is not finite where the samples are"
        return (
            f"its deviation is {self.ratio:.3g} times the samples', "
            f"and its mean is off by {self.shift:.2g} deviations"
        )


def thinned(tensor: Tensor, lead: int = 0) -> Tensor:
    """Entries that are spread over every axis after the `lead` ones, on the CPU."""
    flat = tensor.detach().reshape(*tensor.shape[:lead], math.prod(tensor.shape[lead:]))
    stride = max(1, flat.shape[-1] // _MOST_ENTRIES)
    while math.gcd(stride, flat.shape[-1]) > 1:
        stride += 1
    return flat[..., ::stride].cpu().clone()


def discrepancy(
    mean: Tensor, var: Tensor, samples: Tensor, unseen: float = 0.0, eps: float = 0.0
) -> Discrepancy:
    """Of thinned moments from thinned `samples`. `unseen` is a variance too small for them to judge.

    `eps` is that of the coarsest type which they have passed through.
    """
    count, precision = len(samples), max(4 * torch.finfo(samples.dtype).eps, 4 * eps, 1e-5)
    finite = samples.isfinite().all(0)
    mean, var, samples = mean[finite].double(), var[finite].double(), samples[:, finite].double()
    if not bool((mean.isfinite() & var.isfinite()).all()):
        return Discrepancy(shift=math.inf)
    centre = samples.mean(0)
    squares, rounding = (samples - centre).square() * (count / (count - 1)), precision * centre.abs()
    # An event of chance q moves the mean by √q deviations. Where that is all, no sample need have shown it.
    is_still, moved = (samples == samples[0]).all(0), ((mean - centre).abs() - rounding).clamp_min(0).square()
    is_unseen = is_still & (moved > 0) & (moved * count < _MOST_UNSEEN_EVENTS * var)
    varies = (var > 0) | ~is_still
    floor = unseen + float(rounding[varies].square().sum()) + max(1, len(centre)) * _LEAST_DEVIATION**2
    totals = squares[:, varies].sum(1)
    true = float(totals.mean())
    found = min(float(var.sum()), max(true, float(var[~is_unseen].sum())))
    missed = float(moved[~is_unseen].sum()) - true / count
    # A rare event that no sample shows moves the mean too, so our own deviation bounds the scale.
    shift = math.sqrt(max(0.0, missed) / (max(true, found / 2) + floor))
    # A few samples also misjudge their own scatter.
    ratio_error = float(totals.std()) / math.sqrt(count) / (2 * (true + floor)) * (1 + 8 / count)
    if found > true and count >= _ENOUGH_FOR_A_TAIL:
        # If a handful of so many samples hold the variance, the tail beyond them may hold far more.
        ratio_error *= 1 + (ratio_error / _ERROR_OF_A_HEAVY_TAIL) ** 2
    return Discrepancy(math.sqrt((found + floor) / (true + floor)), shift, ratio_error, count**-0.5)
