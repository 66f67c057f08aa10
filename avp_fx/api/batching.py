"""Reads a loader: each batch becomes the arguments of one call, and its labels."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset, TensorDataset

from avp_fx.api.batch_roles import Interface, Roles, roles_by_name, roles_by_position
from avp_fx.api.labels import could_label
from avp_fx.core.devices import moved
from avp_fx.core.errors import OptionError
from avp_fx.core.private import pytree
from avp_fx.core.progress import counted

# As in (ids, mask, segments, labels).
_MOST_LONE_ITEMS = 4


class Batch(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    selected: dict[str, Any]
    """The keyword-only arguments of `select`."""
    labels: Any

    @property
    def keywords(self) -> dict[str, Any]:
        return self.kwargs | self.selected

    @property
    def tensors(self) -> list[Tensor]:
        """Those that the model takes."""
        return [x for x in pytree.tree_leaves((self.args, self.kwargs)) if isinstance(x, Tensor)]


def batches(interface: Interface, loader: Iterable[Any], task: str, progress: bool) -> Iterator[Batch]:
    """The loader's batches, on the model's device. All with the same keys are read in the same way."""
    known: dict[tuple[Any, ...], Roles] = {}
    for batch in counted(_iterable(interface, loader), task, progress):
        items, is_named = _items(interface, batch)
        items = _as_tensors(items, interface.model)
        roles = known.get(keys := tuple(items))
        if roles is None or not roles.is_settled:
            roles = known[keys] = (roles_by_name if is_named else roles_by_position)(interface, items)
        labels = None if roles.labels is None else items[roles.labels]
        selected = {name: items[key] for name, key in roles.selected.items()}
        yield Batch(*interface.arguments(roles, items), selected, labels)
    if not known:
        raise OptionError("The loader has no batches.")


def _iterable(interface: Interface, loader: Any) -> Iterable[Any]:
    """Iterating over a lone batch or a data set would take each row for a batch."""
    loader = _as_tensors(loader, interface.model) if _is_array(loader) else loader
    if isinstance(loader, Tensor):
        holds_batches = loader.ndim > 2 and interface.runs(loader[0]) and not interface.runs(loader[:2])
        return loader if holds_batches else [loader]
    if isinstance(loader, TensorDataset):
        return [loader.tensors]
    if isinstance(loader, Mapping) or _is_one_batch(interface, loader):
        return [loader]
    if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
        raise OptionError(
            f"A {type(loader).__name__} gives rows, not batches. Pass DataLoader(dataset, batch_size=64), or "
            "batch_size=None if its items are batches."
        )
    return loader


def _is_one_batch(interface: Interface, loader: Any) -> bool:
    """Whether it is `(x, y)`, and not `x.split(n)`."""
    if not isinstance(loader, tuple | list) or len(loader) < 2:
        return False
    if not all((isinstance(x, Tensor) or _is_array(x)) and x.ndim for x in loader):
        return False
    if len(set(map(len, loader))) > 1:
        return False
    if len({(x.ndim, x.dtype) for x in loader}) > 1:
        return True
    if _are_split(*loader[:2]):
        return False
    if isinstance(loader, tuple) and len(interface.required) + interface.wants_labels > 1:
        return True
    may_be_one = isinstance(loader, tuple) or loader[0].shape != loader[1].shape
    return may_be_one and len(loader) <= _MOST_LONE_ITEMS and _second_is_no_batch(interface, loader)


def _second_is_no_batch(interface: Interface, loader: Sequence[Any]) -> bool:
    first, second = _as_tensors([x[:2] for x in loader[:2]], interface.model)
    outputs = interface.tried((first,), {})
    if isinstance(outputs, Exception):
        return len(interface.required) > 1
    if not interface.runs(second):
        return True
    if isinstance(loader, tuple) and (
        any(could_label(second, output.shape) for output in outputs) or interface.runs(first, second)
    ):
        raise OptionError(
            "This tuple could be one batch, as (x, y) is, or a batch in each item. Pass [(x, y)] for one "
            "batch, and a list [x1, x2] for several."
        )
    return False


def _are_split(first: Any, second: Any) -> bool:
    """Whether they are successive rows of one tensor."""
    if not all(isinstance(x, Tensor) and x.layout == torch.strided for x in (first, second)):
        return False
    return first.untyped_storage() is second.untyped_storage() and (
        second.storage_offset() == first.storage_offset() + len(first) * first.stride(0)
    )


def _items(interface: Interface, batch: Any) -> tuple[dict[Any, Any], bool]:
    """The batch's items by name or by position, and whether the inputs have names."""
    if isinstance(batch, Mapping):
        return dict(batch), True
    if not isinstance(batch, Sequence) or isinstance(batch, str):
        return {0: batch}, False
    if not batch:
        raise OptionError("A batch is empty.")
    if isinstance(batch[0], Mapping) and len(interface.named) > 1 and interface.named.keys() & batch[0]:
        # (a tokenizer's output, labels)
        return dict(batch[0]) | dict(enumerate(batch[1:], 1)), True
    return dict(enumerate(batch)), False


def _is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray) and value.dtype.kind in "biuf"


def _as_tensors(value: Any, model: nn.Module) -> Any:
    device = next((t.device for t in (*model.parameters(), *model.buffers())), None)

    def converted(x: Any) -> Any:
        x = torch.from_numpy(x.copy()) if _is_array(x) else x
        return moved(x, device) if isinstance(x, Tensor) else x

    return pytree.tree_map(converted, value)
