"""Gives a hand-written mask another drop rate.

The graph does not say which value of a coin keeps an entry, nor which number makes up for the dropped
ones. So all that depends only on the coin and on settings is worked out for both of the coin's values:
where that meets the data, the value that gives zero is the one that drops. A factor of 1 / keep in the
same product is the rescaling.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, fx

from avp_fx.core.errors import OptionError
from avp_fx.passes import editing
from avp_fx.passes.editing import aten, emit, families, family, value, value_users
from avp_fx.rules.sources import coin

_MOVES = families(
    "view reshape _unsafe_view expand expand_as unsqueeze squeeze permute transpose t repeat clone"
)
_MOVES |= families("alias detach lift_fresh_copy slice select contiguous flatten unflatten repeat_interleave")
_CASTS = families("_to_copy to type_as")
_FILLS = dict.fromkeys(families("ones ones_like new_ones"), 1) | dict.fromkeys(
    families("zeros zeros_like new_zeros"), 0
)
_FILLED = families("full full_like new_full fill scalar_tensor")
_PRODUCTS = families("mul div")
_LINEAR = families("linear matmul mm bmm addmm conv1d conv2d conv3d convolution embedding")
_SELECTS = families("where masked_fill")
_THRESHOLDS = families("floor ceil round trunc sigmoid heaviside floor_divide")
_ROUNDING = 1e-4


class _Factor(NamedTuple):
    """A setting by which `node` multiplies."""

    node: fx.Node
    place: int
    gain: float
    weights: frozenset[fx.Node]
    """Those with many entries that it is computed from. Without any, it is one number."""

    def undoes(self, keep: float) -> bool:
        return math.isclose(self.gain * keep, 1, rel_tol=_ROUNDING)


class Masks:
    def __init__(self, weights: Mapping[fx.Node, Tensor]) -> None:
        self._weights = weights
        self._entry: Callable[..., Tensor | None] = cache(self._first_entry)
        self._rescalings: set[tuple[fx.Node, int]] = set()

    def set_rates(self, rates: Mapping[fx.Node, float]) -> None:
        """Of the coins that `coin` made."""
        readings = {node: self._read(node) for node in rates}
        for node, (_, keep, factors) in readings.items():
            if not factors:
                self._require_unscaled(node, keep)
        for node, (kept, _, factors) in readings.items():
            for factor in factors:
                _set_gain(factor, 1 / (1 - rates[node]) if rates[node] < 1 else 1.0)
            chance = 1 - rates[node] if kept else rates[node]
            toss = coin if 0 < chance < 1 else torch.full_like
            editing.replace(node, emit(node, toss, node.args[0], chance))

    def require_continuous(self, draw: fx.Node) -> None:
        """A draw that is made into a mask, but is not known as a coin, has no rate to set."""
        if self._is_thresholded(draw, draw):
            _refuse(draw, "it is made from a continuous draw in a way that is not known")

    def _is_thresholded(self, draw: fx.Node, part: fx.Node) -> bool:
        for user in (user for user in value_users(part) if user.op != "output"):
            is_part = self._entry(user, draw, 1) is not None
            is_discrete = isinstance(value(user), Tensor) and not value(user).is_floating_point()
            if is_discrete or (is_part and (family(user) in _THRESHOLDS or self._is_thresholded(draw, user))):
                return True
        return False

    def _first_entry(self, node: Any, mask: fx.Node | None = None, heads: int = 0) -> Tensor | None:
        """None if it depends on the input, or on noise other than `mask`."""
        if not isinstance(node, fx.Node):
            return (
                torch.tensor(node, dtype=torch.float64, device="cpu")
                if isinstance(node, int | float)
                else None
            )
        if node is mask:
            return torch.tensor(heads, dtype=torch.float64, device="cpu")
        if not isinstance(value(node), Tensor) or (editing.is_random(node) and mask is None):
            return None
        name, dtype = family(node), value(node).dtype
        found = None
        if (
            node in self._weights
            and self._weights[node].numel()
            and self._weights[node].layout == torch.strided
        ):
            found = self._weights[node].detach()[(0,) * value(node).ndim].cpu()
        elif name in _FILLS or name in _FILLED:
            found = self._entry(_FILLS[name] if name in _FILLS else node.args[-1], mask, heads)
        elif name in _MOVES or name in _CASTS or name == aten.copy:
            found = self._entry(node.args[name == aten.copy], mask, heads)
        elif name in _SELECTS or torch.Tag.pointwise in getattr(node.target, "tags", ()):
            entries = {x: self._entry(x, mask, heads) for x in node.all_input_nodes}
            if not editing.draws(node) and all(x is not None for x in entries.values()):
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), entries.__getitem__)
                found = node.target(*args, **kwargs)  # type: ignore[operator]
        return None if found is None else found.to(torch.float64 if dtype.is_floating_point else dtype)

    def _read(self, mask: fx.Node) -> tuple[int, float, list[_Factor]]:
        """The coin's value that keeps an entry, its chance, and the factors that divide by that."""
        chance = self._entry(mask.args[1])
        if chance is None:
            _refuse(mask, "its probability is computed from the input")
        uses = list(self._uses(mask, mask))
        verdicts = {self._kept(mask, part, user) for part, user in uses} - {None}
        if len(verdicts) != 1:
            _refuse(mask, "neither of its values plainly drops an entry")
        kept: Any = verdicts.pop()
        keep = float(chance) if kept else 1 - float(chance)
        own_weights, rescalings = self._weights_in(mask), []
        for part, user in uses:
            factors = list(self._factors(mask, part, user, kept))
            match = next((x for x in factors if x.undoes(keep) and x.weights <= own_weights), None)
            if match is not None:
                self._rescalings.add(match[:2])
                rescalings.append(match)
            elif any(not x.weights and x.gain != 1 for x in factors):
                _refuse(mask, "it is scaled by a number that is not 1 / (1 - p)")
        return kept, keep, rescalings

    def _uses(self, mask: fx.Node, part: fx.Node) -> Iterator[tuple[fx.Node, fx.Node]]:
        """Each function of the mask and settings alone that meets something else, and where it does."""
        for user in value_users(part):
            is_part = user.op != "output" and self._entry(user, mask, 0) is not None
            yield from self._uses(mask, user) if is_part else [(part, user)]

    def _kept(self, mask: fx.Node, part: fx.Node, user: fx.Node) -> int | None:
        """None if this use does not tell, as where the mask is counted, to normalise by it."""
        zero = [not self._entry(part, mask, heads) for heads in (0, 1)]
        name, operands = family(user), user.args
        if name in (aten.sum, aten.mean):
            return None
        if zero[0] == zero[1]:
            _refuse(mask, "neither of its values plainly drops an entry")
        if name in _SELECTS and operands[name != aten.where] is part:
            # What is taken where the condition fails, and where it holds.
            sides = (operands[2], operands[1]) if name == aten.where else (operands[0], operands[2])
            fills = [self._entry(side) is not None for side in sides]
            if fills[0] == fills[1]:
                _refuse(mask, "it chooses between two values that both depend on the input")
            return zero.index(fills[1])
        if name in (aten.add, aten.sub):
            # A number that is added is a filler. A weight may be that, or be what is dropped.
            return None if self._weights_in(part, mask) else zero.index(True)
        is_product = name == aten.mul or (name == aten.div and operands[0] is part)
        is_weight = name in _LINEAR or user.op == "output" or name in _SELECTS
        if not is_product and not (is_weight and self._weights_in(part, mask)):
            _refuse(mask, f"it goes through {editing.origin_name(user)} before it meets the data")
        return zero.index(is_product and _is_taken_away(mask, part, user))

    def _weights_in(self, part: Any, mask: fx.Node | None = None) -> set[fx.Node]:
        """Those that it is computed from, other than through `mask`."""
        if not isinstance(part, fx.Node) or part is mask:
            return set()
        return ({part} & self._weights.keys()).union(
            *(self._weights_in(x, mask) for x in _value_inputs(part))
        )

    def _factors(self, mask: fx.Node, part: fx.Node, user: fx.Node, kept: int) -> Iterator[_Factor]:
        """Of the product around this use, within the mask's own module."""
        module = editing.site_name(mask)

        def is_own(node: Any) -> bool:
            return (
                isinstance(node, fx.Node) and node.op == "call_function" and editing.site_name(node) == module
            )

        def within(node: fx.Node) -> Iterator[_Factor]:
            name = family(node)
            places = range(len(node.args) if name in _PRODUCTS or name in _SELECTS else 1)
            if name not in _PRODUCTS | _SELECTS | _MOVES | _CASTS:
                return
            operands: Any = node.args
            for place, operand in zip(places, operands, strict=False):
                if self._entry(operand) is None:
                    is_divisor = name == aten.div and place
                    is_mask = self._entry(operand, mask, kept) is not None
                    if is_own(operand) and not is_divisor and (is_mask or len(value_users(operand)) == 1):
                        yield from within(operand)
                elif name in _PRODUCTS or (name == aten.where and self._entry(node, mask, 0) is not None):
                    yield from filter(None, [self._factor(node, place)])

        if family(user) in (aten.sum, aten.mean, aten.add, aten.sub):
            return
        top = part if family(user) not in _PRODUCTS | _SELECTS else user
        while len(users := value_users(top)) == 1 and is_own(users[0]):
            if family(users[0]) not in _PRODUCTS | _MOVES | _CASTS:
                break
            top = users[0]
        yield from within(top)

    def _factor(self, node: fx.Node, place: int) -> _Factor | None:
        if not (entry := self._entry(node.args[place])):
            return None
        gain = 1 / float(entry) if family(node) == aten.div and place else float(entry)
        many = frozenset(x for x in self._weights_in(node.args[place]) if self._weights[x].numel() > 1)
        return _Factor(node, place, gain, many)

    def _require_unscaled(self, mask: fx.Node, keep: float) -> None:
        """A rescaling that lies elsewhere cannot be told from a coincidence, nor be left as it is."""
        module = editing.site_name(mask)
        for node in mask.graph.nodes:
            if family(node) not in _PRODUCTS or editing.site_name(node) != module or keep == 1:
                continue
            for factor in filter(None, (self._factor(node, place) for place in (0, 1))):
                is_free = factor[:2] not in self._rescalings and factor.gain != 1
                if is_free and (factor.undoes(keep) or _follows_fill(node, mask)):
                    _refuse(mask, "it seems to be rescaled away from where it is applied")


