"""The first call, in seconds and over the time of a plain export. The encoders show its growth with depth."""

import time
from functools import partial

import torch
from torch import nn

import avp_fx
from benchmarks import workloads
from benchmarks.measuring import seconds
from benchmarks.reporting import command_line, report


def encoder(depth, device):
    """Untrained, since the time does not depend on the weights."""
    layer = nn.TransformerEncoderLayer(128, 4, 256, batch_first=True)
    model = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
    return model.eval().to(device), (torch.randn(4, 16, 128, device=device),)


def row(name, model, inputs, compile):
    net, start = avp_fx.transform(model, compile=compile), time.perf_counter()
    net(*inputs)
    first = time.perf_counter() - start
    found = {"workload": name, "first call, s": first, "later calls, s": seconds(partial(net, *inputs))}
    return found | {"exports": first / seconds(partial(torch.export.export, model, inputs))}


@torch.no_grad()
def main():
    parser = command_line(__doc__)
    parser.add_argument("names", nargs="*", default=[], help=", ".join(workloads.ALL))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compile", action="store_true")
    args = parser.parse_args()
    # PyTorch imports much on its first export.
    row("", *encoder(1, args.device), False)
    depths = [2] if args.quick else [6, 24]
    rows = [row(f"encoder, {n} layers", *encoder(n, args.device), args.compile) for n in depths]
    rows += [row(name, *workloads.load(name, args.device), args.compile) for name in args.names]
    report("starting", rows, args.device, digits=".3g")


if __name__ == "__main__":
    main()
