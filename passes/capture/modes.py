"""Finds which of a model's classes must be in train mode for all its noise to be on, and nothing else.

Eval mode hides noise, and train mode changes more than noise. So each class is tried: the model
runs with dropout replaced by its mean, and a class stays on only if that changes nothing else.
"""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from avp_fx.core import bytecode, private
from avp_fx.core.cloning import Clone
from avp_fx.core.errors import CaptureError
from avp_fx.core.private import pytree
from avp_fx.passes.capture.eager import (
    EagerRun,
    calling_line,
    foreign_state,
    generators_kept,
    has_drawn_since,
    is_draw,
    is_same,
    stream_state,
)

_NOISY: tuple[type, ...] = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)
_NOISY += (nn.FeatureAlphaDropout, nn.MultiheadAttention, nn.RNNBase, nn.RReLU)
# In eval mode these take a fused path that skips their dropout.
_FUSED = (nn.TransformerEncoderLayer, nn.TransformerEncoder)
_FUNCTIONAL = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout)
_SLOPES = (F.rrelu, torch.rrelu, torch.rrelu_)
_READS = (Tensor.__bool__, Tensor.__float__, Tensor.__int__, Tensor.item)
_NAMES = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
# For each function: the position and name of the argument that switches its dropout on.
_SWITCHES: dict[Any, tuple[int, str]] = {
    **dict.fromkeys(_FUNCTIONAL, (2, "training")),
    **{getattr(torch, name + suffix): (2, "train") for name in _NAMES for suffix in ("", "_")},
    **{getattr(torch.ops.aten, name): (2, "train") for name in _NAMES},
    **{getattr(torch.ops.aten, name).default: (2, "train") for name in _NAMES},
    **dict.fromkeys(_SLOPES, (3, "training")),
    torch.native_dropout: (2, "train"),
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
    spared: frozenset[str] = frozenset()
    """The lines whose dropout is off in any mode, and so is not forced."""

    def forcing(self) -> AbstractContextManager[Any]:
        return ForcedDropout(self.spared) if self.forced else nullcontext()


def _switched(switch: tuple[int, str], value: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """The switch's old value, and the arguments with its new one."""
    place, name = switch
    if len(args) > place:
        return args[place], (*args[:place], value, *args[place + 1 :]), kwargs
    return kwargs.get(name), args, {**kwargs, name: value}


def _rate(args: Any, kwargs: Any) -> Any:
    return (*args[1:], kwargs.get("p", 0.5))[0]


def is_switched_on(function: Any, args: Any, kwargs: Any) -> bool:
    if function not in _SWITCHES:
        return False
    switch = _switched(_SWITCHES[function], None, args, kwargs)[0]
    return function in (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d) if switch is None else bool(switch)


def is_switched_off(function: Any, args: Any, kwargs: Any) -> bool:
    """Whether this call is one of dropout that has a rate, and does nothing."""
    if function is F.multi_head_attention_forward:
        return not _switched(_SWITCHES[function], True, args, kwargs)[0] and args[10] != 0
    if function in _SLOPES:
        return not is_switched_on(function, args, kwargs)
    is_off = function in _FUNCTIONAL and _switched(_SWITCHES[function], True, args, kwargs)[0] is False
    return is_off and _rate(args, kwargs) != 0


class ForcedDropout(TorchFunctionMode):
    def __init__(self, spared: frozenset[str] = frozenset()) -> None:
        super().__init__()
        self.spared = spared

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (func in _FUNCTIONAL or func in _SLOPES) and not self._is_spared():
            _, args, kwargs = _switched(_SWITCHES[func], True, args, kwargs)
        return func(*args, **kwargs)

    def _is_spared(self) -> bool:
        # Dynamo has no stack to read.
        is_readable = bool(self.spared) and not torch.compiler.is_dynamo_compiling()
        return is_readable and calling_line(bytecode.defines_model) in self.spared


@dataclass
class _Trial(EagerRun):
    """One run with each dropout replaced by the identity, and what it showed."""

    clones: Mapping[nn.Module, nn.Module]
    on: Counter[type] = field(default_factory=Counter)
    off: Counter[tuple[type, str]] = field(default_factory=Counter)
    """Switched-off calls, by their module's class and their line."""
    rates: list[float] = field(default_factory=list)
    """Of the calls that are on. Some code switches dropout off by a rate of 0."""
    strays: set[str] = field(default_factory=set)
    """The lines of switched-off calls made by modules outside the clone, as through a closure."""
    draws: int = 0
    coins: list[Tensor] = field(default_factory=list)
    """Single random numbers, and those computed from them."""
    side_effect: str = ""
    foreign_draws: bool = False
    output: Any = None
    stream: list[Tensor] = field(default_factory=list)
    """The generators' states after the last draw that was seen."""

    def seen(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (switch := _SWITCHES.get(func)) is not None:
            was_on, args, kwargs = _switched(switch, 0.0 if "dropout" in switch[1] else False, args, kwargs)
            callers = list(_calling_modules())
            owner = type(next((module for module in callers if not isinstance(module, _NOISY)), None))
            if was_on:
                self.on[owner] += 1
                self.rates += [float(_rate(args, kwargs))] if switch[0] == 2 else []
            elif func in _FUNCTIONAL or func in _SLOPES:
                line = calling_line(bytecode.defines_model)
                self.off[owner, line] += 1
                self.strays |= {line} if callers and callers[0] not in self.clones else set()
        elif is_draw(func):
            self.count_unseen_draws()
            self.draws += 1
            drawn = func(*args, **kwargs)
            self.stream = stream_state()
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

    def count_unseen_draws(self) -> None:
        """Such as those of a scripted function, which show only in the generator's state."""
        self.draws += has_drawn_since(self.stream)

    @property
    def noise(self) -> float:
        return self.on.total() + self.draws + math.fsum(self.rates)


def _calling_modules() -> Iterator[nn.Module]:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not _tried.__code__:
        if isinstance(module := frame.f_locals.get("self"), nn.Module):
            yield module
        frame = frame.f_back


def _tried(model: nn.Module, training: set[type], call: Callable[[Clone], Any]) -> _Trial:
    clone = Clone(model, training).with_own_state()
    tables = {id(private.tables(module)[1]) for module in clone.originals}
    buffers = [(table, name, buffer) for table, name, buffer in clone.copies if id(table) in tables]
    trial, before = _Trial(clone.originals), foreign_state()

    def counted() -> None:
        trial.stream = stream_state()
        trial.output = call(clone)
        trial.count_unseen_draws()

    trial.run(counted)
    trial.foreign_draws = foreign_state() != before
    if not all(is_same(table[name], buffer) for table, name, buffer in buffers):
        trial.side_effect = "it updates a buffer"
    return trial


def _objection(trial: _Trial, base: _Trial) -> str:
    (leaves, spec), (base_leaves, base_spec) = (pytree.tree_flatten(t.output) for t in (trial, base))
    if trial.side_effect and not base.side_effect:
        return trial.side_effect
    if trial.foreign_draws and not base.foreign_draws:
        return "it draws numbers outside PyTorch"
    if spec != base_spec:
        return "it returns other outputs"
    # Noise drawn by hand cannot be replaced by its mean, so it does change the output.
    is_alike = trial.draws > base.draws or all(map(is_same, leaves, base_leaves))
    return "" if is_alike else "it changes the output"


def find_modes(model: nn.Module, call: Callable[[Clone], Any], overrides: Mapping[type, bool]) -> Modes:
    """`call` runs a clone of `model` on fresh copies of the user's inputs."""

    def attempt(training: set[type]) -> _Trial:
        with generators_kept():
            trial = _tried(model, training, call)
        noises[frozenset(training)] = trial.noise
        return trial

    def noise(training: set[type]) -> float:
        return noises[key] if (key := frozenset(training)) in noises else attempt(training).noise

    noises: dict[frozenset[type], float] = {}
    modules = list(Clone(model).originals.values())
    classes = list(dict.fromkeys(map(type, modules)))
    training = {cls for cls in classes if overrides.get(cls, issubclass(cls, _NOISY + _FUSED))}
    undecided = [cls for cls in classes if cls not in {*training, *overrides}]
    base = first = attempt(training)
    _require_repeatable(model, training, call, base)
    candidates = _candidates(modules, undecided, lambda on: noise(training | set(on)) > first.noise)
    forced: set[str] = set()
    rejected = {}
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
            forced |= _hidden_dropout(group[0], objection, trial, base)
    # Classes that switched on no dropout of their own can usually all go back to eval mode at once.
    idle = [cls for cls in accepted if base.on[cls] <= first.on[cls]]
    if len(idle) > 1 and noise(training - set(idle)) >= base.noise:
        training -= set(idle)
    for cls in accepted:
        if cls in training and noise(training - {cls}) >= base.noise:
            training.remove(cls)
    forced |= base.strays
    spared = frozenset(line for _, line in base.off) - forced
    return Modes(frozenset(training), bool(forced), rejected, spared)


def _groups(candidates: list[type], accepted: list[type]) -> Iterator[list[type]]:
    """All the classes at once, which usually passes; failing that, one at a time."""
    if len(candidates) > 1:
        yield candidates
    if not accepted:
        yield from ([cls] for cls in candidates)


def _candidates(modules: list[nn.Module], classes: list[type], adds_noise: Callable[..., bool]) -> list[type]:
    """The classes whose flag may switch noise on."""
    own = [cls for cls in classes if _is_users_class(cls) and not issubclass(cls, private.BatchNorm)]
    patched = {type(module) for module in modules if _is_patched(module)}
    # A hook or the user's forward may read the flag of one of PyTorch's own modules.
    others = [cls for cls in classes if cls in patched or not issubclass(cls, private.BatchNorm)]
    others = [cls for cls in others if cls not in own]
    if not others or not (own or patched):
        return own
    try:
        return own + others if adds_noise(others) else own
    except Exception:
        return own + others


def _is_users_class(cls: type) -> bool:
    return any(base is not object and not base.__module__.startswith("torch.") for base in cls.__mro__)


def _is_patched(module: nn.Module) -> bool:
    code = getattr(module.forward, "__code__", None)
    is_replaced = "forward" in vars(module) or code is None or bytecode.is_users(code.co_filename)
    return is_replaced or any(private.hooks(module)) or any(private.GLOBAL_HOOKS)


def _hidden_dropout(cls: type, objection: str, trial: _Trial | None, base: _Trial) -> set[str]:
    """The lines of a rejected class's dropout, which can be forced on. Raises if it has noise that cannot."""
    if trial is None:
        return {line for owner, line in base.off if owner is cls}
    # A hook's dropout may follow the flag of another module than its own.
    switched = base.off - trial.off
    switched_on = sum(count for (owner, _), count in switched.items() if owner is cls)
    has_rates = trial.rates.count(0) < base.rates.count(0)
    if trial.on[cls] - base.on[cls] > switched_on or trial.draws > base.draws or has_rates:
        raise CaptureError(
            f"{cls.__name__} ({_definition(cls)}) has noise only in train mode, where {objection} too. "
            f"Say which mode you mean: avp_fx.stochastic(model, modes={{{cls.__name__}: True}}), "
            "or False to leave that noise out."
        )
    return {line for _, line in switched}


def _definition(cls: type) -> str:
    code = getattr(inspect.unwrap(getattr(cls, "forward")), "__code__", None)  # noqa: B009
    return f"{code.co_filename}:{code.co_firstlineno}" if code else cls.__module__


def _require_repeatable(model: nn.Module, training: set[type], call: Any, base: _Trial) -> None:
    """A number from Python's or NumPy's generator would be captured as a constant."""
    if not base.foreign_draws:
        return
    with generators_kept():
        for _ in range(8):
            if _objection(_tried(model, training, call), base):
                raise CaptureError(
                    f"{type(model).__name__} ({_definition(type(model))}) draws noise from Python's or "
                    "NumPy's generator, which capture cannot see. Draw it with torch.rand or torch.randn."
                )
