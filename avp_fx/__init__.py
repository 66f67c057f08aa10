"""Monte-Carlo dropout's mean and variance from one deterministic call."""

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
    "check",
    "moments",
    "monte_carlo",
    "register_rule",
    "stochastic",
    "transform",
]
