"""Monte-Carlo dropout's mean and variance from one deterministic call."""

from importlib import import_module
from types import ModuleType

from avp_fx.api.added_dropout import add_batchnorm_noise, add_dropout
from avp_fx.api.backend import moments
from avp_fx.api.calibrating import calibrate
from avp_fx.api.checking import Report, check
from avp_fx.api.custom_rules import register_rule
from avp_fx.api.predicting import predict
from avp_fx.api.sampling import monte_carlo
from avp_fx.api.transformed import Transformed, transform
from avp_fx.core.errors import (
    AvpError,
    CaptureError,
    DroppedCorrelationWarning,
    NoNoiseError,
    OptionError,
    PlanTooLargeError,
    UnsupportedOpError,
    UntrackedAxisError,
)
from avp_fx.results.plan import Plan
from avp_fx.results.result import Moments
from avp_fx.runtime.noisy_view import stochastic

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
