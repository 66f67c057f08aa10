"""`calibrate`: fits the size of the uncertainty to labels."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, groupby
from typing import Any

import torch
from torch import Tensor

from avp_fx.api.batch_roles import Interface
from avp_fx.api.batching import batches
from avp_fx.api.labels import Labelled, Reading, Task, read_labels
from avp_fx.api.token_labels import TokenLabels
from avp_fx.api.transformed import Transformed
from avp_fx.core.devices import precise
from avp_fx.core.errors import OptionError
from avp_fx.core.private import pytree
from avp_fx.core.progress import stages_shown
from avp_fx.core.structure import leaves
from avp_fx.results.calibration import Calibration
from avp_fx.results.result import Moments, concatenated
from avp_fx.runtime.capturing_module import CapturingModule

# So much of the results is held back, to learn what the labels mean. The rest streams through.
_MOST_HELD_BYTES = 2**27
_LEAST_LABELS = 4
# Small batches of a table are joined up to this many entries, as each step costs as much for few as for many.
_JOINED_ENTRIES = 2**12
# Temperatures are exp(_STEP · place), for whole places up to ±_LAST_PLACE: from 1/8,000 to 8,000.
_STEP, _LAST_PLACE = 0.375, 24
# A wide prior on the temperature's logarithm. Without it, labels that are all predicted would give 0.
_PRIOR_STD = 2.0


@torch.no_grad()
def calibrate(
    net: Transformed,
    loader: Iterable[Any],
    *,
    task: Task | None = None,
    conformal: bool = False,
    dim: int | None = None,
    progress: bool = True,
) -> Transformed:
    """Fits the first floating-point output of `net` to held-out labels, in place, and returns `net`.

    For regression, it finds the scale of the deviation and the observation noise of greatest
    likelihood; for classification, the temperature of the logits. The fit replaces any earlier
    one, and is saved in the module's `state_dict`. If it raises, `net` is as it was.

    Args:
        net: From `transform`.
        loader: Batches as for `predict`, with labels: targets, class numbers, or binary, one-hot or soft
            labels. NaN is ignored, and so are the class numbers below 0, and 255 where it is no class.
        task: By default it follows from the labels' shape and values.
        conformal: For regression, makes `interval` split-conformal. Its coverage then holds whatever
            the errors' distribution.
        dim: The class axis. By default it is the one that the labels lack, or sum to one along.
        progress: Whether to show a progress bar.
    """
    if not isinstance(net, Transformed):
        raise OptionError(f"calibrate takes the result of avp_fx.transform, not a {type(net).__name__}.")
    if task not in (None, "regression", "classification"):
        raise OptionError(f'task={task!r} is unknown. Choose "regression" or "classification".')
    rest = _labelled(net, loader, progress)
    held = _first_of(rest)
    reading = read_labels(held, task, dim)
    if reading.task == "regression":
        fitted = _noise([_errors(pair, reading) for pair in chain(held, rest)], conformal)
    elif conformal:
        raise OptionError(
            "Conformal intervals are for regression, and these labels are classes. Leave conformal out to "
            'fit a temperature, or pass task="regression".'
        )
    else:
        fitted = {"temperature": _temperature(held, rest, reading)}
    net.calibration = Calibration({name: x.to(held[0].result.var) for name, x in fitted.items()})
    return net


def _labelled(net: Transformed, loader: Iterable[Any], progress: bool) -> Iterator[Labelled]:
    interface = Interface(net, needs_labels=True)
    tokens = TokenLabels(interface)
    for batch in batches(interface, loader, "Calibrating", progress):
        with stages_shown(progress):
            uncalibrated = CapturingModule.forward(net, *batch.args, **batch.keywords)
        yield tokens.aligned(batch, next(x for x in leaves(uncalibrated) if isinstance(x, Moments)))


def _first_of(pairs: Iterator[Labelled]) -> list[Labelled]:
    held, size = [], 0
    for pair in pairs:
        held.append(pair)
        size += sum(x.nbytes for x in pytree.tree_leaves(pair.result))
        if size > _MOST_HELD_BYTES:
            break
    return held


def _require_labels(count: int, least: int = _LEAST_LABELS, what: str = "labels") -> None:
    if count < least:
        raise OptionError(
            f"calibrate needs at least {least} {what}, and found {count} that are not NaN or ignored, and "
            "whose output is finite. Give it more rows, and check the inputs for NaN."
        )


def _errors(pair: Labelled, reading: Reading) -> Tensor:
    """(2, *shape): squared errors and variances, both NaN where either is unknown."""
    labels, mean, var = (precise(x) for x in (reading.cleaned(pair), pair.result.mean, pair.result.var))
    both = torch.stack(torch.atleast_1d((labels - mean).square(), var))
    both = both.masked_fill(~both.isfinite().all(0), torch.nan)
    return both[..., None] if pair.is_per_token else both


def _noise(parts: Sequence[Tensor], conformal: bool) -> dict[str, Tensor]:
    """A table's outputs each get a fit of their own. Those of maps and sequences are pooled."""
    is_table = parts[0].ndim == 3 and len({part.shape[2:] for part in parts}) == 1
    columns = parts[0].shape[2] if is_table else 1
    pairs = torch.cat([part.reshape(2, -1, columns) for part in parts], 1)
    _require_labels(int(pairs[0].isfinite().sum(0).min()), what="labels for each output")
    if not conformal:
        return _likeliest(*pairs)
    # Scores must come from rows that the fit has not seen. Two parameters need few. The choice is
    # shuffled, as the rows' order may have a period.
    rows = [row for part in parts for row in part.reshape(2, part.shape[1], -1, columns).unbind(1)]
    rows = [row for row in rows if not bool(row.isnan().all())]
    _require_labels(len(rows), least=2, what="rows for conformal intervals")
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu").tolist()
    count = math.ceil(len(rows) / 4)
    seen, (error, var) = (torch.cat([rows[n] for n in some], 1) for some in (order[:count], order[count:]))
    _require_labels(int(seen[0].isfinite().sum(0).min()), 1, "label for each output in a quarter of the rows")
    fitted = _likeliest(*seen)
    total = fitted["scale"].square() * var + fitted["noise_var"]
    scores = (error / total)[error.isfinite()].sqrt().sort().values
    # A row's entries may all err together, so the guarantee counts rows: one quantile is kept for each.
    unseen = len(rows) - count
    places = (torch.arange(1, unseen + 1, device="cpu") * len(scores) - 1) // unseen
    return fitted | {"scores": scores[places]}


