"""Monte-Carlo dropout's mean and variance from one deterministic call."""

from importlib import import_module
from types import ModuleType

from avp_fx.api import migration  # noqa: F401
from avp_fx.api.added_dropout import AddedDropout, add_dropout
from avp_fx.api.backend import moments
from avp_fx.api.batchnorm_noise import BatchStatistics, add_batchnorm_noise
from avp_fx.api.calibrating import calibrate
from avp_fx.api.checking import Report, check
from avp_fx.api.custom_rules import register_rule
from avp_fx.api.predicting import predict
from avp_fx.api.sampling import MonteCarlo, monte_carlo, stochastic
from avp_fx.api.transformed import Transformed, transform
from avp_fx.core.errors import (
    AccuracyError,
    AvpError,
    CaptureError,
    DroppedCorrelationWarning,
    NoNoiseError,
    OptionError,
    PlanTooLargeError,
    UnsupportedOpError,
    UntrackedAxisError,
)  # fmt: skip
from avp_fx.results.calibration import Calibration
from avp_fx.results.plan import EstimatorPlan, NodePlan, NoiseSite, Plan
from avp_fx.results.result import Moments
from avp_fx.results.tuning import Tuning
from avp_fx.runtime.noisy_view import Stochastic

__all__ = [
    "AccuracyError",
    "AddedDropout", "AvpError", "BatchStatistics", "Calibration", "CaptureError", "DroppedCorrelationWarning",
    "EstimatorPlan", "Moments", "MonteCarlo", "NoNoiseError", "NodePlan", "NoiseSite", "OptionError", "Plan",
    "PlanTooLargeError", "Report", "Stochastic", "Transformed", "Tuning", "UnsupportedOpError",
    "UntrackedAxisError", "add_batchnorm_noise", "add_dropout", "calibrate", "check", "moments",
    "monte_carlo", "predict", "register_rule", "stochastic", "transform",
]  # fmt: skip

# A pickle names a class or a function by its module, and only this one is sure to stay.
for _public in (*map(globals().__getitem__, __all__), BatchStatistics.Draw):
    _public.__module__ = __name__


def __getattr__(name: str) -> ModuleType:
    # matplotlib is an extra.
    if name == "plot":
        return import_module("avp_fx.plot")
    raise AttributeError(f"module 'avp_fx' has no attribute {name!r}")
