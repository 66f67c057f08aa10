"""Records the operators that a function applies to fake tensors, as a graph.

This is `make_fx`, for the one trace that runs to tens of thousands of operators. A network repeats its
layers, so each function of PyTorch is traced once for each layout of its arguments, and later calls only
refer to that. Arithmetic on sizes is not traced at all.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from avp_fx.core import private
from avp_fx.core.private import SYMBOLIC, pytree
from avp_fx.passes.editing import aten, share_repeats
from avp_fx.passes.lower.kernels import as_one_product
from avp_fx.passes.lower.shapes import Shapes
from avp_fx.passes.lower.tape import Note, Routine, Writer, needed

_PRODUCTS = {torch.matmul, Tensor.matmul, torch.nn.functional.linear}


def record(
    function: Callable[..., Sequence[Tensor]],
    values: Sequence[Any],
    inputs: Sequence[fx.Node],
    like: Tensor,
    lowerings: Mapping[Any, Callable[..., Any]],
) -> list[fx.Node]:
    """Adds `function(*values)` to the graph of `inputs`, which stand for the values, and returns its results.

    `values` must hold every symbol that their sizes use. `like` is any fake tensor of the same capture.
    """
    recorder, graph = _Recorder(lowerings), inputs[0].graph
    with torch.no_grad(), private.uncached_fake_mode(like), _Calls(recorder), recorder:
        routine, _ = recorder.routine(function, values)
    if not recorder.writes:
        return _added(routine, inputs, shares=True)
    body = fx.GraphModule(torch.nn.Module(), fx.Graph())
    given = [body.graph.placeholder(f"input_{place}") for place in range(len(values))]
    for node, example in zip(given, values, strict=True):
        node.meta["val"] = example
    body.graph.output(_added(routine, given, shares=False))
    body.recompile()
    with torch.no_grad(), private.enable_python_dispatcher():
        body = private.trace(torch.func.functionalize(body), values, like)
    share_repeats(body.graph)
    for node in body.graph.find_nodes(op="get_attr"):
        node.target = _stored(graph, getattr(body, str(node.target)))
    results: Any = graph.graph_copy(
        body.graph, dict(zip(body.graph.find_nodes(op="placeholder"), inputs, strict=True))
    )
    return results


def _added(routine: Routine, inputs: Sequence[fx.Node], shares: bool) -> list[fx.Node]:
    graph = inputs[0].graph
    tracer = fx.proxy.GraphAppendingTracer(graph)
    pairs = zip((x.value for x in routine.parameters), inputs, strict=True)
    known: dict[Any, Any] = {x.node.expr: fx.Proxy(node, tracer) for x, node in pairs if type(x) in SYMBOLIC}

    def given(note: Note) -> Any:
        """A size, or a real tensor."""
        key = note if isinstance(note.value, Tensor) else note.value.node.expr
        if key not in known and key is note:
            known[key] = graph.create_node("get_attr", _stored(graph, note.value))
            known[key].meta["val"] = note.value
        elif key not in known:
            known[key] = private.evaluate(key, known)
            if isinstance(known[key], fx.Proxy):
                _fill_in(known[key].node)
        return getattr(known[key], "node", known[key])

    return Writer(graph, given, shares).written(routine, inputs)


def _fill_in(size: Any) -> Any:
    """Gives the arithmetic that leads to a size its symbolic values."""
    if "val" not in size.meta:
        size.meta["val"] = size.target(*fx.node.map_arg(size.args, _fill_in))
    return size.meta["val"]


def _stored(graph: fx.Graph, tensor: Tensor) -> str:
    module: Any = graph.owning_module
    name = f"recorded_{len(private.tables(module)[1])}"
    module.register_buffer(name, tensor)
    return name


class _Recorder(private.TorchDispatchMode):
    """Notes ATen operators."""

    def __init__(self, lowerings: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self.shapes, self._lowerings = Shapes(), lowerings
        self.notes: list[Note] = []
        self.writes = False

    def routine(self, function: Callable[..., Any], values: Sequence[Any]) -> tuple[Routine, Any]:
        """Also the function's result, in which a value that it hands back is its place among the values."""
        parameters = [Note(None, (), {}, (), x) for x in values]
        own = [_bound(self._twin(x.value), x) if isinstance(x.value, Tensor) else x.value for x in parameters]
        outer, self.notes = self.notes, []
        try:
            result = function(*own)
            tensors = [x for x in pytree.tree_leaves(result) if isinstance(x, Tensor)]
            results = [self._note_of(x, []) for x in tensors]
            return Routine(
                parameters, self.notes if self.writes else needed(self.notes, results), results
            ), result
        finally:
            self.notes = outer

    def _twin(self, x: Tensor) -> Tensor:
        return self.shapes.mould(x)() if x.layout == torch.strided else x

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":
            return op(*args, **kwargs)
        if op in self._lowerings:
            with self:
                lowered = self._lowerings[op](*args, **kwargs)
            if lowered is not NotImplemented:
                return lowered
        inputs: list[Note] = []
        arguments = (
            self._note_of(args, inputs),
            {name: self._note_of(x, inputs) for name, x in kwargs.items()},
        )
        result = self.shapes.result(op, args, kwargs)
        if op == aten.lift_fresh.default:
            _bound(result, inputs[0])
        elif isinstance(result, Tensor | list | tuple):
            note = Note(self._out_of_place(op, inputs), *arguments, inputs, result)
            if op.is_view or (note.target is op and private.schema(op).is_mutable):
                note.is_aliased = inputs[0].is_aliased = True
            self.add(note, result)
        return result

    def _out_of_place(self, op: Any, inputs: Sequence[Note]) -> Any:
        """Derivatives often write to a tensor that they have just made."""
        if not private.schema(op).is_mutable:
            return op
        name, overload = op.__name__.split(".")
        twin = getattr(getattr(aten, name.removesuffix("_"), None), overload, op)
        if twin is op or inputs[0].is_aliased:
            self.writes = True
            return op
        return twin

    def add(self, note: Note, result: Any) -> None:
        self.notes.append(note)
        if isinstance(result, Tensor):
            _bound(result, note)
        for place, part in enumerate(result) if isinstance(result, list | tuple) else ():
            item = Note(operator.getitem, (note, place), {}, (note,), part)
            item.is_aliased = note.is_aliased
            self.add(item, part)

    def _note_of(self, x: Any, inputs: list[Note]) -> Any:
        if isinstance(x, Tensor):
            inputs.append(vars(x)["avp_note"] if private.is_fake(x) else Note(None, (), {}, (), x))
            return inputs[-1]
        if isinstance(x, list | tuple):
            return (tuple if isinstance(x, tuple) else list)(self._note_of(part, inputs) for part in x)
        if type(x) not in SYMBOLIC:
            return x
        if (size := x.node.expr).is_number:
            return (int if isinstance(x, torch.SymInt) else float)(size)
        return Note(None, (), {}, (), x)


