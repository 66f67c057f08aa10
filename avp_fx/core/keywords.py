"""The keyword-only parameters of `select`, which each call supplies."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import nn

from avp_fx.core.errors import OptionError
from avp_fx.core.options import Select


def select_keywords(select: Select) -> dict[str, bool]:
    """The name of each, and whether a call must give it."""
    if isinstance(select, partial):
        # Its own signature makes keyword-only all that follows a bound keyword.
        inner = select_keywords(select.func)
        return {name: required and name not in select.keywords for name, required in inner.items()}
    function: Any = select.forward if isinstance(select, nn.Module) else select
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # None, or a built-in function
        return {}
    return {x.name: x.default is x.empty for x in parameters if x.kind is x.KEYWORD_ONLY}


def parted(keywords: Mapping[str, bool], kwargs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A call's keyword arguments: the model's, and those of a `select` with these `keywords`."""
    if missing := [name for name, required in keywords.items() if required and name not in kwargs]:
        raise OptionError(
            f"select has the keyword-only parameter {missing[0]!r}, which this call does not give. "
            f"Pass it by name, as in net(x, {missing[0]}=...) or example_inputs=(x, {{{missing[0]!r}: ...}})."
        )
    own = {name: x for name, x in kwargs.items() if name not in keywords}
    return own, {name: x for name, x in kwargs.items() if name in keywords}


def example_arguments(example_inputs: Any, select: Select) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """One input, a mapping of keywords, or a sequence of inputs that may end in the keywords of `select`."""
    if isinstance(example_inputs, Mapping):
        return (), dict(example_inputs)
    args = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
    last = args[-1] if args and isinstance(args[-1], Mapping) else {}
    return (args[:-1], dict(last)) if last.keys() & select_keywords(select).keys() else (args, {})