def _value_inputs(node: fx.Node) -> list[fx.Node]:
    return node.all_input_nodes if editing.reads_values(node) else []


def _follows_fill(node: fx.Node, mask: fx.Node) -> bool:
    """As in alpha dropout, which scales the sum of the masked data and of a masked constant."""

    def is_masked(x: fx.Node) -> bool:
        is_local = family(x) in _PRODUCTS | _MOVES | _CASTS | families("rsub sub add neg ne bitwise_not")
        return x is mask or (is_local and any(map(is_masked, _value_inputs(x))))

    sums = (x for x in node.all_input_nodes if family(x) in (aten.add, aten.sub))
    return any(len(x.all_input_nodes) == 2 and all(map(is_masked, x.all_input_nodes)) for x in sums)


def _is_taken_away(mask: fx.Node, part: fx.Node, product: fx.Node) -> bool:
    """Whether the product is of the entries to drop, as in `x - x * mask`."""
    data = next((x for x in product.all_input_nodes if x is not part), part)
    for user in value_users(product):
        if family(user) == aten.sub and user.args == (data, product):
            return True
        is_blend = family(data) in (aten.sub, aten.neg) and family(user) in (aten.add, aten.sub)
        if is_blend and set(data.all_input_nodes) & set(user.all_input_nodes):
            _refuse(mask, "it chooses between two values that both depend on the input")
    return False


def _set_gain(factor: _Factor, gain: float) -> None:
    node, new = factor.node, 1 / gain if family(factor.node) == aten.div and factor.place else gain
    operand = node.args[factor.place]
    if isinstance(operand, fx.Node):
        dtype = torch.promote_types(value(operand).dtype, value(node).dtype)
        node.update_arg(factor.place, emit(node, lambda x: torch.full_like(x, new, dtype=dtype), operand))
    else:
        node.update_arg(factor.place, new)


def _refuse(mask: fx.Node, why: str) -> NoReturn:
    raise OptionError(
        f"rates cannot set the mask {editing.whereabouts(mask)}: {why}. Change its rate in the model, which "
        f"is followed, or use patterns that leave out {editing.site_name(mask)!r}."
    )
