"""avp_fx beside samplers and other propagation libraries: error, time, peak memory and first-call time."""

import time
import warnings
from functools import partial

import matplotlib.pyplot as plt
import torch
from tqdm import tqdm

import avp_fx
from benchmarks import rivals, workloads
from benchmarks.measuring import Truth, peak_bytes, sampled_moments, samples_of, seconds, with_dropout
from benchmarks.reporting import command_line, output_path, report
from benchmarks.training import cached

SAMPLERS = {"plain MC": rivals.plain, "monte_carlo": rivals.stratified, "baal": rivals.baal}
INPUT_STD = 0.2


def measured(method, run, truth, repeats=1):
    """A sampler's error is averaged over `repeats` runs."""
    start = time.perf_counter()
    results = [run()]
    first_call = time.perf_counter() - start
    results += [run() for _ in range(repeats - 1)]
    return {
        "method": method,
        "worth": repeats / sum(1 / truth.worth(*result) for result in results),
        "bias": truth.bias(results[0][1]),
        "ms": 1e3 * seconds(run),
        "MiB": peak_bytes(run) / 2**20,
        "first call, s": first_call,
    }


def against_samplers(model, inputs, truth, compile):
    """A sampler's time and worth are both proportional to its samples: hence its time at our error."""
    ours = measured("avp_fx", rivals.module(avp_fx.transform(model, compile=compile), inputs), truth)
    yield ours
    samples = 16 if ours["worth"] < 100 else 64
    for name, build in SAMPLERS.items():
        if name == "baal" and any(isinstance(m, torch.nn.MultiheadAttention) for m in model.modules()):
            continue  # its cache hides the weights that PyTorch's attention reads
        row = measured(f"{name}, {samples}", build(model, inputs, samples, compile), truth, repeats=3)
        yield row | {"avp_fx is faster by": row["ms"] / row["worth"] * ours["worth"] / ours["ms"]}


def against_libraries(model, inputs, truth, compile):
    """These take uncertain inputs only. Each is set beside the setting of avp_fx that matches its error."""
    (x,) = inputs

    def ours(**options):
        net = avp_fx.transform(model, compile=compile, **options).freeze()
        return rivals.module(net, [avp_fx.Moments(x, INPUT_STD**2)])

    for name, rival, options in (
        ("torch-adf, diag", rivals.torch_adf(model, x, INPUT_STD, "diag"), {"cov": "diag"}),
        ("torch-adf, full", rivals.torch_adf(model, x, INPUT_STD, "full"), {}),
        ("distprop", rivals.distprop(model, x, INPUT_STD), {"method": "taylor"}),
    ):
        own = measured(" ".join(["avp_fx", *options.values()]), ours(**options), truth)
        yield own
        yield (row := measured(name, rival, truth)) | {"avp_fx is faster by": row["ms"] / own["ms"]}


def truth_of(name, model, inputs, quick):
    total = 512 if quick or name in workloads.HUB else 2048 if "unet" in name else 8192
    noisy = with_dropout(model)

    def draw(count):
        if name not in workloads.WITHOUT_DROPOUT:
            return samples_of(noisy, inputs, count)
        x = inputs[0].expand(count, *inputs[0].shape).flatten(0, 1)
        return model(x + INPUT_STD * torch.randn_like(x)).unflatten(0, (count, -1))

    moments = cached(f"{name}-truth-{total}", partial(sampled_moments, draw, total, 8))
    return Truth(*(part.to(inputs[0].device) for part in moments), total)


def error_against_time(tables):
    columns = min(4, len(tables))
    lines = -(-len(tables) // columns)
    figure, axes = plt.subplots(
        lines, columns, figsize=(3.6 * columns, 3 * lines), layout="constrained", squeeze=False
    )
    for ax in axes.flat[len(tables) :]:
        ax.set_axis_off()
    for ax, (name, rows) in zip(axes.flat, tables.items(), strict=False):
        for row in rows:
            method, ours = row["method"], row["method"].startswith("avp_fx")
            style = "*" if ours else "o"
            (point,) = ax.loglog(
                row["ms"], row["worth"] ** -0.5, style, markersize=12 if ours else 6, label=method
            )
            if method.partition(",")[0] in SAMPLERS:
                more = torch.tensor([0.25, 4 * max(1, rows[0]["worth"] / row["worth"])])
                ax.loglog(row["ms"] * more, (row["worth"] * more) ** -0.5, ":", color=point.get_color())
        ax.set(title=name, xlabel="ms", ylabel="error, 1 / √worth")
        ax.tick_params(which="minor", labelbottom=False)
        ax.legend(fontsize=7, frameon=False)
    return figure


@torch.no_grad()
def main():
    parser = command_line(__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(workloads.ALL))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--compile", action="store_true", help="compile avp_fx, monte_carlo and plain MC")
    args = parser.parse_args()
    warnings.simplefilter("ignore", avp_fx.DroppedCorrelationWarning)
    tables, label = {}, "compare-compiled" if args.compile else "compare"
    for name in tqdm(args.names or (["cnn", "noisy_mlp"] if args.quick else workloads.ALL), leave=False):
        torch.compiler.reset()
        model, inputs = workloads.load(name, args.device)
        compare = against_libraries if name in workloads.WITHOUT_DROPOUT else against_samplers
        tables[name] = list(compare(model, inputs, truth_of(name, model, inputs, args.quick), args.compile))
    report(label, [{"workload": name} | row for name, rows in tables.items() for row in rows], args.device)
    error_against_time(tables).savefig(output_path(f"{label}.png"), dpi=80)


if __name__ == "__main__":
    main()
