"""What `calibrate` fits, as part of a transformed module's state."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from avp_fx.core.errors import OptionError
from avp_fx.core.storage import Stored
from avp_fx.core.structure import mapped_moments
from avp_fx.results.result import Moments

PREFIX = "calibration."


class Calibration(Stored, nn.Module):
    """Either `temperature`; or `scale` and `noise_var`, with conformal `scores` or without.

    It applies to the model's first floating-point output.
    """

    temperature: Tensor | None
    scale: Tensor | None
    noise_var: Tensor | None
    scores: Tensor | None

    def __init__(self, fitted: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name in ("temperature", "scale", "noise_var", "scores"):
            self.register_buffer(name, fitted.get(name))

    def forward(self, output: Any) -> Any:
        return mapped_moments(output, self.applied)

    def applied(self, result: Moments) -> Moments:
        if self.temperature is not None:
            return result.scaled(1 / self.temperature, 1 / self.temperature)
        assert self.scale is not None and self.noise_var is not None
        if self.scale.ndim and self.scale.shape != result.shape[-1:]:
            raise OptionError(
                f"The calibration was fitted to rows of {len(self.scale)} outputs, and this output has shape "
                f"{tuple(result.shape)}. If the length varies, calibrate on batches of several lengths."
            )
        return result.scaled(std=self.scale).with_noise(self.noise_var, self.scores)

    def extra_repr(self) -> str:
        shown = {name: x.tolist() if x.numel() <= 8 else list(x.shape) for name, x in self.named_buffers()}
        return ", ".join(f"{name}={x}" for name, x in shown.items())


def softmax_axis(result: Moments) -> int | None:
    """The axis along which the result's probabilities sum to one, if the model ended in a softmax."""
    return None if result._link is None else result._link.dim


def restored(state: Mapping[str, Tensor], prefix: str, device: torch.device | None) -> Calibration | None:
    """The calibration that a `state_dict` holds, if it holds one."""
    start = prefix + PREFIX
    fitted = {key[len(start) :]: x.to(device, copy=True) for key, x in state.items() if key.startswith(start)}
    return Calibration(fitted) if fitted else None
