"""Decides which items of a batch are the model's inputs, which are its labels, and which are neither.

The model's signature settles most batches. Where it leaves a choice, the model is run on each reading.
If two readings remain that give different results, the batch is refused.
"""

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn

from avp_fx.api.labels import could_label
from avp_fx.core.cloning import unwrapped
from avp_fx.core.errors import OptionError
from avp_fx.core.keywords import select_keywords
from avp_fx.core.private import pytree
from avp_fx.core.structure import PLAIN
from avp_fx.results.result import Moments
from avp_fx.runtime.capturing_module import CapturingModule
from avp_fx.runtime.noisy_view import plain, require_module
from avp_fx.runtime.plain_run import plain_outputs

Items = Mapping[Any, Any]
_LABEL_KEYS = ("labels", "label", "target", "y", "targets", "label_ids")
_INPUT_KEYS = {"image", "images", "img", "pixel_values", "input_ids", "input", "inputs", "features", "x"}
_BOOKKEEPING = {"id", "idx", "index", "indices", "special_tokens_mask", "offset_mapping"}
_LABEL_WORD = r"(labels?|targets?|truth|gold)"
_LABEL_NAME = re.compile(rf"{_LABEL_WORD}(_(ids?|idx|index|indices|class(es)?))?$|^class(es)?$|^y(_true)?$")
_BY_POSITION = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


@dataclass(frozen=True)
class Roles:
    """In keys of a batch: names or positions. A tuple of keys stands for a dict of those items."""

    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    selected: Mapping[str, Any] = field(default_factory=dict)
    labels: Any = None
    is_settled: bool = True
    """False if the readings agreed on this batch, as with a mask of ones, but may not on the next."""


class Interface:
    """What a module from `transform` or `monte_carlo`, or a plain model, is called with."""

    def __init__(self, net: nn.Module, needs_labels: bool = False) -> None:
        if not isinstance(net, nn.Module):
            require_module(net)
        net = unwrapped(net)
        self.model = plain(net.source if isinstance(net, CapturingModule) else net)
        parameters = _parameters(self.model.forward)
        self.positional = [p for p in parameters if p.kind in _BY_POSITION]
        self.named = {p.name: p for p in parameters if p.kind in _BY_NAME}
        self.required = [p.name for p in self.positional if p.default is p.empty]
        self.takes_any_count = any(p.kind == p.VAR_POSITIONAL for p in parameters)
        self.takes_any_name = any(p.kind == p.VAR_KEYWORD for p in parameters)
        select = net.select if isinstance(net, CapturingModule) else None
        self.selects = select_keywords(select)
        self.needs_labels = needs_labels
        self.wants_labels = needs_labels or any(self.selects.values())

    def arguments(self, roles: Roles, items: Items) -> tuple[tuple[Any, ...], dict[str, Any]]:
        args = tuple({k: items[k] for k in key} if type(key) is tuple else items[key] for key in roles.args)
        kwargs = {name: items[key] for name, key in roles.kwargs.items()}
        # A Hugging Face encoder-decoder derives its decoder's input from the labels, which it is not given.
        derive = getattr(self.model, "prepare_decoder_input_ids_from_labels", None)
        if derive and roles.labels is not None and kwargs and "decoder_input_ids" not in kwargs:
            kwargs["decoder_input_ids"] = derive(items[roles.labels])
        return args, kwargs

    def tried(self, args: Any, kwargs: Any) -> list[Tensor] | Exception:
        """The model's outputs, or what it raised."""
        means = pytree.tree_map_only(Moments, lambda x: x.mean, (args, kwargs), is_leaf=_is_moments)
        try:
            return plain_outputs(self.model, *means)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return error

    def runs(self, *args: Any) -> bool:
        return not isinstance(self.tried(args, {}), Exception)

    def __str__(self) -> str:
        return f"{type(self.model).__name__}.forward"


def _is_moments(value: Any) -> bool:
    return isinstance(value, Moments)


