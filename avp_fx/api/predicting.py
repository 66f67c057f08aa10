"""`predict`: a whole data set in one call."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from avp_fx.api.batch_roles import Interface
from avp_fx.api.batching import batches
from avp_fx.api.labels import IGNORED
from avp_fx.core.correlation import Correlation
from avp_fx.core.errors import OptionError
from avp_fx.core.options import Select
from avp_fx.core.private import pytree
from avp_fx.core.progress import stages_shown
from avp_fx.core.structure import split
from avp_fx.passes.analysis.memory import require_memory
from avp_fx.results.calibration import softmax_axis
from avp_fx.results.result import Moments, concatenated


@torch.no_grad()
def predict(net: nn.Module, loader: Iterable[Any], *, reduce: Select = None, progress: bool = True) -> Any:
    """The output of `net` for every row of `loader`, on the CPU.

    Outputs whose length differs between batches are padded at the end: with NaN, or -100 for integers.

    Args:
        net: From `transform` or `monte_carlo`.
        loader: Its batches are an input, a sequence (inputs…, labels, anything else), or a mapping. The
            model's signature says which items are inputs. Labels go to a `select` that takes them, and
            are otherwise ignored. A lone batch, such as a tensor, is a loader too.
        reduce: A function of one batch's output, such as `lambda out: out.entropy(1)`. Only its
            results are kept, which is what bounds the memory for large outputs.
        progress: Whether to show a progress bar.
    """
    parts, lengths, template = [], [], None
    for batch in batches(Interface(net), loader, "Predicting", progress):
        with stages_shown(progress):
            output = net(*batch.args, **batch.keywords)
        results, template = split(output if reduce is None else reduce(output), "output")
        parts.append([result.to("cpu") for result in results])
        lengths.append({x.shape[:1] for x in batch.tensors})
    assert template is not None
    return template.filled(_joined(column, lengths) for column in zip(*parts, strict=True))


def _joined(results: Sequence[Any], lengths: Sequence[set[Any]]) -> Any:
    """`lengths` has, for each batch, the first sizes of its inputs."""
    if len(shapes := {tuple(result.shape[1:]) for result in results}) > 1:
        has_rows = all(result.shape[:1] in sizes for result, sizes in zip(results, lengths, strict=True))
        if not has_rows or len(set(map(len, shapes))) > 1:
            raise OptionError(
                f"The batches' outputs have shapes such as {sorted({tuple(x.shape) for x in results})[:3]}, "
                "which cannot be joined by rows. Pass reduce= to put the rows first."
            )
        longest = [max(sizes) for sizes in zip(*shapes, strict=True)]
        _require_room(results, math.prod(longest))
        results = [_padded(result, longest) for result in results]
    if isinstance(results[0], Moments):
        return concatenated(results if results[0].shape else [result[None] for result in results])
    return torch.cat([torch.atleast_1d(result) for result in results])


def _require_room(results: Sequence[Any], row_size: int) -> None:
    """Padding writes out each column of a covariance for every entry, and joining copies them."""
    # A wide head stays a product.
    leaves = pytree.tree_leaves(results, is_leaf=lambda x: isinstance(x, Correlation) and x.kind == "head")
    stacks = (x for x in leaves if isinstance(x, Tensor) and x.ndim > len(results[0].shape))
    size = max((len(x) * x.itemsize for x in stacks), default=0) * row_size * sum(map(len, results))
    advice = "Pass reduce= to keep only what you need of each batch, such as lambda out: out.entropy()."
    require_memory(2 * size, torch.device("cpu"), advice=advice)


def _padded(result: Any, sizes: Sequence[int]) -> Any:
    for axis, size in enumerate(sizes, 1):
        if result.shape[axis] < size:
            result = _padded_along(result, axis, size)
    return result


def _padded_along(result: Any, axis: int, size: int) -> Any:
    if isinstance(result, Moments) and softmax_axis(result) == axis:
        raise OptionError(
            f"The model's softmax runs along axis {axis}, whose size differs between batches. Pass reduce=, "
            f"such as lambda out: (out.probs({axis}), out.mutual_information({axis}))."
        )
    places, length = torch.arange(size, device="cpu"), result.shape[axis]
    # Repeating the last entry keeps the correlations of the others. The repeats are then blanked.
    longer = result[(slice(None),) * axis + (places.clamp_max(length - 1),)]
    is_added = (places >= length).reshape(-1, *[1] * (len(longer.shape) - axis - 1))

    def blanked(x: Tensor) -> Tensor:
        blank = torch.nan if x.is_floating_point() else IGNORED if x.is_signed() else 0
        return x.masked_fill(is_added, blank) if x.shape == longer.shape else x

    # A layer's weight or input may have the result's shape by chance.
    return pytree.tree_map_only(Tensor, blanked, longer, is_leaf=lambda x: isinstance(x, Correlation))
