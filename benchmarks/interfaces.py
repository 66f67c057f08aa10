"""The time of each interface, in the model's own forward passes, for one row and for a large batch."""

import torch

import avp_fx
from benchmarks import workloads
from benchmarks.measuring import seconds
from benchmarks.reporting import command_line, report


def interfaces(model, x, compile):
    net, frozen = avp_fx.transform(model, compile=False), avp_fx.transform(model, compile=False).freeze()
    out = net(x)

    @torch.enable_grad()
    def backward():
        result = net(x)
        torch.autograd.grad((result.mean + result.var).sum(), list(model.parameters()))

    found = {"eager": lambda: net(x), "frozen": lambda: frozen(x)}
    if compile:
        compiled = avp_fx.transform(model, compile=True).freeze()
        backend = torch.compile(avp_fx.stochastic(model), backend="avp")
        found |= {"compiled, frozen": lambda: compiled(x), "backend": lambda: avp_fx.moments(backend(x))}
    found |= {"predict": lambda: avp_fx.predict(net, x.tensor_split(min(4, len(x))), progress=False)}
    # A result that has been read already would answer from what it remembers.
    summaries = {
        name: lambda name=name: getattr(out.detach(), name)(1)
        for name in ("probs", "entropy", "mutual_information")
    }
    return found | {"backward": backward} | summaries


def wrapper_microseconds(device):
    """On a model so small that the difference shows."""
    net = avp_fx.transform(torch.nn.Dropout(), compile=False).freeze()
    x = torch.ones(1, 4, device=device)
    net(x)
    graph = net.cache.latest._runner.for_sizes({})
    return 1e6 * (seconds(lambda: net(x)) - seconds(lambda: graph(x)))


@torch.no_grad()
def main():
    parser = command_line(__doc__)
    parser.add_argument(
        "names", nargs="*", default=["mlp", "cnn", "unet_head"], help=", ".join(workloads.LOCAL)
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument(
        "--compile", action="store_true", help="also time the compiled module and the backend"
    )
    args = parser.parse_args()
    rows = []
    for name in args.names[: 1 if args.quick else None]:
        model, (x,) = workloads.load(name, args.device)
        for batch in (x[:1], torch.cat([x] * 8)):
            torch.compiler.reset()
            forward = seconds(lambda model=model, batch=batch: model(batch))
            times = {
                label: seconds(run) / forward for label, run in interfaces(model, batch, args.compile).items()
            }
            rows.append({"workload": name, "rows": len(batch), "forward, ms": 1e3 * forward} | times)
    report("interfaces", rows, args.device, digits=".2f")
    print(f"A frozen module's wrapper takes {wrapper_microseconds(args.device):.0f} µs.")


if __name__ == "__main__":
    main()
