"""Maps each operator to a rule, or to a decomposition into operators that have one."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from avp_fx.core.private import Operator, overloads
from avp_fx.rules.step import Step

aten = torch.ops.aten
Rule = Callable[..., Step]
Function = TypeVar("Function", bound=Callable[..., Any])

RULES: dict[Any, Rule] = {}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
_POINTWISE: set[Any] = set()


def rule(*ops: Any, pointwise: bool = False) -> Callable[[Function], Function]:
    return lambda function: _entered(RULES, ops, function, pointwise)


def decomposition(*ops: Any, pointwise: bool = False) -> Callable[[Function], Function]:
    """The function may return `NotImplemented`, to leave a call to the operator's rule or to PyTorch."""
    return lambda function: _entered(DECOMPOSITIONS, ops, function, pointwise)


def forget(target: Any) -> None:
    RULES.pop(target, None)
    DECOMPOSITIONS.pop(target, None)
    _POINTWISE.discard(target)


def is_pointwise(target: Any) -> bool:
    return target in _POINTWISE or torch.Tag.pointwise in getattr(target, "tags", ())


def targets(op: Any) -> list[Any]:
    return overloads(op) if isinstance(op, Operator) else [op]


def _entered(table: dict[Any, Any], ops: tuple[Any, ...], function: Function, pointwise: bool) -> Function:
    for target in (target for op in ops for target in targets(op)):
        assert target not in table, f"{target} is registered twice"
        table[target] = function
        if pointwise:
            _POINTWISE.add(target)
    return function
