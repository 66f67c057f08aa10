"""`register_rule`: how users add an operator."""

import sympy

from avp_fx.core.errors import OptionError
from avp_fx.core.gaussian import PERIODIC_POINTS
from avp_fx.core.layout import Map
from avp_fx.core.private import Operator
from avp_fx.rules import registry
from avp_fx.rules.pointwise import from_formula, from_function, matcher
from avp_fx.rules.registry import Rule


def register_rule(
    op: Operator, formula: sympy.Expr | Map | None = None, *, rule: Rule | None = None, replace: bool = False
) -> None:
    """Teaches avp_fx an operator, for every model captured from now on.

    `formula` says what the operator computes: a sympy expression in one symbol, a torch function
    with the operator's signature, or the operator itself, which declares it pointwise in its first
    argument. `rule` gives the whole propagation step instead (see `avp_fx.rules.step`).
    """
    if not isinstance(op, Operator):
        raise OptionError(
            f"{op!r} is not an operator. Pass one from torch.ops or torch.library.custom_op; a plain "
            "Python function or module needs no rule, as capture looks inside it."
        )
    if (formula is None) == (rule is None):
        raise OptionError("Give register_rule either a formula or rule=, and not both.")
    if isinstance(formula, sympy.Expr):
        matcher(formula)
    elif not callable(formula or rule):
        raise OptionError(f"{formula or rule!r} is neither a sympy expression nor a function.")
    targets = registry.targets(op)
    if not replace and any(t in registry.RULES or t in registry.DECOMPOSITIONS for t in targets):
        raise OptionError(f"{op} has a rule already. Pass replace=True to override it.")
    for target in targets:
        registry.forget(target)
        if rule is not None:
            registry.rule(target)(rule)
        elif isinstance(formula, sympy.Expr):
            registry.rule(target, pointwise=True)(from_formula(formula))
        elif target in registry.targets(formula):
            registry.rule(target, pointwise=True)(from_function(target, PERIODIC_POINTS))
        else:
            registry.decomposition(target)(formula)  # type: ignore[type-var]