def _likeliest(error: Tensor, var: Tensor) -> dict[str, Tensor]:
    """For each column of (labels, outputs): error ≈ scale² · var + noise_var."""
    unit = var.nanmean(0)
    varies = unit > 0
    relative = var / unit.where(varies, 1)

    def shape(share: Tensor) -> Tensor:
        return share * relative + (1 - share)

    # Given the variance's share, the best overall size has a closed form.
    shares = torch.linspace(0.005, 0.995, 100, dtype=var.dtype, device=var.device)
    losses = torch.stack([(error / x).nanmean(0).log() + x.log().nanmean(0) for x in map(shape, shares)])
    share = shares[losses.argmin(0)]
    size = (error / shape(share)).nanmean(0).clamp_min(1e-30)
    scale = (size * share / unit).sqrt().where(varies, 1)
    return {"scale": scale.squeeze(0), "noise_var": (size * (1 - share)).squeeze(0)}


def _joined(pairs: Sequence[Labelled], reading: Reading) -> Iterator[tuple[Moments, Tensor]]:
    """Results and their cleaned labels, in fewer batches."""
    for shape, group in groupby(pairs, lambda pair: pair.result.shape):
        alike, is_table = list(group), len(shape) == 2 and reading.axis != 0
        step = max(1, _JOINED_ENTRIES // max(1, shape.numel())) if is_table else 1
        for some in (alike[start : start + step] for start in range(0, len(alike), step)):
            results, labels = [pair.result for pair in some], list(map(reading.cleaned, some))
            yield (concatenated(results), torch.cat(labels)) if len(some) > 1 else (results[0], labels[0])


def _downhill(loss: Callable[[int], float], place: int, step: int, last: int) -> int:
    """Where the loss stops falling, on the way to `last`."""
    while place != last and loss(place + step) < loss(place):
        place += step
    return place


def _loss(result: Moments, labels: Tensor, reading: Reading, place: int) -> Tensor:
    """The batch's negative log-likelihood at one temperature, and the number of labels that it is over."""
    factor = math.exp(-_STEP * place)
    probs = result.scaled(factor, factor).probs(reading.axis).float()

    def surprise(chance: Tensor) -> Tensor:
        return -chance.clamp_min(1e-30).log()

    if reading.axis is None:
        # 1 − p rounds to 0 long before p does.
        losses = labels * surprise(probs) + (1 - labels) * surprise((1 - probs).clamp_min(2**-25))
    elif reading.is_index:
        losses = surprise(probs.gather(reading.axis, labels.nan_to_num(0).long()))[labels.isfinite()]
    else:
        losses = (labels * surprise(probs)).sum(reading.axis)
    losses = precise(losses[losses.isfinite()])
    return torch.stack([losses.sum(), losses.new_tensor(len(losses))])


def _temperature(held: Sequence[Labelled], rest: Iterable[Labelled], reading: Reading) -> Tensor:
    """The held batches find its neighbourhood. All then settle it, by a parabola on a log scale."""
    joined = list(_joined(held, reading))

    @cache
    def held_loss(place: int) -> Tensor:
        return torch.stack([_loss(*pair, reading, place) for pair in joined]).sum(0)

    def penalised(loss: Tensor, place: int) -> float:
        return float(loss[0]) + (_STEP * place / _PRIOR_STD) ** 2 / 2

    # From the hot end, since at the cold one the loss is clamped, and so flat.
    centre = _downhill(lambda at: penalised(held_loss(at), at), _LAST_PLACE, -4, -_LAST_PLACE)
    later: dict[int, Any] = {}
    for pair in rest:
        labels = reading.cleaned(pair)
        for place in range(centre - 8, centre + 9):
            later[place] = later.get(place, 0) + _loss(pair.result, labels, reading, place)

    def total(place: int) -> float:
        return penalised(held_loss(place) + later.get(place, 0), place)

    _require_labels(int((held_loss(centre) + later.get(centre, 0))[1]))
    _require_agreement(*(float(held_loss(place)[0]) for place in (0, centre, _LAST_PLACE)))
    reach = 8 if later else 4
    best = _downhill(total, _downhill(total, centre, 1, centre + reach), -1, centre - reach)
    if abs(best - centre) == reach:
        raise OptionError(
            f"The best temperature lies beyond {math.exp(_STEP * best):.3g}, where the search ends. "
            "Shuffle the loader, and check that the output holds the logits of these labels."
        )
    before, here, after = map(total, range(best - 1, best + 2))
    offset = (before - after) / (2 * max(before - 2 * here + after, 1e-12))
    return torch.tensor(math.exp(_STEP * (best + offset)), dtype=torch.float64, device="cpu")


def _require_agreement(uncalibrated: float, best: float, guessing: float) -> None:
    """A sure model that does no better than guessing has been given the wrong labels."""
    if uncalibrated > 2 * guessing + 20 and best > 0.99 * guessing - 1:
        raise OptionError(
            "The model is sure of its answers, yet at no temperature do they predict these labels better "
            "than guessing. Check that the labels belong to these rows, and number the classes as in "
            "training."
        )
