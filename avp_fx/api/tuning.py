"""`Transformed.tune`: reads its inputs, and turns the search's result into a `Tuning`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from avp_fx.api.batch_roles import Interface
from avp_fx.api.batching import batches
from avp_fx.core import private
from avp_fx.core.errors import OptionError
from avp_fx.core.keywords import parted, select_keywords
from avp_fx.passes.capture.export import Call
from avp_fx.passes.pipeline import Compilation
from avp_fx.passes.plan.tuned import fitted, graph_marks, named, pooled_ranges
from avp_fx.results.result import Moments
from avp_fx.results.tuning import Tuning
from avp_fx.runtime.capturing_module import CapturingModule, as_call, signature
from avp_fx.runtime.propagator import Propagator
from avp_fx.runtime.tuning import effort
from avp_fx.runtime.tuning.examples import Examples
from avp_fx.runtime.tuning.search import Found, Search
from avp_fx.runtime.tuning.tiles import tile_sides, tiled
from avp_fx.runtime.verification.trial import own_generator

_MOST_INPUT_BYTES = 2**29


@torch.inference_mode(False)
@torch.no_grad()
def fit(net: CapturingModule, args: tuple[Any, ...], kwargs: dict[str, Any], progress: bool) -> Tuning:
    """`net` is frozen and untuned."""
    program, calls = _captured(net, _calls(net, args, kwargs))
    _require_finite_outputs(program, calls)
    program.verify(calls[0].tensors)
    cache = net.cache
    fitted_on, taken = _in_tiles(net, program, calls)
    with private.no_autocast():
        with own_generator(program.state.device, 0):
            examples, tensors = _examples(fitted_on, taken[0]), [list(x.tensors) for x in taken]
            found = Search(fitted_on.state, examples, tensors, progress).best()
        tuning = _stored(net.source, fitted_on.state, found)
        program.retune(tuning, calls[0].tensors)
    net.cache = cache.with_only(program)
    return tuning


def _require_finite_outputs(program: Propagator, calls: Sequence[Call]) -> None:
    """An infinite entry may be a mask's, so the model decides."""
    for number, call in enumerate(calls):
        if any(x.layout == torch.strided and bool(x.isinf().any()) for x in call.tensors):
            with own_generator(program.state.device, 0):
                is_valid = _examples(program, call).is_valid(list(call.tensors))
            if not is_valid:
                raise OptionError(
                    f"Batch {number} holds infinities, for which the model gives NaN. Leave those rows out."
                )


def _stored(model: nn.Module, state: Compilation, found: Found) -> Tuning:
    groups = {"measured": {name: torch.tensor(own, device="cpu") for name, own in found.measured.items()}}
    if found.design is None:
        return Tuning.of(None, model, (), **groups)
    own, names = fitted(found.design), named(state.facts, found.design)
    groups["constants"] = {key: own.constants[n][role] for key, (n, role) in names.items()}
    groups |= {
        "graph": graph_marks(state.facts),
        "pooled": pooled_ranges(state.facts, found.design, found.spans_lengths),
    }
    return Tuning.of(own.recipe, model, state.captured.constants, **groups)


def _calls(net: CapturingModule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Call]:
    if not args and not kwargs:
        raise OptionError("tune needs inputs: pass the model's arguments, or a loader.")
    given: Iterable[Any] = [(args, kwargs)]
    if len(args) == 1 and not kwargs and not isinstance(args[0], Tensor | Moments):
        given = ((x.args, x.keywords) for x in batches(Interface(net), args[0], "", progress=False))
    for number, call in enumerate(as_call(*arguments) for arguments in given):
        for place, x in enumerate(call.tensors):
            if x.layout == torch.strided and bool(x.isnan().any()):
                raise OptionError(
                    f"Tensor {place} of batch {number} holds NaN, which would spoil the fit. Leave those "
                    "rows out, or fill them in."
                )
        # A loader may write its next batch over this one.
        if all(x.shape[:1] != (0,) for x in call.tensors[:1]):
            yield call._replace(tensors=[x.detach().clone() for x in call.tensors])


def _captured(net: CapturingModule, given: Iterator[Call]) -> tuple[Propagator, Sequence[Call]]:
    """The capture that takes most of the calls, and those. It reads no more of them than a fit can use."""
    calls: list[Call] = []
    programs: dict[Propagator, Call] = {}
    rows = size = 0
    for call in given:
        net.prepared(call)
        programs.setdefault(program := net.cache.latest, call)
        calls.append(call)
        examples = _examples(program, programs[program])
        rows += examples.rows(call.tensors)
        size += sum(x.numel() * x.itemsize for x in call.tensors)
        enough = rows >= effort.most_rows(program.state, examples.captured_rows)
        if enough or (size > _MOST_INPUT_BYTES and rows >= 2 * effort.LEAST_ROWS):
            break
    if not calls:
        raise OptionError("tune was given no rows.")
    taken = (
        (program, [x for x in calls if signature(x) == signature(first) and program.accepts(x.tensors)])
        for program, first in programs.items()
    )
    return max(taken, key=lambda pair: len(pair[1]))


def _in_tiles(
    net: CapturingModule, program: Propagator, calls: Sequence[Call]
) -> tuple[Propagator, Sequence[Call]]:
    """The same, unless its rows are large and the model takes tiles of them."""
    examples = _examples(program, calls[0])
    if not (sides := tile_sides(program.state, examples, calls[0].tensors)):
        return program, calls
    tiles = [call._replace(tensors=x) for call in calls for x in tiled(call.tensors, examples.axes, sides)]
    if not _runs(net, tiles[0]):
        return program, calls
    # A long loader is cut short, so each stretch of it must come from all over the images.
    order = torch.randperm(len(tiles), generator=torch.Generator().manual_seed(0), device="cpu")
    # A capture that takes any length counts its work at the length that it saw.
    net.use(net.snapshot)
    own, taken = _captured(net, (tiles[place] for place in order))
    own.verify(taken[0].tensors)
    return own, taken


def _runs(net: CapturingModule, call: Call) -> bool:
    args, kwargs = call.arguments(call.tensors, lambda mean, _: mean)
    outputs = Interface(net).tried(args, parted(select_keywords(net.select), kwargs)[0])
    return not isinstance(outputs, Exception)


def _examples(program: Propagator, like: Call) -> Examples:
    return Examples(program.state, like, program.accepts)
