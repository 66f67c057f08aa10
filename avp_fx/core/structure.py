"""Takes the tensors out of nested arguments and outputs, and puts results back in their places."""

import dataclasses
import enum
from collections import UserDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from avp_fx.core.errors import CaptureError
from avp_fx.core.private import pytree

PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, torch.dtype, torch.device, torch.Size)


class Leaf:
    """The base of `Moments`, which stands whole where a tensor would."""

    __slots__ = ("__weakref__",)


@dataclass(frozen=True)
class Template:
    """A nested value with holes for its tensors and `Moments`. Hashable, so that it can key a cache."""

    spec: Any
    constants: tuple[tuple[int, type, Any], ...]

    def __hash__(self) -> int:
        # A spec's own hash walks all of it, on every call.
        return self.spec.num_nodes

    def filled(self, values: Iterable[Any]) -> Any:
        leaves = list(values)
        for place, _, constant in self.constants:
            leaves.insert(place, constant)
        return leaves[0] if self.spec.is_leaf() else pytree.tree_unflatten(leaves, self.spec)


def split(value: Any, role: str) -> tuple[list[Any], Template]:
    """The tensors and `Moments` in `value`, and the rest of it. `role` names it in errors."""
    leaves, spec = pytree.tree_flatten(value, is_leaf=lambda leaf: isinstance(leaf, Leaf))
    found, constants = [], []
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor | Leaf):
            found.append(leaf)
        elif isinstance(leaf, PLAIN):
            constants.append((place, type(leaf), leaf))
        else:
            _make_container(type(leaf), role)
            return split(value, role)
    return found, Template(spec, tuple(constants))


@cache
def positional(count: int) -> Template:
    """The template of a call with `count` tensors and no keywords, which is most calls."""
    return Template(pytree.tree_structure(((0,) * count, {})), ())


def leaves(value: Any) -> list[Any]:
    """The first result of `split`, in a form that Dynamo can trace."""
    found = pytree.tree_leaves(value, is_leaf=lambda leaf: isinstance(leaf, Leaf))
    return [leaf for leaf in found if isinstance(leaf, Tensor | Leaf)]


def mapped_moments(value: Any, function: Callable[[Any], Any]) -> Any:
    """`value`, with `function` applied to its first `Moments`."""
    found, spec = pytree.tree_flatten(value, is_leaf=lambda leaf: isinstance(leaf, Leaf))
    place = [isinstance(leaf, Leaf) for leaf in found].index(True)
    return pytree.tree_unflatten([*found[:place], function(found[place]), *found[place + 1 :]], spec)


def as_constants(value: Any) -> list[Any]:
    """`value` as arguments that Dynamo can hand to a function that it runs while it traces."""
    return [pytree.tree_map(lambda _: 0, value), *pytree.tree_leaves(value)]


def from_constants(skeleton: Any, *leaves: Any) -> Any:
    return pytree.tree_unflatten(leaves, pytree.tree_structure(skeleton))


def _make_container(cls: type, role: str) -> None:
    if dataclasses.is_dataclass(cls):
        torch.export.register_dataclass(cls, serialized_type_name=f"{cls.__module__}.{cls.__qualname__}")
    elif issubclass(cls, dict | UserDict):
        pytree.register_pytree_node(
            cls,
            lambda d: (list(d.values()), tuple(d)),
            lambda values, keys: cls(dict(zip(keys, values, strict=True))),
        )
    else:
        raise CaptureError(
            f"The model's {role} holds a {cls.__name__}, which may hide tensors. Use tensors and numbers, in "
            "tuples, lists, dicts or dataclasses, or register the class as a PyTorch pytree."
        )
