"""The state of `torch.autocast`, which a capture records and then no longer depends on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from inspect import isfunction
from typing import Any, TypeVar

import torch

Autocast = tuple[tuple[str, torch.dtype], ...]
"""The kinds of device on which it is on, each with its type."""

_DEVICES = "cpu", "cuda", "mps", "xpu"
_Class = TypeVar("_Class", bound=type)


def current_autocast() -> Autocast:
    return tuple(
        [(kind, torch.get_autocast_dtype(kind)) for kind in _DEVICES if torch.is_autocast_enabled(kind)]
    )


@contextmanager
def under_autocast(state: Autocast) -> Iterator[None]:
    """Exactly this state, and without the cache of rounded weights.

    That cache lasts for the user's whole region. It would hand them our copies, which carry no gradient or
    are fake, and hand us theirs, which may be older than the weights.
    """
    before = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _DEVICES]
    caches, types = torch.is_autocast_cache_enabled(), dict(state)
    try:
        _set([(kind, kind in types, types.get(kind, dtype)) for kind, _, dtype in before], caches=False)
        yield
    finally:
        _set(before, caches)


def _set(devices: list[tuple[str, bool, torch.dtype]], caches: bool) -> None:
    for kind, is_on, dtype in devices:
        torch.set_autocast_enabled(kind, is_on)
        torch.set_autocast_dtype(kind, dtype)
    torch.set_autocast_cache_enabled(caches)
    # A region inside the model may turn the cache on for itself.
    torch.clear_autocast_cache()


def reads_without_autocast(result: _Class) -> _Class:
    """For a class with a `mean`. Its methods multiply covariances, which half precision cannot hold."""

    def guarded(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(self: Any, *args: Any, **kwargs: Any) -> Any:
            kind = self.mean.device.type
            if kind not in _DEVICES or not torch.is_autocast_enabled(kind):
                return method(self, *args, **kwargs)
            with torch.autocast(kind, enabled=False):
                return method(self, *args, **kwargs)

        return call

    for name, member in list(vars(result).items()):
        if isfunction(member) and (name == "__getitem__" or not name.startswith("_")):
            setattr(result, name, guarded(member))
    return result
