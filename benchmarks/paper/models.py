"""The convolutional networks of the experiments, trained, and the methods that are compared on them."""

import warnings

import torch
import torch.nn.functional as F

import avp_fx
from benchmarks import networks, scenes
from benchmarks.paper.datasets import VOID
from benchmarks.training import trained

warnings.simplefilter("ignore", avp_fx.DroppedCorrelationWarning)

CAMVID_DROPOUT = {"central": {"central": 0.5}, "classifier": {"last": 0.5}}
DIGIT_DROPOUT = {"early": (0.3, 0, 0), "central": (0, 0.3, 0), "last": (0, 0, 0.3), "all": (0.1, 0.2, 0.4)}


def segnet(position, x, y, quick, withheld=()):
    torch.manual_seed(0)
    y = y.masked_fill(torch.isin(y, torch.tensor(withheld, dtype=torch.long)), VOID)
    # The square root of median-frequency balancing: the plain one costs a short run its accuracy.
    counts = y.flatten().bincount()[: VOID - len(withheld)].float()
    weight = (counts.median() / counts).sqrt()
    return trained(
        f"camvid-{position}-{len(weight)}",
        networks.SegNet(len(weight), **CAMVID_DROPOUT[position]),
        torch.cat([x, x.flip(-1)]),
        torch.cat([y, y.flip(-1)]),
        lambda logits, labels: F.cross_entropy(logits, labels, weight, ignore_index=VOID),
        steps=30 if quick else 1500,
        batch=4,
        rate=1e-2,
    )


def digit_classifier(position, x, y, quick, seed=0):
    torch.manual_seed(seed)
    model = networks.cnn(28, DIGIT_DROPOUT[position])
    return trained(f"mnist-{position}-{seed}", model, x, y, F.cross_entropy, 30 if quick else 600)


def depth_regressor(quick):
    torch.manual_seed(0)
    x, _, depth = scenes.render(400)
    model = networks.UNet(1, central=0.0, last=0.2)
    return trained("depth", model, x, depth, F.l1_loss, 30 if quick else 500, batch=8, rate=1e-2)


def methods(model, *sample_counts):
    """The paper uses its diagonal form on convolutional networks."""
    propagated = {
        "paper": avp_fx.transform(model, cov="diag", method="taylor"),
        "avp_fx": avp_fx.transform(model),
    }
    return propagated | {f"MC {n}": avp_fx.monte_carlo(model, n, stratified=False) for n in sample_counts}


def summaries(net, x, batch):
    """Class probabilities, their entropy and the mutual information, with the classes on axis 1."""
    return avp_fx.predict(
        net, x.split(batch), reduce=lambda out: (out.probs(1), out.entropy(1), out.mutual_information(1))
    )
