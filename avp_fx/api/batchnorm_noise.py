"""`add_batchnorm_noise`: a view of a model whose BatchNorm statistics vary from batch to batch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from avp_fx.api.batch_roles import Interface
from avp_fx.api.batching import batches
from avp_fx.core import private
from avp_fx.core.cloning import cloned
from avp_fx.core.devices import precise
from avp_fx.core.errors import OptionError
from avp_fx.core.storage import Stored
from avp_fx.runtime.noisy_view import sharing_view

_MOST_FACTORS = 256


class BatchStatistics(Stored, nn.Module):
    """A batch's statistics turn the running normalisation x̂ into gain·x̂ + shift. Both are Gaussian."""

    @dataclass(slots=True)
    class Draw:
        """The standard normal variables that all the layers of one forward pass share."""

        latent: Tensor | None = None

        def clear(self, *_: Any) -> None:
            self.latent = None

    centre: Tensor
    factors: Tensor

    def __init__(self, centre: Tensor, factors: Tensor, draw: Draw) -> None:
        super().__init__()
        self.register_buffer("centre", centre)
        self.register_buffer("factors", factors)
        self.draw = draw

    def forward(self, output: Tensor, weight: Any, bias: Any) -> Tensor:
        if not self.training:
            return output
        if self.draw.latent is None:
            self.draw.latent = torch.randn_like(output.new_empty(output.shape[0], len(self.factors)))
        latent, trailing = self.draw.latent, [1] * (output.ndim - 2)
        if latent.shape[0] != output.shape[0]:
            latent = latent.repeat_interleave(output.shape[0] // latent.shape[0], 0)
        drawn = (latent @ self.factors[:, part] + self.centre[part] for part in (0, 1))
        gain, shift = (x.unflatten(1, (-1, *trailing)) for x in drawn)
        weight = 1 if weight is None else weight.reshape(-1, *trailing)
        bias = 0 if bias is None else bias.reshape(-1, *trailing)
        return (output - bias) * gain + (shift * weight + bias)

    @classmethod
    def vary(cls, layer: nn.Module, _: Any, output: Tensor) -> Tensor:
        return layer.get_submodule("batch_statistics")(output, layer.weight, layer.bias)


@torch.no_grad()
def add_batchnorm_noise(model: nn.Module, loader: Iterable[Any], *, progress: bool = True) -> nn.Module:
    """A view of `model`, sharing its weights, whose BatchNorm statistics vary as over the loader's batches.

    This is Monte-Carlo batch normalisation (Teye et al. 2018). Give it shuffled training batches of
    the size used in training. The correlations between channels and layers are kept, and each row
    of a later input has a draw of its own. Call it again after the weights have changed.
    """
    view = sharing_view(model)
    seen = _statistics(view, loader, progress)
    table = precise(torch.cat(list(seen.values()), -1))
    centre = table.mean(0)
    _, sizes, directions = torch.linalg.svd((table - centre).flatten(1), full_matrices=False)
    factors = (sizes[:, None] * directions / (len(table) - 1) ** 0.5)[: min(len(table) - 1, _MOST_FACTORS)]
    widths, draw = [x.shape[-1] for x in seen.values()], BatchStatistics.Draw()
    by_layer = centre.split(widths, -1), factors.unflatten(1, (2, -1)).split(widths, -1)
    for layer, *parts in zip(seen, *by_layer, strict=True):
        own_centre, own_factors = (
            part.to(seen[layer].dtype).to(seen[layer].device).contiguous() for part in parts
        )
        layer.batch_statistics = BatchStatistics(own_centre, own_factors, draw).train(layer.training)
        layer.register_forward_hook(BatchStatistics.vary)
    view.register_forward_pre_hook(draw.clear)
    view.register_forward_hook(draw.clear)
    return view


def _statistics(model: nn.Module, loader: Iterable[Any], progress: bool) -> dict[nn.Module, Tensor]:
    """For each BatchNorm layer, the gain and the shift of each batch: (batches, 2, channels)."""
    clone, originals = cloned(model)
    seen: dict[nn.Module, list[Tensor]] = {}
    sizes: list[int] = []

    def note(layer: nn.Module, args: Any) -> None:
        running: Any = originals[layer]
        var, mean = torch.var_mean(args[0], [0, *range(2, args[0].ndim)], correction=0)
        scale = (var + running.eps).rsqrt()
        gain, shift = (running.running_var + running.eps).sqrt(), running.running_mean - mean
        seen.setdefault(running, []).append(torch.stack([gain, shift]) * scale)

    for layer in originals:
        if isinstance(layer, private.BatchNorm) and layer.running_mean is not None:
            layer.running_mean = layer.running_var = None
            layer.register_forward_pre_hook(note)
    interface = Interface(model)
    if isinstance(loader, Tensor) and interface.runs(loader[0]):
        loader = list(loader)
    for batch in batches(interface, loader, "Reading batch statistics", progress):
        # A last batch of one row may have no statistics at all.
        if (size := len(batch.tensors[0])) > 1 or max(sizes, default=1) == 1:
            sizes.append(size)
            clone(*batch.args, **batch.kwargs)
    if not seen:
        raise OptionError("The model runs no BatchNorm layer that has running statistics.")
    if any(len(found) != len(sizes) for found in seen.values()):
        raise OptionError("BatchNorm noise needs each BatchNorm layer to run once in a pass.")
    tables = {layer: torch.stack(found) for layer, found in seen.items()}
    finite = torch.cat(list(tables.values()), -1).isfinite().flatten(1).all(1).tolist()
    # A short batch varies more than the others.
    usual = max(sizes, key=lambda size: (sizes.count(size), size))
    kept = [place for place, size in enumerate(sizes) if size == usual and finite[place]]
    if len(kept) < 2:
        raise OptionError(
            "BatchNorm noise needs at least two batches of one size, without NaN. Pass a loader with the "
            "batch size of training, such as x.split(64)."
        )
    return {layer: table[kept] for layer, table in tables.items()}
