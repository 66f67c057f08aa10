"""Cuts inputs that are too large to learn from into tiles. A fit holds at any size."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product

from torch import Tensor

from avp_fx.core.private import sizes_of
from avp_fx.passes.pipeline import Compilation
from avp_fx.runtime.tuning.examples import Example, Examples

# In all the random nodes of a row. A step keeps some tens of bytes for each.
_MOST_ENTRIES = 2**23
# Most networks take any multiple of this, and a tile must hold what an output sees.
_SIDE_STEP, _LEAST_SIDE, _LEAST_LENGTH = 32, 64, 128


def tile_sides(state: Compilation, examples: Examples, like: Sequence[Tensor]) -> dict[int, int]:
    """By the axes of the first input that must be cut, counted from the right."""
    if not like or not examples.are_rows_apart:
        return {}
    nodes, first, traced = state.untuned.design.graph.nodes, like[0], sizes_of(state.captured.inputs[0])
    entries = sum(node.size for node in nodes) * state.facts.row_count / examples.captured_rows
    if any(node.pools for node in nodes):
        return {}  # whose constants hold near one size only
    is_map = first.ndim > 3
    axes = [
        a for a in range(first.ndim) if a != examples.axes[0] and (a > 1 if is_map else traced[a].is_symbol)
    ]
    sides = {axis - first.ndim: first.shape[axis] for axis in axes}
    while sides and entries > _MOST_ENTRIES:
        axis = max(sides, key=sides.__getitem__)
        if (half := sides[axis] // (2 * _SIDE_STEP) * _SIDE_STEP) < (
            _LEAST_SIDE if is_map else _LEAST_LENGTH
        ):
            break
        entries, sides[axis] = entries * half / sides[axis], half
    return {axis: side for axis, side in sides.items() if side < first.shape[axis]}


def tiled(
    tensors: Sequence[Tensor], rows: Sequence[int | None], sides: Mapping[int, int]
) -> Iterator[Example]:
    """Each tile of a map, or the start of a text. Other inputs are cut where they have the same sizes."""
    first = tensors[0]
    whole = {axis: first.shape[axis] for axis in sides if first.shape[axis] > sides[axis]}
    counts = (whole[axis] // sides[axis] if first.ndim > 3 else 1 for axis in whole)
    for corner in product(*map(range, counts)):
        tile = list(tensors)
        for (axis, size), place in zip(whole.items(), corner, strict=True):
            for n, x in enumerate(tensors):
                # A map's mask may lack the channels, and a text's the features.
                own = axis + x.ndim if first.ndim > 3 else axis + first.ndim
                if 0 <= own < x.ndim and own != rows[n] and x.shape[own] == size:
                    tile[n] = tile[n].narrow(own, place * sides[axis], sides[axis])
        yield [x.contiguous() for x in tile]
