"""Exports a repeated block, such as a transformer's layer, once.

The first use of a block is exported as usual, while its calls of PyTorch are noted. Each later use still
runs its own Python, and so makes its own assumptions about sizes, but on stand-ins: each call is only held
against the note. If all agree, that use is one operator in the export, and `splicing.py` puts a copy of the
first use's graph in its place. If anything is amiss, `Unlike` is raised, and the model is exported whole.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from types import EllipsisType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from avp_fx.core import private
from avp_fx.core.autocast import current_autocast
from avp_fx.core.private import pytree
from avp_fx.core.structure import PLAIN

_SETTINGS = (*PLAIN, torch.memory_format, torch.layout, EllipsisType)


class Unlike(Exception):
    """A block cannot stand for its repeats."""


def _blank_like(x: Tensor) -> Tensor:
    return x.new_empty_strided(x.shape, x.stride())


for _name in ("avp_fx::block_input", "avp_fx::block_output"):
    torch.library.define(_name, "(Tensor x, int place) -> Tensor")
    torch.library.impl(_name, "default", lambda x, _: x.clone())
    torch.library.register_fake(_name, lambda x, _: _blank_like(x))
torch.library.define("avp_fx::block_again", "(Tensor[] inputs, Tensor[] first_outputs) -> Tensor[]")
torch.library.register_fake("avp_fx::block_again", lambda _, outputs: list(map(_blank_like, outputs)))
INPUT, OUTPUT = torch.ops.avp_fx.block_input.default, torch.ops.avp_fx.block_output.default
AGAIN = torch.ops.avp_fx.block_again.default


class _StandIn(Tensor):
    """What a later use gets from PyTorch. Outside that use it is nothing."""

    blocks: "Blocks"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        leaves = pytree.tree_leaves((args, kwargs))
        next(x for x in leaves if isinstance(x, _StandIn)).blocks.refuse()

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


@dataclass(frozen=True)
class _Tensor:
    """The nth tensor that a use has met, be it made inside or read from outside."""

    number: int


@dataclass
class _Block:
    calls: list[tuple[Any, Any]] = field(default_factory=list)
    """Each call, and its result."""
    outputs: dict[int, Tensor] = field(default_factory=dict)


class Blocks:
    def __init__(self, kinds: Mapping[nn.Module, Any]) -> None:
        """Takes over the forward of these modules. Those of one kind are expected to make the same calls."""
        self._blocks: dict[Any, _Block] = {}
        self._is_inside = self.has_refused = False
        for module, kind in kinds.items():
            vars(module)["forward"] = update_wrapper(partial(self._run, kind, module.forward), module.forward)

    def refuse(self) -> NoReturn:
        self.has_refused = True  # in case the model catches it
        raise Unlike

    def checked(self, results: list[Tensor]) -> list[Tensor]:
        if self.has_refused or any(isinstance(x, _StandIn) for x in results):
            self.refuse()
        return results

    def _run(self, kind: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return forward(*args, **kwargs)
        tensors = (x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor))
        key = kind, *map(private.layout_of, tensors)
        use = _Again(self, self._blocks[key]) if key in self._blocks else _First(self, _Block())
        self._is_inside = True
        try:
            with use:
                output = forward(*args, **kwargs)
        except Exception:
            self.has_refused = True
            raise
        finally:
            self._is_inside = False
        self._blocks[key] = use.block
        return use.finished(output)


class _Use(TorchFunctionMode):
    def __init__(self, blocks: Blocks, block: _Block) -> None:
        super().__init__()
        self.blocks, self.block = blocks, block
        self.tensors: list[Tensor] = []
        self.inputs: list[int] = []
        self._numbers: dict[int, int] = {}

    def finished(self, output: Any) -> Any:
        raise NotImplementedError

    def numbered(self, tensor: Tensor) -> int:
        if self._numbers.setdefault(id(tensor), len(self.tensors)) == len(self.tensors):
            self.tensors.append(tensor)
        return self._numbers[id(tensor)]

    def made_here(self, output: Any) -> Iterator[int]:
        numbers = (self._numbers.get(id(x)) for x in pytree.tree_leaves(output))
        return (n for n in numbers if n is not None and n not in self.inputs)

    def call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Equal for two calls that add the same to a graph, but for the tensors that come from outside."""
        # A property's getter is a new object each time.
        name = getattr(func, "__self__", func) if getattr(func, "__name__", "") == "__get__" else func
        return name, current_autocast(), self._described((args, *kwargs.items()))

    def _described(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            if id(x) in self._numbers:
                return _Tensor(self._numbers[id(x)])
            if not (private.is_fake(x) or type(x) in (Tensor, nn.Parameter)) or private.has_known_value(x):
                self.blocks.refuse()
            self.inputs.append(self.numbered(x))
            return private.layout_of(x)
        if isinstance(x, tuple | list | slice):
            return type(x), *map(self._described, (x.start, x.stop, x.step) if isinstance(x, slice) else x)
        if isinstance(x, private.SYMBOLIC):
            return type(x), x.node.expr
        if not isinstance(x, _SETTINGS):
            self.blocks.refuse()
        return type(x), repr(x)


class _First(_Use):
    """Reads each tensor from outside through a mark, so that the block's graph can be told from the rest."""

    def __init__(self, blocks: Blocks, block: _Block) -> None:
        super().__init__(blocks, block)
        self._marked: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = self.call(func, args, kwargs or {})
        for place, number in list(enumerate(self.inputs))[len(self._marked) :]:
            marked = self._marked[number] = INPUT(self.tensors[number], place)
            self._numbers[id(marked)] = number
        args, kwargs = _mapped(lambda x: self._marked.get(self.numbered(x), x), (args, kwargs or {}), Tensor)
        result = _mapped(lambda x: _Tensor(self.numbered(x)), func(*args, **kwargs), Tensor)
        self.block.calls.append((call, result))
        return _mapped(lambda x: self.tensors[x.number], result, _Tensor)

    def finished(self, output: Any) -> Any:
        outputs = {number: self.tensors[number] for number in self.made_here(output)}
        with private.untraced():
            memories = [id(x.untyped_storage()) for x in (*outputs.values(), *self._marked.values())]
            # A mark is a copy, so it hides a write to the tensor, or through a view of it.
            if (
                not outputs
                or len(set(memories)) < len(memories)
                or any(map(private.version, self._marked.values()))
            ):
                self.blocks.refuse()
        self.block.outputs = {number: OUTPUT(x, number) for number, x in outputs.items()}
        return output


class _Again(_Use):
    def __init__(self, blocks: Blocks, block: _Block) -> None:
        super().__init__(blocks, block)
        self._expected = iter(block.calls)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call, result = next(self._expected, (None, None))
        if self.call(func, args, kwargs or {}) != call:
            self.blocks.refuse()
        return _mapped(self._tensor, result, _Tensor)

    def _tensor(self, noted: _Tensor) -> Tensor:
        if noted.number == len(self.tensors):
            self.numbered(stand_in := private.hollow_tensor(_StandIn))
            stand_in.blocks = self.blocks
        return self.tensors[noted.number]

    def finished(self, output: Any) -> Any:
        first = self.block.outputs
        if next(self._expected, None) is not None or not first.keys() >= set(self.made_here(output)):
            self.blocks.refuse()
        results = AGAIN([self.tensors[number] for number in self.inputs], list(first.values()))
        real = {id(self.tensors[number]): x for number, x in zip(first, results, strict=True)}
        return pytree.tree_map_only(_StandIn, lambda x: real.get(id(x), x), output)


def _mapped(function: Callable[[Any], Any], x: Any, kind: type) -> Any:
    """As `tree_map_only`, but several times quicker, and a `torch.Size` stays one."""
    if isinstance(x, kind):
        return function(x)
    if isinstance(x, dict):
        return {name: _mapped(function, part, kind) for name, part in x.items()}
    is_sequence = isinstance(x, list | tuple) and not isinstance(x, torch.Size)
    return type(x)([_mapped(function, part, kind) for part in x]) if is_sequence else x
