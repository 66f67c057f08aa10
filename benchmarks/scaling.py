"""At ten times the batch, the pixels or the depth: how time and memory grow, over the model's own growth."""

import torch

import avp_fx
from benchmarks import networks
from benchmarks.measuring import peak_bytes, seconds
from benchmarks.reporting import command_line, report

# Cost does not depend on the weights, so these are untrained.
SIZES = {
    "batch, MLP": lambda n: (networks.mlp(10, 256, 4, 1, 0.1), (512 * n, 10)),
    "batch, CNN": lambda n: (networks.cnn(28), (32 * n, 1, 28, 28)),
    "pixels, U-Net": lambda n: (networks.UNet(5), (1, 3, 96, 128 * n)),
    "pixels, U-Net on a large image": lambda n: (networks.UNet(5), (1, 3, 512, 104 * n)),
    "depth, MLP": lambda n: (networks.mlp(10, 256, 1 + 4 * n, 1, 0.1), (512, 10)),
}


def costs(model, shape, device):
    """Rows for time and memory; columns for avp_fx and the model."""
    model, x = model.eval().to(device), torch.randn(shape, device=device)
    runs = [lambda run=run: run(x) for run in (avp_fx.transform(model, compile=False), model)]
    return torch.tensor([[measure(run) for run in runs] for measure in (seconds, peak_bytes)])


@torch.no_grad()
def main():
    parser = command_line(__doc__)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    rows = []
    for name, build in list(SIZES.items())[: 1 if args.quick else None]:
        growth = costs(*build(10), args.device) / costs(*build(1), args.device)
        time, memory = (growth[:, 0] / growth[:, 1]).tolist()
        rows.append({"ten times the": name, "time": time, "memory": memory})
    report("scaling", rows, args.device, digits=".2f")


if __name__ == "__main__":
    main()
