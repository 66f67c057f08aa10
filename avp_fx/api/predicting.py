"""`predict`: a whole data set in one call."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from avp_fx.core.errors import OptionError
from avp_fx.core.options import Select
from avp_fx.core.private import pytree
from avp_fx.core.structure import split
from avp_fx.results.result import Moments, concatenated

_LABEL_KEYS = ("labels", "label", "target", "y")


def batches(module: nn.Module, loader: Iterable[Any], task: str, progress: bool) -> Iterator[tuple[Any, ...]]:
    """Each batch as arguments, keyword arguments and labels, on the module's device.

    A batch is an input, a sequence (inputs…, labels), or a mapping of keywords that may hold labels.
    """
    device = next((t.device for t in (*module.parameters(), *module.buffers())), None)
    empty = True
    for batch in tqdm(loader, task, leave=False, disable=not progress):
        empty, batch = False, dict(batch) if isinstance(batch, Mapping) else batch
        batch = pytree.tree_map_only(Tensor, lambda x: x.to(device), batch)
        if isinstance(batch, dict):
            key = next((key for key in _LABEL_KEYS if key in batch), None)
            yield (), {name: x for name, x in batch.items() if name != key}, batch.get(key)
        elif isinstance(batch, Sequence) and len(batch) > 1:
            yield tuple(batch[:-1]), {}, batch[-1]
        else:
            yield tuple(batch) if isinstance(batch, Sequence) else (batch,), {}, None
    if empty:
        raise OptionError("The loader has no batches.")


@torch.no_grad()
def predict(net: nn.Module, loader: Iterable[Any], *, reduce: Select = None, progress: bool = True) -> Any:
    """The output of `net` for every row of `loader`, on the CPU.

    Args:
        net: From `transform` or `monte_carlo`.
        loader: Its batches are an input, a sequence (inputs…, labels), or a mapping of keyword
            arguments. Labels, also under the keys "labels", "label", "target" and "y", are ignored.
        reduce: A function of one batch's output, such as `lambda out: out.entropy(1)`. Only its
            results are kept, which is what bounds the memory for large outputs.
        progress: Whether to show a progress bar.
    """
    parts, template = [], None
    for args, kwargs, _ in batches(net, loader, "Predicting", progress):
        output = net(*args, **kwargs)
        results, template = split(output if reduce is None else reduce(output), "output")
        parts.append([result.to("cpu") for result in results])
    assert template is not None
    return template.filled(_joined(column) for column in zip(*parts, strict=True))


def _joined(results: Sequence[Any]) -> Any:
    if len({result.shape[1:] for result in results}) > 1:
        raise OptionError(
            "The batches' outputs differ in shape. Pad the inputs alike, or pass reduce= to make them alike."
        )
    if isinstance(results[0], Moments):
        return concatenated(results if results[0].shape else [result[None] for result in results])
    return torch.cat([torch.atleast_1d(result) for result in results])
