"""Before and after `net.tune`, on inputs that the fit never saw, beside plain and stratified sampling."""

import time

import torch

import avp_fx
from benchmarks import rivals, workloads
from benchmarks.compare import measured, truth_of
from benchmarks.reporting import command_line, report


def rows(name, device, quick, compile):
    model, inputs = workloads.load(name, device)
    truth, samplers = truth_of(name, model, inputs, quick), {}
    for label, build in (("plain MC", rivals.plain), ("monte_carlo", rivals.stratified)):
        row = measured(label, build(model, inputs, 16, compile), truth, repeats=3)
        samplers[f"× {label}"] = row["ms"] / row["worth"]
    net, start = avp_fx.transform(model, compile=compile), time.perf_counter()
    net.tune(*workloads.unseen(name, device))
    took = {"tuning, s": time.perf_counter() - start}
    for label, own in (("untuned", avp_fx.transform(model, compile=compile)), (str(net.tuning.recipe), net)):
        row = measured(label, rivals.module(own, inputs), truth)
        faster = {key: per_sample * row["worth"] / row["ms"] for key, per_sample in samplers.items()}
        figures = {key: row[key] for key in ("method", "worth", "bias", "ms")}
        yield {"workload": name} | figures | faster | (took if own is net else {})


@torch.no_grad()
def main():
    parser = command_line(__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(["unet", *workloads.HUB]))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compile", action="store_true", help="compile avp_fx and both samplers")
    args = parser.parse_args()
    names = args.names or (["unet"] if args.quick else ["unet", "embeddings", "gpt2"])
    found = [row for name in names for row in rows(name, args.device, args.quick, args.compile)]
    report("tuning", found, args.device)


if __name__ == "__main__":
    main()
