"""Opens pickles of format 1, which named the modules that held their classes at the time."""

import sys
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from avp_fx.api.added_dropout import AddedDropout
from avp_fx.api.batchnorm_noise import BatchStatistics
from avp_fx.api.transformed import Transformed, expect_fits, follow_weights
from avp_fx.core.options import Options
from avp_fx.results.result import Moments


def _upgrading(cls: type, upgrade: Callable[[Any], dict[str, Any]]) -> type:
    """A stand-in for `cls`, whose instances become real ones as they are given their state."""

    def set_state(self: Any, state: Any) -> None:
        self.__class__ = cls
        self.__setstate__(upgrade(state))

    return type(cls.__name__, (cls,), {"__slots__": (), "__setstate__": set_state})


def _moments(state: tuple[None, dict[str, Any]]) -> dict[str, Any]:
    old = {name.lstrip("_"): vars(x) if isinstance(x, SimpleNamespace) else x for name, x in state[1].items()}
    return old | {"var": old["epistemic"], "aleatoric_var": old["aleatoric"]}


_Transformed = _upgrading(Transformed, lambda state: state | {"options": vars(state["options"])})
# Any of the old modules gives these names, and the public ones.
_RENAMED: dict[str, Any] = {"Transformed": _Transformed, "Moments": _upgrading(Moments, _moments)}
_RENAMED |= {"Correlation": SimpleNamespace, "Link": SimpleNamespace, "Options": Options, "_Cache": dict}
_RENAMED |= {"_expect_calibration": expect_fits, "_follow_weights": follow_weights}
_RENAMED |= {"_drop_input": AddedDropout.drop_input}
_RENAMED |= {"_Draw": BatchStatistics.Draw, "_vary": BatchStatistics.vary}
_MODULES = "adding backend calibration checking covariance covariance.stored errors fitting loading options"
_MODULES += " passes.explain pipeline result rules.custom sampling specialize views"


def _member(name: str) -> Any:
    if name not in (*_RENAMED, *vars(package := sys.modules["avp_fx"]).get("__all__", ())):
        raise AttributeError(name)
    return _RENAMED.get(name) or getattr(package, name)


for _name in _MODULES.split():
    vars(sys.modules.setdefault(f"avp_fx.{_name}", ModuleType(f"avp_fx.{_name}")))["__getattr__"] = _member
