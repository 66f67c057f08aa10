"""Copies of a module tree that share its tensors, so that the user's model is never touched."""

import copy
from collections.abc import Container
from functools import cache
from types import MethodType

import torch
from torch import Tensor, nn

from avp_fx.core import private


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`, `DataParallel` and `DistributedDataParallel`."""
    inner = private.uncompiled(module)
    if isinstance(inner, nn.DataParallel | nn.parallel.DistributedDataParallel):
        inner = inner.module
    return module if inner is module else unwrapped(inner)


def cloned(model: nn.Module, training: Container[type] = ()) -> tuple[nn.Module, dict[nn.Module, nn.Module]]:
    """A clone in eval mode, but for the modules of the `training` classes; and each clone's original."""
    clones: dict[nn.Module, nn.Module] = {}

    def clone(module: nn.Module) -> nn.Module:
        module = unwrapped(module)
        if module not in clones:
            clones[module] = copied = private.shallow_clone(module)
            vars(copied)["training"] = type(module) in training
            children = private.tables(copied)[2]
            children.update({name: clone(child) for name, child in children.items() if child is not None})
        return clones[module]

    root = clone(model)
    for copied in clones.values():
        attributes = vars(copied)
        for name, value in attributes.items():
            owner = value.__self__ if isinstance(value, MethodType) else None
            if isinstance(owner, nn.Module) and owner in clones:
                attributes[name] = MethodType(value.__func__, clones[owner])
        # A Hugging Face decoder would otherwise return its cache, which is no result.
        if getattr(attributes.get("config"), "use_cache", False) is True:
            attributes["config"] = copy.copy(attributes["config"])
            attributes["config"].use_cache = False
    return root, {copied: original for original, copied in clones.items()}


def snapshot(model: nn.Module) -> nn.Module:
    """A clone with tensors of its own, which need no gradient."""
    clone, originals = cloned(model)

    @cache
    @torch.inference_mode(False)
    def copied(tensor: Tensor) -> Tensor:
        own = tensor.detach().clone()
        return nn.Parameter(own, False) if isinstance(tensor, nn.Parameter) else own

    for table in (table for module in originals for table in (*private.tables(module)[:2], vars(module))):
        table.update({name: copied(x) for name, x in table.items() if isinstance(x, Tensor)})
    return clone
