"""`probs`, `entropy` and `mutual_information` together, over the call that made the result."""

from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import avp_fx
from benchmarks import workloads
from benchmarks.measuring import seconds
from benchmarks.reporting import command_line, report


class Launches(TorchDispatchMode):
    """Counts the operators that are no views. On a GPU each is a kernel."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += not op.is_view
        return op(*args, **kwargs or {})


def launches(run):
    with Launches() as counted:
        run()
    return counted.count


def read(result):
    # A result of its own, which has not been read before.
    result, dim = result.detach(), 1 if result.mean.ndim == 4 else -1
    return result.probs(dim), result.entropy(dim), result.mutual_information(dim)


@torch.no_grad()
def main():
    parser = command_line(__doc__)
    parser.add_argument(
        "names", nargs="*", default=["cnn", "lstm", "unet", "unet_head"], help=", ".join(workloads.ALL)
    )
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    rows = []
    for name in args.names[: 1 if args.quick else None]:
        model, inputs = workloads.load(name, args.device)
        call = partial(avp_fx.transform(model, compile=False), *inputs)
        reads = partial(read, call())
        operators, took = (launches(reads), launches(call)), (seconds(reads), seconds(call))
        row = {"workload": name, "reads, ms": 1e3 * took[0], "over the call": took[0] / took[1]}
        rows.append(row | {"operators": operators[0], "over the call's": operators[0] / operators[1]})
    report("reads", rows, args.device, digits=".2f")


if __name__ == "__main__":
    main()
