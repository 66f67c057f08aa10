"""Finds which of a model's classes must be in train mode for all its noise to be on, and nothing else.

Eval mode hides noise, and train mode changes more than noise. So each class is tried: the model
runs with dropout replaced by its mean, and a class stays on only if that changes nothing else.
"""

import inspect
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from avp_fx.core import private
from avp_fx.core.cloning import cloned
from avp_fx.core.errors import CaptureError
from avp_fx.core.private import pytree

_NOISY: tuple[type, ...] = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_NOISY += (nn.FeatureAlphaDropout, nn.MultiheadAttention, nn.RNNBase, nn.RReLU)
# In eval mode these take a fused path that skips their dropout.
_FUSED = (nn.TransformerEncoderLayer, nn.TransformerEncoder)
_FUNCTIONAL = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout)
_READS = (Tensor.__bool__, Tensor.__float__, Tensor.__int__, Tensor.item)
_NAMES = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
# For each function: the position and name of the argument that switches its dropout on.
_SWITCHES: dict[Any, tuple[int, str]] = {
    **dict.fromkeys(_FUNCTIONAL, (2, "training")),
    **{getattr(torch, name + suffix): (2, "train") for name in _NAMES for suffix in ("", "_")},
    F.multi_head_attention_forward: (13, "training"),
    F.scaled_dot_product_attention: (4, "dropout_p"),
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), (5, "dropout")),
}


@dataclass(frozen=True)
class Modes:
    training: frozenset[type]
    forced: bool = False
    """Whether dropout calls that are switched off must be switched on from outside."""
    rejected: Mapping[str, str] = field(default_factory=dict)
    """The classes left in eval mode because train mode does more than add noise, and what it does."""


