"""Monte-Carlo dropout's mean and variance from one deterministic call."""

from importlib import import_module
from types import ModuleType

from avp_fx.adding import add_batchnorm_noise, add_dropout
from avp_fx.backend import moments
from avp_fx.checking import Report, check
from avp_fx.errors import (
    AvpError,
    CaptureError,
    DroppedCorrelationWarning,
    NoNoiseError,
    OptionError,
    PlanTooLargeError,
    UnsupportedOpError,
    UntrackedAxisError,
)
from avp_fx.fitting import calibrate
from avp_fx.loading import predict
from avp_fx.passes.explain import Plan
from avp_fx.pipeline import Transformed, transform
from avp_fx.result import Moments
from avp_fx.rules.custom import register_rule
from avp_fx.sampling import monte_carlo
from avp_fx.views import stochastic

__all__ = [
    "AvpError",
    "CaptureError",
    "DroppedCorrelationWarning",
    "Moments",
    "NoNoiseError",
    "OptionError",
    "Plan",
    "PlanTooLargeError",
    "Report",
    "Transformed",
    "UnsupportedOpError",
    "UntrackedAxisError",
    "add_batchnorm_noise",
    "add_dropout",
    "calibrate",
    "check",
    "moments",
    "monte_carlo",
    "predict",
    "register_rule",
    "stochastic",
    "transform",
]


def __getattr__(name: str) -> ModuleType:
    # matplotlib is an extra.
    if name == "plot":
        return import_module("avp_fx.plot")
    raise AttributeError(f"module 'avp_fx' has no attribute {name!r}")
