"""Records the operators that a function applies to fake tensors, as a graph.

This is `make_fx`, for the one trace that runs to tens of thousands of operators. A network repeats
its layers, so each operator's symbolic result is worked out once, and arithmetic on sizes is not
traced at all: that is several times faster.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from avp_fx.core import private
from avp_fx.passes.editing import aten, storage_of

_PRODUCTS = {torch.matmul, Tensor.matmul, torch.nn.functional.linear}
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def record(function: Callable[..., Any], values: Any, like: Tensor, lowerings: Any) -> fx.GraphModule:
    """`values` must hold every symbol that their sizes use. `like` is any fake tensor of the same capture."""
    recorder = _Recorder(lowerings)
    for place, x in enumerate(values):
        recorder.bind(x, recorder.graph.placeholder(f"input_{place}"))
    with torch.no_grad(), private.uncached_fake_mode(like), _SymbolicProducts(), recorder:
        results = function(*values)
    recorder.graph.output([recorder.node_of(result) for result in results])
    recorder.graph.eliminate_dead_code()
    module = private.graph_module(recorder.constants, recorder.graph)
    if not recorder.writes:
        return module
    with torch.no_grad(), private.enable_python_dispatcher():
        return private.trace(torch.func.functionalize(module), values, like)


class _SymbolicProducts(TorchFunctionMode):
    """The C++ `matmul` of torch 2.11 takes no symbolic sizes, and its Python twin does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with private.enable_python_dispatcher() if func in _PRODUCTS else nullcontext():
            return func(*args, **(kwargs or {}))


class _Recorder(private.TorchDispatchMode):
    def __init__(self, lowerings: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self.graph, self.constants, self.writes = fx.Graph(), nn.Module(), False
        self._lowerings, self._tracer = lowerings, fx.proxy.GraphAppendingTracer(self.graph)
        self._numbers: dict[Any, fx.Proxy] = {}
        self._results: dict[Any, Tensor] = {}
        self._layouts: dict[Any, int] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":
            return op(*args, **kwargs)
        if op in self._lowerings:
            with self:
                lowered = self._lowerings[op](*args, **kwargs)
            if lowered is not NotImplemented:
                return lowered
        arguments = self.node_of(args), {name: self.node_of(x) for name, x in kwargs.items()}
        result = self._result(op, args, kwargs)
        if op == aten.lift_fresh.default:
            self.bind(result, arguments[0][0])
        elif isinstance(result, Tensor | list | tuple):
            self.bind(result, self.graph.call_function(self._out_of_place(op, arguments[0]), *arguments))
        return result

    def _out_of_place(self, op: Any, args: Sequence[Any]) -> Any:
        """Derivatives often write to a tensor that they have just made."""
        if not private.schema(op).is_mutable:
            return op
        name, overload = op.__name__.split(".")
        twin = getattr(getattr(aten, name.removesuffix("_"), None), overload, op)
        written = args[0]
        if twin is op or storage_of(written) is not written or written in map(storage_of, written.users):
            self.writes = True
            return op
        return twin

    def bind(self, x: Any, node: fx.Node) -> None:
        node.meta["val"] = x
        if isinstance(x, Tensor):
            vars(x)["avp_node"] = node
        elif isinstance(x, _SYMBOLIC):
            self._numbers[x.node.expr] = fx.Proxy(node, self._tracer)
        elif isinstance(x, list | tuple):
            for place, part in enumerate(x):
                self.bind(part, self.graph.call_function(operator.getitem, (node, place)))

    def node_of(self, x: Any) -> Any:
        if isinstance(x, list | tuple):
            return (tuple if isinstance(x, tuple) else list)(map(self.node_of, x))
        if isinstance(x, _SYMBOLIC):
            if (size := x.node.expr).is_number:
                return (int if isinstance(x, torch.SymInt) else float)(size)
            if size not in self._numbers:
                self._numbers[size] = private.evaluate(size, self._numbers)
            return self._numbers[size].node
        if not isinstance(x, Tensor):
            return x
        if private.is_fake(x):
            return vars(x)["avp_node"]
        name = f"tensor_{len(private.tables(self.constants)[1])}"
        self.constants.register_buffer(name, x)
        node = self.graph.create_node("get_attr", name)
        node.meta["val"] = x
        return node

    def _result(self, op: Any, args: Any, kwargs: Any) -> Any:
        key = op, self._key(args), self._key(list(kwargs.items()))
        if (known := self._results.get(key)) is not None:
            return private.fake_twin(known)
        # The C++ shape functions would fix the symbolic sizes.
        with private.enable_python_dispatcher():
            result = op(*args, **kwargs)
        if isinstance(result, Tensor):
            vars(result).pop("avp_layout", None)
            if not private.schema(op).is_mutable:
                self._key(result)
                self._results[key] = private.fake_twin(result)
        return result

    def _key(self, x: Any) -> Any:
        if isinstance(x, list | tuple):
            return tuple(map(self._key, x))
        if isinstance(x, _SYMBOLIC):
            return x.node.expr
        if not isinstance(x, Tensor):
            return type(x), x
        if not private.is_fake(x) or x.layout != torch.strided:
            return object()
        if "avp_layout" not in vars(x):
            layout = x.dtype, x.device, self._key((*x.shape, *x.stride()))
            vars(x)["avp_layout"] = self._layouts.setdefault(layout, len(self._layouts))
        return vars(x)["avp_layout"]
