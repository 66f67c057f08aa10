"""On the UCI sets: epistemic plus aleatoric variance against either alone, and conformal coverage."""

import torch

import avp_fx
from benchmarks.paper.uci import METHODS, every_set
from benchmarks.reporting import report


def fitted_noise_only(trained, mean):
    """A fairer rival than the grid's 1/τ: each half of the test rows takes the other's mean squared error."""
    squares = (mean - trained.y).square()
    var = torch.empty_like(squares)
    for half in (0, 1):
        var[:, half::2] = squares[:, 1 - half :: 2].mean(1, keepdim=True)
    return var


def coverage(trained):
    """Of 90 % intervals: each tenth of a split's test rows, after calibration on the rest."""
    shares = []
    for net, x, y in zip(
        trained.transformed(), trained.x, (trained.y / trained.unit)[..., None], strict=True
    ):
        for fold in range(10):
            held = torch.arange(len(x)) % 10 == fold
            avp_fx.calibrate(net, [(x[~held], y[~held])], conformal=True, progress=False)
            low, high = net(x[held]).interval(0.9)
            shares.append(((low <= y[held]) & (y[held] <= high)).float().mean())
    return float(torch.stack(shares).mean())


@torch.no_grad()
def main():
    rows = []
    for trained in every_set(__doc__):
        found = {name: trained.propagated(**options) for name, options in METHODS.items()}
        mean, var = found["avp_fx"]
        alone = {
            "epistemic": var,
            "aleatoric": trained.noise_var,
            "refitted": fitted_noise_only(trained, mean),
        }
        row = {"set": trained.name} | {
            name: trained.log_likelihood(mean, part) for name, part in alone.items()
        }
        for name, (mean, var) in (found | {"MC": trained.sampled()[:2]}).items():
            row[f"sum, {name}"] = trained.log_likelihood(mean, var + trained.noise_var)
        rows.append(row | {"90 % coverage": coverage(trained)})
    report("aleatoric", rows, digits=".3f")


if __name__ == "__main__":
    main()
