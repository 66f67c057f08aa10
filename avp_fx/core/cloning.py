"""Copies of a module tree that share its tensors, so that the user's model is never touched."""

import copy
import threading
from collections.abc import Container, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from avp_fx.core import private
from avp_fx.core.rebinding import Rebinder
from avp_fx.core.structure import PLAIN

_GLOBAL_HOOKS_SWAPPED = threading.RLock()


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`, `DataParallel` and `DistributedDataParallel`."""
    inner = private.uncompiled(module)
    if isinstance(inner, nn.DataParallel | nn.parallel.DistributedDataParallel):
        inner = inner.module
    return module if inner is module else unwrapped(inner)


class Clone:
    """In eval mode, but for the modules of the `training` classes.

    A hook or a wrapped forward that refers to a module of the model refers to its clone here.
    """

    def __init__(self, model: nn.Module, training: Container[type] = ()) -> None:
        clones: dict[nn.Module, nn.Module] = {}

        def clone(module: nn.Module) -> nn.Module:
            module = unwrapped(module)
            if module not in clones:
                clones[module] = copied = private.shallow_clone(module)
                vars(copied)["training"] = type(module) in training
                children = private.tables(copied)[2]
                children.update({name: clone(child) for name, child in children.items() if child is not None})
            return clones[module]

        self.root, self.rebound = clone(model), Rebinder(clones)
        self.originals = {copied: original for original, copied in clones.items()}
        self.copies: list[tuple[dict[str, Any], str, Tensor]] = []
        """The place of each tensor that `with_own_state` has copied, and its original."""
        for copied in self.originals:
            attributes = vars(copied)
            hooks = (name for name in private.HOOKS if attributes[name])
            for name in (*hooks, *attributes.keys() - private.MODULE_INTERNALS):
                attributes[name] = self.rebound(attributes[name])
            forward = type(copied).forward
            if isinstance(forward, FunctionType) and self.rebound(forward) is not forward:
                attributes.setdefault("forward", MethodType(self.rebound(forward), copied))
            # A Hugging Face decoder would otherwise return its cache, which is no result.
            config = attributes.get("config")
            if not isinstance(config, dict) and getattr(config, "use_cache", False) is True:
                attributes["config"] = copy.copy(config)
                attributes["config"].use_cache = False

    def with_own_state(self) -> "Clone":
        """Copies the tensors that a run may write to: all but the parameters."""
        for table in (x for module in self.originals for x in (private.tables(module)[1], vars(module))):
            self.copies += [(table, name, x) for name, x in table.items() if isinstance(x, Tensor)]
        for table, name, tensor in self.copies:
            table[name] = tensor.clone()
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not any(private.GLOBAL_HOOKS):
            return self.root(*args, **kwargs)
        with self._global_hooks_rebound():
            return self.root(*args, **kwargs)

    @contextmanager
    def _global_hooks_rebound(self) -> Iterator[None]:
        """For this clone's modules alone, since all threads share those hooks."""

        def either(ours: Any, theirs: Any, module: nn.Module, *rest: Any) -> Any:
            return (ours if module in self.originals else theirs)(module, *rest)

        with _GLOBAL_HOOKS_SWAPPED:
            hooks = [(table, key, hook) for table in private.GLOBAL_HOOKS for key, hook in table.items()]
            for table, key, hook in hooks:
                table[key] = partial(either, self.rebound(hook), hook)
            try:
                yield
            finally:
                for table, key, hook in hooks:
                    table.update({key: hook} if key in table else {})


def cloned(model: nn.Module, training: Container[type] = ()) -> tuple[nn.Module, dict[nn.Module, nn.Module]]:
    """A `Clone`'s root, and each of its modules' original."""
    clone = Clone(model, training)
    return clone.root, clone.originals


def snapshot(model: nn.Module) -> nn.Module:
    """A clone with settings and tensors of its own, which need no gradient."""
    clone, originals = cloned(model)

    @cache
    @torch.inference_mode(False)
    def copied(tensor: Tensor) -> Tensor:
        own = tensor.detach().clone()
        return nn.Parameter(own, False) if isinstance(tensor, nn.Parameter) else own

    settings: dict[int, Any] = {}
    for attributes in map(vars, originals):
        for name in attributes.keys() - private.MODULE_INTERNALS:
            with suppress(Exception):  # what cannot be copied is shared
                if _is_data(attributes[name]):
                    attributes[name] = copy.deepcopy(attributes[name], settings)
    for table in (table for module in originals for table in (*private.tables(module)[:2], vars(module))):
        table.update({name: copied(x) for name, x in table.items() if isinstance(x, Tensor)})
    return clone


def _is_data(value: Any, depth: int = 8) -> bool:
    """Numbers, strings and NumPy arrays, in containers and configuration objects."""
    if isinstance(value, Tensor) or callable(value) or not depth:
        return False
    if isinstance(value, dict | list | tuple | set):
        return all(_is_data(x, depth - 1) for x in (value.values() if isinstance(value, dict) else value))
    is_leaf = isinstance(value, PLAIN) or type(value).__module__ == "numpy"
    return is_leaf or (hasattr(value, "__dict__") and _is_data(vars(value), depth - 1))
