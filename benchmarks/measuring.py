"""Time, memory and error, with plain PyTorch sampling as the truth."""

import copy
from dataclasses import dataclass

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.benchmark import Timer


def seconds(run):
    """The median, after a warm-up. The timer waits for a GPU."""
    run()
    timer = Timer("run()", globals={"run": run}, num_threads=torch.get_num_threads())
    return timer.blocked_autorange(min_run_time=0.4).median


def peak_bytes(run):
    """The most that PyTorch has allocated at once during a call, beyond what it had before."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        run()
    events = sorted(
        (e.start_ns(), e.nbytes()) for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"
    )
    return int(torch.tensor([0, *(size for _, size in events)]).cumsum(0).max())


def with_dropout(model):
    model = copy.deepcopy(model).train()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.eval()
    return model


def samples_of(noisy, inputs, count):
    """From one enlarged batch."""
    return noisy(*(torch.cat([x] * count) for x in inputs)).unflatten(0, (count, -1))


def sampled_moments(draw, total, at_once):
    """The mean, variance and fourth central moment of `total` samples, where `draw(n)` gives n."""
    centre, sums = None, [0, 0, 0, 0]
    for count in [at_once] * (total // at_once) + [total % at_once] * bool(total % at_once):
        samples = draw(count)
        centre = samples.mean(0) if centre is None else centre
        apart = samples - centre
        square = apart.square()
        sums = [
            s + term.sum(0).double() / total
            for s, term in zip(sums, (apart, square, square * apart, square.square()), strict=True)
        ]
    a, b, c, d = sums
    var = (b - a * a).clamp_min(0) * total / (total - 1)
    return centre + a, var, d - 4 * a * c + 6 * a * a * b - 3 * a**4


@dataclass
class Truth:
    mean: torch.Tensor
    var: torch.Tensor
    fourth: torch.Tensor
    count: int

    @property
    def one_sample(self):
        """The squared error of mean and deviation that T independent samples leave, times T."""
        return float(1 + (self.fourth / self.var.clamp_min(1e-30) - self.var).sum() / (4 * self.var.sum()))

    def worth(self, mean, std):
        """How many independent samples have the same error. The truth's own error is taken out."""
        error = ((mean - self.mean).square().sum() + (std - self.var.sqrt()).square().sum()) / self.var.sum()
        return 1 / max(float(error) / self.one_sample - 1 / self.count, 1 / self.count)

    def bias(self, std):
        return float((std / self.var.sqrt()).nanmedian())
