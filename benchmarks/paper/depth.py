"""Dense regression with one dropout before the last convolution. The depth scenes are rendered."""

import torch

from benchmarks import scenes
from benchmarks.measuring import samples_of, seconds, with_dropout
from benchmarks.paper import models
from benchmarks.reporting import command_line, report


def truth(model, x, count):
    """From plain PyTorch, with the features before the dropout computed once."""
    features, head = [], with_dropout(torch.nn.Sequential(model.last, model.head))
    with model.last.register_forward_pre_hook(lambda _, inputs: features.extend(inputs)):
        model(x)
    samples = torch.cat([samples_of(head, features, 10) for _ in range(count // 10)])
    return samples.mean(0), samples.std(0)


@torch.no_grad()
def main():
    quick = command_line(__doc__).parse_args().quick
    model, (x, _, depth) = models.depth_regressor(quick), scenes.render(2, seed=1)
    mean, std = truth(model, x, 200 if quick else 10_000)
    rows = []
    for name, net in models.methods(model, 2, 10, 50, 250, *([] if quick else [1000])).items():
        out = net(x)
        rows.append(
            {
                "method": name,
                "error of the mean": float((out.mean - mean).norm() / std.norm()),
                "error of the deviation": float((out.std - std).norm() / std.norm()),
                "depth RMSE": float((out.mean - depth).square().mean().sqrt()),
                "ms an image": 1e3 * seconds(lambda net=net: net(x)) / len(x),
            }
        )
    report("depth", rows, digits=".3f")


if __name__ == "__main__":
    main()
