"""The time of `monte_carlo` over that of one tiled batch in plain PyTorch, with its mean and variance."""

from functools import partial
from itertools import product

import torch

import avp_fx
from benchmarks import workloads
from benchmarks.measuring import samples_of, seconds, with_dropout
from benchmarks.reporting import command_line, report


def tiled(noisy, x, count):
    samples = samples_of(noisy, (x,), count)
    return samples.mean(0), samples.var(0)


def row(model, x, count):
    plain = seconds(partial(tiled, with_dropout(model), x, count))
    found = {"rows": len(x), "samples": count, "tiled, ms": 1e3 * plain}
    for label, stratified in (("stratified", True), ("independent", False)):
        sampler = avp_fx.monte_carlo(model, count, stratified=stratified, compile=False)
        sampler(x)  # A GPU records the second call.
        found[label] = seconds(partial(sampler, x)) / plain
    return found


@torch.no_grad()
def main():
    parser = command_line(__doc__)
    names = ["mlp", "cnn", "lstm", "encoder", "unet"]
    parser.add_argument("names", nargs="*", default=names, help=", ".join(workloads.LOCAL))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--samples", type=int, nargs="+", default=[2, 32])
    parser.add_argument("--bfloat16", action="store_true")
    args = parser.parse_args()
    rows, dtype = [], torch.bfloat16 if args.bfloat16 else torch.float32
    for name in args.names[: 1 if args.quick else None]:
        model, (x,) = workloads.load(name, args.device)
        for batch, count in product((x[:1], x), args.samples):
            rows.append({"workload": name} | row(model.to(dtype), batch.to(dtype), count))
    report("sampling", rows, args.device, digits=".2f")


if __name__ == "__main__":
    main()