def _parameters(function: Any) -> list[Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # None, or a built-in
        return [Parameter("args", Parameter.VAR_POSITIONAL), Parameter("kwargs", Parameter.VAR_KEYWORD)]


def roles_by_position(interface: Interface, items: Items) -> Roles:
    """The inputs come first. The labels follow, and then anything else, such as an index."""
    count, least = len(items), max(1, len(interface.required))
    if count < least:
        raise OptionError(
            f"{interface} takes {', '.join(interface.required)}, but a batch has {count} items."
        )
    most = count if interface.takes_any_count else min(count, len(interface.positional))
    most = max(least, min(most, count - interface.wants_labels))
    if most == count > least and not _may_be_input(interface, count - 1, items):
        most -= 1
    outputs = {}
    if most > least:
        tried = {n: interface.tried(tuple(items.values())[:n], {}) for n in range(least, most + 1)}
        outputs = {n: found for n, found in tried.items() if not isinstance(found, Exception)}
    # If nothing runs, the call itself will raise the model's own error.
    taken, is_settled = max(outputs, default=max(least, min(most, count - 1))), True
    while taken - 1 in outputs and _may_be_labels(interface, taken - 1, items, outputs[taken - 1]):
        name = _name_at(interface, taken - 1)
        if not _rules_out(name, items[taken - 1]):
            if not _same(outputs[taken], outputs[taken - 1]):
                raise _ambiguous(interface, taken - 1, name)
            is_settled = False
        taken -= 1
    roles = Roles(tuple(range(taken)), is_settled=is_settled)
    roles = _with_padding_mask(interface, roles, items)
    rest = [key for key in range(taken, count) if key not in roles.kwargs.values()]
    return _with_labels(interface, roles, items, rest)


def _name_at(interface: Interface, place: int) -> str:
    return interface.positional[place].name if place < len(interface.positional) else f"args[{place}]"


def _names_labels(name: str) -> bool:
    """`true_labels` and `target_ids` do. `target_embedding` and `label_weights` do not."""
    return _LABEL_NAME.search(name) is not None


def _mentions_labels(name: str) -> bool:
    return re.search(rf"{_LABEL_WORD}|^y_", name) is not None or _names_labels(name)


def _is_input_after_all(interface: Interface, items: Items, key: Any, without: Roles, given: Roles) -> bool:
    """Whether an item that is named as labels does not fit the outputs, and does change them."""
    if not isinstance(items[key], Tensor):
        return False
    before = interface.tried(*interface.arguments(without, items))
    if isinstance(before, Exception) or _fits(items[key], before):
        return False
    after = interface.tried(*interface.arguments(given, items))
    return isinstance(after, list) and _are_alike(before, after) and not _same(before, after)


def _rules_out(name: str, item: Any) -> bool:
    """Whether an optional parameter of this name is for labels, or is a mask and the item is none."""
    is_whole = isinstance(item, Tensor) and not item.is_floating_point()
    return _names_labels(name) or ("mask" in name and is_whole and not _is_binary(item))


def _is_binary(item: Tensor) -> bool:
    return bool(((item == 0) | (item == 1)).all())


def _may_be_input(interface: Interface, place: int, items: Items) -> bool:
    """Whether a batch's last item may be the optional argument at its place."""
    if place >= len(interface.positional):
        return True
    parameter, item = interface.positional[place], items[place]
    if _names_labels(parameter.name):
        return _is_input_after_all(
            interface, items, place, Roles(tuple(range(place))), Roles(tuple(range(place + 1)))
        )
    if _rules_out(parameter.name, item) or isinstance(parameter.default, bool | str):
        return False
    # One label for each row could broadcast where one entry for each token is meant.
    per_token = parameter.name.endswith(("_ids", "attention_mask"))
    return isinstance(item, Moments) or (isinstance(item, Tensor) and item.ndim > per_token)


def _may_be_labels(interface: Interface, place: int, items: Items, outputs: Sequence[Tensor]) -> bool:
    if "mask" in _name_at(interface, place) and _is_padding_mask(items[place], items[0]):
        return False
    later = [items[key] for key in range(place + 1, len(items))]
    if any(_fits(x, outputs) and not _is_range(x) for x in later):
        return False
    return _fits(items[place], outputs) and all(_is_index(x) or not isinstance(x, Tensor) for x in later)


def _with_padding_mask(interface: Interface, roles: Roles, items: Items) -> Roles:
    """A mask that follows the inputs is not dropped because the model takes it in another place."""
    place = len(roles.args)
    masks = [name for name in list(interface.named)[place:] if "mask" in name]
    is_free = place + interface.wants_labels < len(items)
    if not (masks and is_free and _is_padding_mask(items[place], items[0])):
        return roles
    if any("mask" in _name_at(interface, earlier) for earlier in roles.args):
        return roles
    if "attention_mask" not in masks:
        raise _ambiguous(interface, place, masks[-1])
    return replace(roles, kwargs={"attention_mask": place})


def _ambiguous(interface: Interface, place: int, name: str) -> OptionError:
    return OptionError(
        f"Item {place} of each batch could be the labels, or the argument {name} of {interface}. Give the "
        'batches as dicts, with the arguments under their names and any labels under "labels".'
    )


def roles_by_name(interface: Interface, items: Items) -> Roles:
    """Keys go to the parameters of their names. A parameter that none names takes the one input left."""
    labels = _label_key(interface, items)
    free = [key for key in items if key != labels or key in interface.required]
    free = [key for key in free if key not in interface.selects or key in interface.named]
    named = {key: key for key in free if key in interface.named}
    # Lists of texts or file names would each need a capture of their own.
    others = [k for k in free if isinstance(k, str) and k not in named and _is_argument(items[k])]
    roles = _first_that_runs(interface, items, _readings(interface, items, named, others, labels))
    if labels in ("y", "target", "targets") and labels in interface.named:
        given = replace(roles, kwargs={**roles.kwargs, labels: labels}, labels=None)
        if _is_input_after_all(interface, items, labels, roles, given):
            roles, labels = given, None
    used = {*roles.args, *roles.kwargs.values()}
    rest = [key for key in free if key not in used]
    if not any(type(key) is tuple for key in roles.args):
        _require_no_misnamed(interface, roles, [key for key in others if key not in used])
    return _with_labels(interface, roles, items, rest if labels is None else [labels])


def _label_key(interface: Interface, items: Items) -> str | None:
    """A parameter called `y` or `target` may be an input. One that is required is taken for one."""
    keys = [key for key in _LABEL_KEYS if key in items]
    parameters = {key: interface.named[key] for key in keys if key in interface.named}
    sure = [key for key in keys if key not in parameters or "label" in key]
    optional = [key for key, parameter in parameters.items() if parameter.default is not parameter.empty]
    # Where the model requires `labels` itself, any other key is the likelier.
    return next(iter(sorted(sure, key=interface.required.__contains__) + optional), None)


def _is_argument(value: Any) -> bool:
    parts = pytree.tree_leaves(value, is_leaf=_is_moments)
    return isinstance(value, PLAIN) or any(isinstance(x, Tensor | Moments) for x in parts)


def _readings(
    interface: Interface, items: Items, named: dict[str, str], others: list[str], labels: Any
) -> list[Roles]:
    """The ways to call the model, the likeliest first."""
    missing = [name for name, p in interface.named.items() if p.default is p.empty and name not in named]
    passed = named | {key: key for key in others if interface.takes_any_name}
    readings = [Roles(kwargs=passed, labels=labels)] if passed and not missing else []
    if len(missing) == 1 or not (missing or named):
        inputs = [key for key in others if not isinstance(items[key], PLAIN) and key not in _BOOKKEEPING]
        inputs = [key for key in inputs if not _is_index(items[key])] or inputs
        inputs = [key for key in inputs if key.lower() in _INPUT_KEYS] or inputs
        if len(inputs) == 1:
            args, kwargs = ((), {missing[0]: inputs[0]}) if missing else ((inputs[0],), {})
            readings.append(Roles(args, named | kwargs, labels=labels))
        if not named:
            readings.append(Roles((tuple(key for key in items if _is_argument(items[key])),), labels=labels))
    return readings


def _first_that_runs(interface: Interface, items: Items, readings: list[Roles]) -> Roles:
    if len(readings) == 1 and not readings[0].args and readings[0].kwargs.keys() <= interface.named.keys():
        return readings[0]
    errors: list[Exception] = []
    for roles in readings:
        while isinstance(error := interface.tried(*interface.arguments(roles, items)), Exception):
            # A forward that takes any keyword may hand them to one that does not.
            unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
            if unknown is None or unknown[1] not in roles.kwargs:
                errors.append(error)
                break
            roles = replace(roles, kwargs={name: k for name, k in roles.kwargs.items() if name != unknown[1]})
        else:
            return roles
    raise OptionError(
        f"A batch has the keys {list(items)}, and {interface} takes {list(interface.named)}. Name each "
        "input after its parameter." + (f" The nearest call raised {errors[0]!r}." if errors else "")
    ) from next(iter(errors), None)


def _require_no_misnamed(interface: Interface, roles: Roles, dropped: Sequence[str]) -> None:
    def stems(name: str) -> set[str]:
        return {word[:3] for word in name.split("_")} - {"ids"}

    unfilled = [name for name in list(interface.named)[len(roles.args) :] if name not in roles.kwargs]
    for key in (key for key in dropped if key not in _BOOKKEEPING):
        for name in unfilled:
            if stems(key) & stems(name) and interface.named[name].default is None:
                raise OptionError(
                    f"{interface} takes no {key}, but it does take {name}. Rename that key of the batches, "
                    "or remove it."
                )


def _with_labels(interface: Interface, roles: Roles, items: Items, rest: list[Any]) -> Roles:
    """Finds the labels among the items that are no inputs, and the arguments of `select`."""
    selected = {name: name for name in interface.selects if name in items}
    unmatched = [name for name in interface.selects if name not in selected]
    takers = [name for name in unmatched if _names_labels(name)]
    missing = [name for name in unmatched if interface.selects[name]]
    # Under another name, it can only be given the one item that nothing else could want.
    if not takers and len(missing) == len(rest) == 1 and 0 in items and not interface.needs_labels:
        takers = missing
    labels = (
        _labels_among(interface, roles, items, rest) if takers or interface.needs_labels else roles.labels
    )
    selected |= {name: labels for name in takers[:1] if labels is not None}
    if missing := [name for name in missing if name not in selected]:
        raise OptionError(
            f"select takes {', '.join(missing)}, which the batches do not hold. Give them as dicts with "
            "those keys."
        )
    if labels is None and interface.needs_labels:
        raise OptionError(
            f"calibrate needs labels, and the batches hold only the inputs of {interface}. Give batches of "
            '(inputs…, labels), or dicts with a "labels" key.'
        )
    return replace(roles, selected=selected, labels=labels)


def _labels_among(interface: Interface, roles: Roles, items: Items, keys: list[Any]) -> Any:
    if roles.labels is not None:
        return roles.labels
    if 0 not in items:
        # Of named items, only a name can say that one is the labels. Beside an image, a mask is.
        keys = [key for key in keys if not isinstance(key, str) or key == "mask" or _mentions_labels(key)]
    if len(keys) > 1:
        keys = [key for key in keys if isinstance(items[key], Tensor)]
        outputs = interface.tried(*interface.arguments(roles, items))
        fitting = [key for key in keys if isinstance(outputs, list) and _fits(items[key], outputs)]
        keys = [key for key in fitting or keys if not _is_range(items[key])] or keys
        # In a small batch the labels may all differ, as an index does. By custom they come first.
        keys = [key for key in keys if not _is_index(items[key])] or keys[:1]
    if len(keys) > 1:
        raise OptionError(
            f"Any of the items {keys} of each batch could be the labels. Give the batches as (inputs…, "
            'labels), or as dicts with a "labels" key.'
        )
    return next(iter(keys), None)


def _fits(item: Any, outputs: Sequence[Tensor]) -> bool:
    return isinstance(item, Tensor) and any(could_label(item, output.shape) for output in outputs)


def _is_index(item: Any) -> bool:
    is_vector = isinstance(item, Tensor) and item.ndim == 1 and item.dtype in (torch.int32, torch.int64)
    return is_vector and len(item.unique()) == len(item)


def _is_range(item: Any) -> bool:
    return _is_index(item) and len(item) > 2 and int(item[0]) == 0 and bool((item.diff() == 1).all())


def _is_padding_mask(item: Any, first: Any) -> bool:
    """Whether it marks, in each row of the first input, one run of tokens that starts or ends the row."""
    if not (isinstance(item, Tensor) and isinstance(first, Tensor)) or item.shape != first.shape[:2]:
        return False
    if item.ndim != 2 or (first.ndim == 2 and first.is_floating_point()):
        return False
    steps = item.float().diff()
    # A boolean mask may mark the padding, and so be empty.
    has_tokens = item.dtype == torch.bool or bool(item.any(1).all())
    return _is_binary(item) and has_tokens and bool((steps <= 0).all() | (steps >= 0).all())


def _are_alike(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return [x.shape for x in first] == [x.shape for x in second]


def _same(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    if not _are_alike(first, second):
        return False
    return all(torch.allclose(a, b, 1e-4, 1e-6, equal_nan=True) for a, b in zip(first, second, strict=True))