def _bound(tensor: Tensor, note: Note) -> Tensor:
    vars(tensor)["avp_note"] = note
    return tensor


class _Known(NamedTuple):
    """What a function of PyTorch does with arguments of one layout."""

    routine: Routine | None
    """None if it only tells of a layout, as `shape` does."""
    result: Any
    moulds: Sequence[private.FakeMould] = ()
    is_view: bool = False
    handed_back: int | None = None
    """The place of its result among its tensors, if it is one of them."""


class _Calls(TorchFunctionMode):
    """Spares PyTorch's functions their work on symbolic sizes, for all but the first call of a kind."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder, self._shapes = recorder, recorder.shapes
        self._known: dict[Any, _Known | None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if private.in_a_transform():
            return _called(func, args, kwargs)
        tensors: list[Tensor] = []
        key = func, self._shapes.key((args, *kwargs.items()) if kwargs else args, tensors)
        if not all(map(_is_plain, tensors)):
            return _called(func, args, kwargs)
        if (known := self._known.get(key, self)) is self:
            known = self._known[key] = self._traced(func, args, kwargs, tensors)
        if not isinstance(known, _Known):
            return _called(func, args, kwargs)
        if known.routine is None:
            return known.result if known.handed_back is None else tensors[known.handed_back]
        inputs = [vars(x)["avp_note"] for x in tensors]
        note = Note(known.routine, (), {}, inputs, None)
        for aliased in (note, *inputs) if known.is_view else ():
            aliased.is_aliased = True
        parts = [mould() for mould in known.moulds]
        self._recorder.add(note, parts if len(parts) > 1 else parts[0])
        return parts[0] if isinstance(known.result, Tensor) else type(known.result)(parts)

    def _traced(self, func: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor]) -> _Known | None:
        """None for a call that must be traced each time, such as one that writes to its arguments."""
        recorder, given = self._recorder, list[Tensor]()

        def call(*own: Tensor) -> Any:
            given.extend(own)
            return _called(func, *_refilled((args, kwargs), iter(own)))

        before, recorder.writes = recorder.writes, False
        try:
            routine, result = recorder.routine(call, tensors)
            if recorder.writes or any(x.requires_grad for x in given) or not routine.is_closed():
                return None
        finally:
            recorder.writes = before
        if isinstance(result, Tensor) and not routine.notes:
            places = [place for place, x in enumerate(given) if x is result]
            return _Known(None, None, handed_back=places[0]) if places else None
        if not routine.results:
            return _Known(None, result) if result is not None else None
        parts = result if isinstance(result, list | tuple) else [result]
        if not all(isinstance(x, Tensor) and _is_plain(x) for x in parts):
            return None
        return _Known(
            routine, result, [*map(self._shapes.mould, parts)], any(x.is_aliased for x in routine.results)
        )


def _is_plain(tensor: Tensor) -> bool:
    return "avp_note" in vars(tensor) and tensor.layout == torch.strided and not tensor.requires_grad


def _called(func: Any, args: Any, kwargs: Any) -> Any:
    if func not in _PRODUCTS:
        return func(*args, **(kwargs or {}))
    # The C++ `matmul` of torch 2.11 takes no symbolic sizes, and its Python twin does.
    with private.enable_python_dispatcher():
        return func(*args, **kwargs) if kwargs else as_one_product(func, *args)


def _refilled(x: Any, tensors: Any) -> Any:
    """With other tensors, in the order in which `Shapes.key` finds them."""
    if isinstance(x, dict):
        return {name: _refilled(part, tensors) for name, part in x.items()}
    if isinstance(x, list | tuple) and type(x) is not torch.Size:
        return (tuple if isinstance(x, tuple) else list)(_refilled(part, tensors) for part in x)
    return next(tensors) if isinstance(x, Tensor) else x
