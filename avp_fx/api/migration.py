"""Opens pickles of format 1, which named the modules that held their classes at the time."""

import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from avp_fx.api import added_dropout, batchnorm_noise, checking, sampling, transformed
from avp_fx.core import errors
from avp_fx.results import calibration, plan
from avp_fx.results.result import Moments
from avp_fx.runtime import noisy_view


def _upgrading(cls: type, upgrade: Callable[[Any], dict[str, Any]]) -> type:
    """A stand-in for `cls`, whose instances become real ones as they are given their state."""

    def set_state(self: Any, state: Any) -> None:
        self.__class__ = cls
        self.__setstate__(upgrade(state))

    return type(cls.__name__, (cls,), {"__slots__": (), "__setstate__": set_state})


def _moments(state: tuple[None, dict[str, Any]]) -> dict[str, Any]:
    old = {name.lstrip("_"): vars(x) if isinstance(x, SimpleNamespace) else x for name, x in state[1].items()}
    return old | {"var": old["epistemic"], "aleatoric_var": old["aleatoric"]}


_Transformed = _upgrading(transformed.Transformed, lambda state: state | {"options": vars(state["options"])})
_Dropout, _Statistics = added_dropout.AddedDropout, batchnorm_noise.BatchStatistics
_FORMAT_1: dict[str, dict[str, Any]] = {
    "adding": {"AddedDropout": _Dropout, "_drop_input": _Dropout.drop_input}
    | {"BatchStatistics": _Statistics, "_Draw": _Statistics.Draw, "_vary": _Statistics.vary},
    "calibration": {"Calibration": calibration.Calibration},
    "checking": {"Report": checking.Report},
    "covariance": {},
    "covariance.stored": {"Correlation": SimpleNamespace},
    "errors": {name: x for name, x in vars(errors).items() if isinstance(x, type)},
    "options": {"Options": SimpleNamespace},
    "passes.explain": {"Plan": plan.Plan, "NoiseSite": plan.NoiseSite, "NodePlan": plan.NodePlan},
    "pipeline": {"Transformed": _Transformed, "_follow_weights": transformed.follow_weights}
    | {"_expect_calibration": transformed.expect_calibration},
    "result": {"Moments": _upgrading(Moments, _moments), "Link": SimpleNamespace},
    "sampling": {"MonteCarlo": sampling.MonteCarlo},
    "specialize": {"_Cache": dict},
    "views": {"Stochastic": noisy_view.Stochastic},
}
for _name, _members in _FORMAT_1.items():
    vars(sys.modules.setdefault(f"avp_fx.{_name}", ModuleType(f"avp_fx.{_name}"))).update(_members)
