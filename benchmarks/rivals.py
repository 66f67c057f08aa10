"""The other ways to get a mean and a deviation. Each builder returns a function that computes both."""

import copy

import torch
from torch import nn

import avp_fx
from benchmarks.measuring import samples_of, seconds, with_dropout


def module(net, inputs):
    def run():
        out = net(*inputs)
        return out.mean, out.std

    return run


def _summarised(draw, samples, at_once):
    def run():
        std, mean = torch.std_mean(torch.cat([draw(at_once) for _ in range(max(1, samples // at_once))]), 0)
        return mean, std

    return run


def plain(model, inputs, samples, compile):
    """MC dropout in plain PyTorch, in the enlarged batch that is fastest."""
    noisy, times = with_dropout(model), {}
    for count in (count for count in (1, 4, 16, 64) if count <= samples):
        times[count] = seconds(lambda count=count: samples_of(noisy, inputs, count)) / count
        if times[count] * count > 0.1:
            break
    draw = torch.compile(samples_of, dynamic=False) if compile else samples_of
    return _summarised(lambda count: draw(noisy, inputs, count), samples, min(times, key=times.get))


def stratified(model, inputs, samples, compile):
    return module(avp_fx.monte_carlo(model, samples, compile=compile), inputs)


def baal(model, inputs, samples, _):
    """With its cache of the layers before the first dropout. It misses dropout that is not a module."""
    from baal.bayesian import caching_utils, dropout

    patched = caching_utils.patch_module(dropout.patch_module(copy.deepcopy(model))).eval()
    return _summarised(lambda _: patched(*inputs)[None], samples, 1)


def torch_adf(model, x, std, mode):
    """It needs the model rebuilt from its own layers."""
    from torchadf import nn as adf

    def rebuilt(layer):
        match layer:
            case nn.Linear():
                twin = adf.Linear(layer.in_features, layer.out_features, mode=mode)
            case nn.Conv2d():
                twin = adf.Conv2d(
                    layer.in_channels, layer.out_channels, layer.kernel_size, layer.stride, mode=mode
                )
            case _:
                return getattr(adf, type(layer).__name__)(mode=mode)
        twin.load_state_dict(layer.state_dict())
        return twin

    net, var = adf.Sequential(*map(rebuilt, model)).to(x.device), torch.full_like(x, std**2)
    if mode == "full":
        var = var.flatten(1).diag_embed().reshape(*x.shape, *x.shape[1:])

    def run():
        mean, out = net(x, var)
        return mean, (out.diagonal(dim1=1, dim2=2) if mode == "full" else out).clamp_min(0).sqrt()

    return run


def distprop(model, x, std):
    from distprop import SDP

    net = SDP(model, std, model(x).shape[1], create_graph=False)

    @torch.enable_grad()
    def run():
        mean, covariance = net(x.clone())
        return mean.detach(), covariance.diagonal(dim1=1, dim2=2).sqrt()

    return run
