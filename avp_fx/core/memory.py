"""Refuses a plan that will not fit, before anything is allocated."""

import os

import torch

from avp_fx.core.errors import PlanTooLargeError
from avp_fx.core.options import Options

_SURELY_FITS = 2**30


def require_memory(needed: int, device: torch.device, options: Options) -> None:
    if needed <= _SURELY_FITS or not (device.type == "cuda" or hasattr(os, "sysconf")):
        return
    if device.type == "cuda":
        available = torch.cuda.mem_get_info(device)[1]
    else:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > 0.8 * available:
        advice = "Lower the rank, pass smaller inputs, or use select= to ask for fewer outputs."
        advice = 'cov="lowrank" never stores a dense covariance.' if options.cov == "full" else advice
        raise PlanTooLargeError(
            f"This plan needs about {needed / 2**30:,.1f} GiB, and the {device.type} has "
            f"{available / 2**30:,.1f} GiB. {advice}"
        )
