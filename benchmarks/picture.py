"""Draws the README's picture: a U-Net's mutual information on a rendered scene, by each method."""

import torch

import avp_fx
from benchmarks import workloads
from benchmarks.paper.models import methods
from benchmarks.reporting import output_path


@torch.no_grad()
def main():
    model, (x,) = workloads.load("unet")
    paper, ours, sampled = (net(x[:1]) for net in methods(model, 1000).values())
    results = {"1,000 samples": sampled, "avp_fx, one call": ours, "diagonal propagation": paper}
    maps = {title: out.mutual_information(1)[0] for title, out in results.items()}
    figure = avp_fx.plot.uncertainty_map(x[0], maps, prediction=ours.probs(1)[0].argmax(0))
    figure.savefig(output_path("uncertainty.png"), dpi=70)


if __name__ == "__main__":
    main()