def _switched(switch: tuple[int, str], value: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """The switch's old value, and the arguments with its new one."""
    place, name = switch
    if len(args) > place:
        return args[place], (*args[:place], value, *args[place + 1 :]), kwargs
    return kwargs.get(name), args, {**kwargs, name: value}


def is_switched_off(function: Any, args: Any, kwargs: Any) -> bool:
    """Whether this call is one of dropout that has a rate, and does nothing."""
    if function is F.multi_head_attention_forward:
        return not _switched(_SWITCHES[function], True, args, kwargs)[0] and args[10] != 0
    rate = (*args[1:], kwargs.get("p", 0.5))[0]
    is_off = function in _FUNCTIONAL and _switched(_SWITCHES[function], True, args, kwargs)[0] is False
    return is_off and rate != 0


class ForcedDropout(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FUNCTIONAL:
            _, args, kwargs = _switched(_SWITCHES[func], True, args, kwargs)
        return func(*args, **kwargs)


@dataclass
class _Trial(TorchFunctionMode):
    """One run with each dropout replaced by the identity, and what it showed."""

    clones: Mapping[nn.Module, nn.Module]
    on: Counter[type] = field(default_factory=Counter)
    off: Counter[type] = field(default_factory=Counter)
    strays: int = 0
    """Switched-off calls made by modules outside the clone, as through a closure."""
    draws: int = 0
    coins: list[Tensor] = field(default_factory=list)
    """Single random numbers, and those computed from them."""
    side_effect: str = ""
    foreign_draws: bool = False
    output: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (switch := _SWITCHES.get(func)) is not None:
            was_on, args, kwargs = _switched(switch, 0.0 if "dropout" in switch[1] else False, args, kwargs)
            callers = list(_calling_modules())
            owner = type(next((module for module in callers if not isinstance(module, _NOISY)), None))
            if was_on:
                self.on[owner] += 1
            elif func in _FUNCTIONAL:
                self.off[owner] += 1
                self.strays += bool(callers) and callers[0] not in self.clones
        elif getattr(func, "__name__", "").rstrip("_").removesuffix("_like") in _DRAWS:
            self.draws += 1
            drawn = func(*args, **kwargs)
            self.coins += [drawn] if isinstance(drawn, Tensor) and drawn.numel() == 1 else []
            return drawn
        result = func(*args, **kwargs)
        if any(x is coin for coin in self.coins for x in args):
            if isinstance(result, Tensor):
                self.coins += [result] if result.numel() == 1 else []
            elif func in _READS:
                # As LayerDrop does. No graph can hold that, and it is not dropout.
                self.draws, self.side_effect = self.draws - 1, "it branches on a random number"
        return result

    @property
    def noise(self) -> int:
        return self.on.total() + self.draws


_DRAWS = {"bernoulli", "rand", "randn", "normal", "uniform", "randint", "randperm", "multinomial", "poisson"}
_DRAWS |= {"exponential", "log_normal", "cauchy", "geometric", "random", "binomial", "gumbel_softmax"}
_DRAWS |= {"native_dropout", "_standard_gamma", "_sample_dirichlet"}


def _calling_modules() -> Iterator[nn.Module]:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _tried.__code__:
        if isinstance(module := frame.f_locals.get("self"), nn.Module):
            yield module
        frame = frame.f_back


def _foreign_state() -> Any:
    numpy = sys.modules.get("numpy")
    return random.getstate(), numpy and [str(part) for part in numpy.random.get_state()]


@contextmanager
def _generators_kept(devices: list[torch.device]) -> Iterator[None]:
    """Each trial draws the same numbers, and the user's streams go on as if there had been none."""
    numpy = sys.modules.get("numpy")
    states = random.getstate(), numpy and numpy.random.get_state()
    try:
        with torch.random.fork_rng(devices):
            yield
    finally:
        random.setstate(states[0])
        if numpy:
            numpy.random.set_state(states[1])


def _tried(model: nn.Module, training: set[type], call: Callable[[nn.Module], Any]) -> _Trial:
    clone, originals = cloned(model, training)
    tables = (private.tables(module)[1] for module in originals)
    buffers = [(table, name, buffer) for table in tables for name, buffer in table.items()]
    for table, name, buffer in buffers:
        table[name] = None if buffer is None else buffer.clone()
    trial, before = _Trial(originals), _foreign_state()
    with torch.no_grad(), trial:
        trial.output = call(clone)
    trial.foreign_draws = _foreign_state() != before
    if any(buffer is not None and not _same(table[name], buffer) for table, name, buffer in buffers):
        trial.side_effect = "it updates a buffer"
    return trial


def _same(first: Any, second: Any) -> bool:
    """Up to the rounding of a different kernel."""
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return isinstance(first, Tensor) == isinstance(second, Tensor)
    if first.shape != second.shape or first.layout != torch.strided or not first.numel():
        return first.shape == second.shape
    if not first.is_floating_point():
        return torch.equal(first, second)
    tolerance = torch.finfo(first.dtype).eps ** 0.5
    allowed = tolerance * float(first.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first, second, 0, allowed, equal_nan=True)


def _objection(trial: _Trial, base: _Trial) -> str:
    (leaves, spec), (base_leaves, base_spec) = (pytree.tree_flatten(t.output) for t in (trial, base))
    if trial.side_effect and not base.side_effect:
        return trial.side_effect
    if trial.foreign_draws and not base.foreign_draws:
        return "it draws numbers outside PyTorch"
    if spec != base_spec:
        return "it returns other outputs"
    # Noise drawn by hand cannot be replaced by its mean, so it does change the output.
    return "" if trial.draws > base.draws or all(map(_same, leaves, base_leaves)) else "it changes the output"


def find_modes(model: nn.Module, call: Callable[[nn.Module], Any], overrides: Mapping[type, bool]) -> Modes:
    """`call` runs a clone of `model` on fresh copies of the user's inputs."""
    devices = list({t.device for t in (*model.parameters(), *model.buffers()) if t.device.type == "cuda"})

    def attempt(training: set[type]) -> _Trial:
        with _generators_kept(devices):
            return _tried(model, training, call)

    classes = list(dict.fromkeys(type(module) for module in cloned(model)[1]))
    training = {cls for cls in classes if overrides.get(cls, issubclass(cls, _NOISY + _FUSED))}
    candidates = [cls for cls in classes if cls not in {*training, *overrides} and _may_hide_noise(cls)]
    base = first = attempt(training)
    _require_repeatable(model, training, call, base, devices)
    forced, rejected = False, {}
    accepted: list[Any] = []
    for group in _groups(candidates, accepted):
        try:
            trial = attempt(training | set(group))
            objection = _objection(trial, base)
        except Exception as error:
            trial, objection = None, f"it raises {type(error).__name__}"
        if not objection:
            training, base = training | set(group), trial or base
            accepted += group
        elif len(group) == 1:
            rejected[group[0].__name__] = objection
            forced |= _hides_dropout(group[0], objection, trial, base)
    # Classes that switched on no dropout of their own can usually all go back to eval mode at once.
    idle = [cls for cls in accepted if base.on[cls] <= first.on[cls]]
    if len(idle) > 1 and attempt(training - set(idle)).noise >= base.noise:
        training -= set(idle)
    for cls in accepted:
        if cls in training and attempt(training - {cls}).noise >= base.noise:
            training.remove(cls)
    return Modes(frozenset(training), forced or base.strays > 0, rejected)


def _groups(candidates: list[type], accepted: list[type]) -> Iterator[list[type]]:
    """All the classes at once, which usually passes; failing that, one at a time."""
    if len(candidates) > 1:
        yield candidates
    if not accepted:
        yield from ([cls] for cls in candidates)


def _may_hide_noise(cls: type) -> bool:
    own = [base for base in cls.__mro__ if base is not object and not base.__module__.startswith("torch.")]
    return bool(own) and not issubclass(cls, private.BatchNorm)


def _hides_dropout(cls: type, objection: str, trial: _Trial | None, base: _Trial) -> bool:
    """Whether a rejected class has dropout that can be forced on. Raises if it has noise that cannot."""
    if trial is None:
        return base.off[cls] > 0
    switched_on = base.off[cls] - trial.off[cls]
    if trial.on[cls] - base.on[cls] > switched_on or trial.draws > base.draws:
        raise CaptureError(
            f"{cls.__name__} ({_definition(cls)}) has noise only in train mode, where {objection} too. "
            f"Say which mode you mean: avp_fx.stochastic(model, modes={{{cls.__name__}: True}}), "
            "or False to leave that noise out."
        )
    return switched_on > 0


def _definition(cls: type) -> str:
    code = getattr(inspect.unwrap(getattr(cls, "forward")), "__code__", None)  # noqa: B009
    return f"{code.co_filename}:{code.co_firstlineno}" if code else cls.__module__


def _require_repeatable(model: nn.Module, training: set[type], call: Any, base: _Trial, devices: Any) -> None:
    """A number from Python's or NumPy's generator would be captured as a constant."""
    if not base.foreign_draws:
        return
    with _generators_kept(devices):
        for _ in range(8):
            with torch.random.fork_rng(devices):
                again = _tried(model, training, call)
            if _objection(again, base):
                raise CaptureError(
                    f"{type(model).__name__} ({_definition(type(model))}) draws noise from Python's or "
                    "NumPy's generator, which capture cannot see. Draw it with torch.rand or torch.randn."
                )
