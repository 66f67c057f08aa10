"""What every eager run of the user's code for a capture needs: no trace left behind, and nothing hidden."""

import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from avp_fx.core import bytecode, private
from avp_fx.core.autocast import current_autocast, under_autocast
from avp_fx.core.private import pytree
from avp_fx.passes.capture.fused import unfused

SEED = 0x5EED_AF9F
"""Of PyTorch's generators at the start of each such run."""
_UNCOMPILED = threading.RLock()

_DRAWS = {"bernoulli", "rand", "randn", "normal", "uniform", "randint", "randperm", "multinomial", "poisson"}
_DRAWS |= {"exponential", "log_normal", "cauchy", "geometric", "random", "binomial", "gumbel_softmax"}
_DRAWS |= {"_standard_gamma", "_sample_dirichlet"}


def name_of(function: Any) -> str:
    """The same for `rand`, `rand_like` and `aten.rand.default`, and for `normal` and `normal_`."""
    return getattr(function, "__name__", "").split(".")[0].rstrip("_").removesuffix("_like")


def is_draw(function: Any) -> bool:
    """Whether it draws by hand, as opposed to being dropout."""
    return name_of(function) in _DRAWS


def calling_line(is_wanted: Callable[[str], bool] = bytecode.is_users) -> str:
    """The innermost line on the stack whose file is wanted."""
    frames = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    return next((f"{file}:{line}" for file, line in frames if is_wanted(file)), "")


def default_generators() -> list[torch.Generator]:
    """Of the devices in use."""
    return [torch.default_generator, *torch.cuda.default_generators, *private.mps_generators()]


def stream_state() -> list[Tensor]:
    return [generator.get_state() for generator in default_generators()]


def has_drawn_since(state: list[Tensor]) -> bool:
    with private.untraced():
        return not all(map(torch.equal, stream_state(), state))


def foreign_state() -> Any:
    numpy = sys.modules.get("numpy")
    return random.getstate(), numpy and [str(part) for part in numpy.random.get_state()]


def advance_foreign() -> None:
    random.random()
    if numpy := sys.modules.get("numpy"):
        numpy.random.random()


@contextmanager
def generators_kept() -> Iterator[None]:
    """The user's streams go on as if nothing had been drawn inside."""
    numpy = sys.modules.get("numpy")
    states = random.getstate(), numpy and numpy.random.get_state()
    own = [(generator, generator.get_state()) for generator in default_generators()]
    try:
        yield
    finally:
        for generator, state in own:
            generator.set_state(state)
        random.setstate(states[0])
        if numpy:
            numpy.random.set_state(states[1])


class EagerRun(TorchFunctionMode):
    """Sees each call of PyTorch, even in compiled functions and in the bodies of `torch.cond` and its kin."""

    def seen(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def run(self, function: Callable[[], Any]) -> Any:
        """Each run draws the same numbers from PyTorch, and leaves its generators as they were."""
        self._states: dict[torch.Generator, Tensor] = {}
        with _UNCOMPILED, torch.compiler.set_stance("force_eager"), torch.no_grad():
            for generator in default_generators():
                self._states[generator] = generator.get_state()
                generator.manual_seed(SEED)
            try:
                with under_autocast(current_autocast()), self:
                    return function()
            finally:
                for generator, state in self._states.items():
                    generator.set_state(state)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (generator := kwargs.get("generator")) is not None:
            self._states.setdefault(generator, generator.get_state())
        if isinstance(func, private.HigherOrderOperator):
            args = [self._inside(x) if callable(x) else x for x in args]
            if name_of(func) == "cond":
                # Another input may take the other branch.
                branches = [branch(*args[3]) for branch in args[1:3]]
                return branches[not args[0]]
        return self.seen(unfused(func, args, kwargs), args, kwargs)

    def _inside(self, body: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            with self:
                return body(*args, **kwargs)

        return watched


def on_copies(args: Any, kwargs: Any) -> Callable[[Any], Any]:
    """Calls a model on fresh copies of these inputs, since it may write to them."""

    def call(model: Callable[..., Any]) -> Any:
        fresh_args, fresh_kwargs = pytree.tree_map_only(Tensor, Tensor.clone, (args, kwargs))
        return model(*fresh_args, **fresh_kwargs)

    return call


def is_same(first: Any, second: Any) -> bool:
    """Up to the rounding of a different kernel."""
    if not isinstance(first, Tensor) or not isinstance(second, Tensor):
        return isinstance(first, Tensor) == isinstance(second, Tensor)
    has_values = first.numel() and not (first.is_meta or private.is_fake(first))
    if first.shape != second.shape or first.layout != torch.strided or not has_values:
        return first.shape == second.shape
    if not first.is_floating_point():
        return torch.equal(first, second)
    tolerance = torch.finfo(first.dtype).eps ** 0.5
    allowed = tolerance * float(first.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first, second, 0, allowed, equal_nan=True)
