"""Does it matter where dropout is? One CNN on MNIST, with its one dropout early, central or last."""

import torch
import torch.nn.functional as F
from sklearn.metrics import roc_auc_score

from benchmarks.measuring import seconds
from benchmarks.paper import datasets, models
from benchmarks.reporting import command_line, report

COLUMNS = "accuracy", "log-loss", "AUROC, errors", "AUROC, letters"


def scores(net, digits, labels, letters):
    """Errors are ranked by entropy, and letters by mutual information."""
    probs, entropy, information = models.summaries(net, torch.cat([digits, letters]), 100)
    probs, is_letter = probs[: len(digits)], torch.arange(len(probs)) >= len(digits)
    wrong = probs.argmax(1) != labels
    return [
        1 - float(wrong.float().mean()),
        float(F.nll_loss(probs.log(), labels)),
        roc_auc_score(wrong, entropy[: len(digits)]),
        roc_auc_score(is_letter, information),
    ]


@torch.no_grad()
def main():
    args = command_line(__doc__, datasets.DIGITS).parse_args()
    x, y, digits, labels, letters = datasets.digits(args.folder)
    test = [
        part[: 200 if args.quick else count]
        for part, count in ((digits, 2000), (labels, 2000), (letters, 500))
    ]
    rows = []
    for position in ("early", "central", "last"):
        seeds = range(2 if args.quick else 3)
        runs = [
            models.methods(models.digit_classifier(position, x, y, args.quick, seed), 30) for seed in seeds
        ]
        for name, net in runs[0].items():
            stds, means = torch.std_mean(torch.tensor([scores(nets[name], *test) for nets in runs]), 0)
            found = {column: f"{m:.3f} ± {s:.3f}" for column, m, s in zip(COLUMNS, means, stds, strict=True)}
            took = 1e3 * seconds(lambda net=net: net(digits[:100]))
            rows.append({"dropout": position, "method": name} | found | {"ms for 100": took})
    report("position", rows, digits=".3g")


if __name__ == "__main__":
    main()
