"""Out of distribution: notMNIST's letters among MNIST's digits, and CamVid classes withheld from training."""

import torch
from sklearn.metrics import roc_auc_score

import avp_fx
from benchmarks.paper import datasets, models
from benchmarks.reporting import command_line, report


def tuned(model, x):
    return {"avp_fx, tuned": avp_fx.transform(model).tune(x)}


def letters(folder, quick):
    x, y, known, _, unknown = datasets.digits(folder)
    count = 50 if quick else 1000
    images, is_letter = torch.cat([known[:count], unknown[:count]]), torch.arange(2 * count) >= count
    model = models.digit_classifier("all", x, y, quick)
    for name, net in (models.methods(model, 30, 1000) | tuned(model, x[:256])).items():
        _, entropy, information = models.summaries(net, images, 50)
        yield {
            "method": name,
            "AUROC, entropy": roc_auc_score(is_letter, entropy),
            "AUROC, mutual information": roc_auc_score(is_letter, information),
        }


def withheld_classes(folder, quick):
    withheld = datasets.PEDESTRIAN, datasets.BICYCLIST
    seen, labels = datasets.camvid(folder, "train")
    model = models.segnet("central", seen, labels, quick, withheld)
    x, y = (part[:: 60 if quick else 3] for part in datasets.camvid(folder, "test"))
    is_new = torch.isin(y, torch.tensor(withheld))[y != datasets.VOID]
    for name, net in (models.methods(model, 50) | tuned(model, seen[:: 60 if quick else 6])).items():
        entropy, information = (part[y != datasets.VOID] for part in models.summaries(net, x, 2)[1:])
        yield {
            "method": name,
            "information, known": float(information[~is_new].mean()),
            "information, withheld": float(information[is_new].mean()),
            "AUROC, entropy": roc_auc_score(is_new, entropy),
            "AUROC, mutual information": roc_auc_score(is_new, information),
        }


@torch.no_grad()
def main():
    args = command_line(__doc__, f"{datasets.DIGITS}; and CamVid/").parse_args()
    report("ood-letters", list(letters(args.folder, args.quick)), digits=".3f")
    report("ood-camvid", list(withheld_classes(args.folder / "CamVid", args.quick)), digits=".3f")


if __name__ == "__main__":
    main()
