"""Every private or experimental PyTorch name that avp_fx relies on: the one file to check on an upgrade."""

import contextlib
import itertools
import json
import logging
import operator
import os
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch
from weakref import WeakValueDictionary

import sympy
import torch
from torch import Tensor, fx, nn
from torch._decomp import _core_aten_decompositions_post_autograd
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import error_on_graph_break, maybe_mark_dynamic
from torch._dynamo.exc import FailOnRecompileLimitHit
from torch._dynamo.guards import install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import detect_fake_mode
from torch._inductor.test_operators import realize
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.library import CustomOpDef
from torch.utils import _pytree as pytree
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as outside_tracing
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
from torch.utils._triton import has_triton

_PACKAGE = Path(__file__).parents[1]
# Frames that are never the user's: PyTorch's, this package's, Python's own, and generated code.
FOLDERS = tuple(f"{x}{os.sep}" for x in (Path(torch.__file__).parent, _PACKAGE, _PACKAGE.parent / "passes"))
LIBRARIES = (*FOLDERS, contextlib.__file__, "<eval_with_key>", "<string>")
_LAYERS = tuple(f"{Path(FOLDERS[0], x)}{os.sep}" for x in ("nn/modules", "nn/utils", "ao", "distributions"))
MODULE_INTERNALS = frozenset(vars(nn.Module()))
"""The attributes that every module has."""
TABLES, HOOKS = ("_parameters", "_buffers", "_modules"), ("_forward_pre_hooks", "_forward_hooks")
GLOBAL_HOOKS = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
Operator = OpOverload | OpOverloadPacket | CustomOpDef
SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
MODULE_CALL = nn.Module._call_impl.__code__
BatchNorm = nn.modules.batchnorm._BatchNorm
schema = operator.attrgetter("_schema")
core_decompositions = cache(_core_aten_decompositions_post_autograd)
graph_module = _LazyGraphModule  # which writes its Python code only if it is run
any_autocast, no_autocast = torch._C._is_any_autocast_enabled, torch._C._DisableAutocast
assume = torch._check
in_a_transform = torch._C._are_functorch_transforms_active
_node_numbers = itertools.count()
_selecting, _selectors = threading.Lock(), [torch._C._select_conv_backend]
_findable: WeakValueDictionary[int, Any] = WeakValueDictionary()
found_by_id = _findable.__getitem__


def overloads(op: Operator) -> list[OpOverload]:
    """The overloads of an operator that write to none of their arguments."""
    if isinstance(op, CustomOpDef):
        return [op._opoverload]
    if isinstance(op, OpOverload):
        return [op]
    every = [getattr(op, name) for name in op.overloads()]
    return [x for x in every if not x._schema.is_mutable and "Tensor" in str(x._schema.arguments[0].type)]


def unwrapped_operator(function: Any) -> Any:
    """Spares each call of an operator a frame of Python."""
    return function._op if type(function) is OpOverload else function


def is_composite(op: OpOverload) -> bool:
    """Whether PyTorch itself defines the operator in terms of others."""
    return op._can_decompose()


def is_replaced_for_autograd(op: OpOverload) -> bool:
    """Whether a trace below autograd sees other operators in its place."""
    return torch._C.DispatchKey.Autograd in op.py_kernels


def fake_mode(values: Any) -> Any:
    return detect_fake_mode(pytree.tree_leaves(values))


@contextlib.contextmanager
def uncached_fake_mode(like: Tensor) -> Iterator[None]:
    """For a caller with a cache of its own: filling this one builds each symbolic result twice."""
    with fake_mode(like) as mode, patch.object(mode, "cache_enabled", False):
        yield


def no_fake_cache() -> Any:
    """The same, for the fake modes that are made here."""
    return torch._dynamo.config.patch(fake_tensor_cache_enabled=False)


@contextlib.contextmanager
def untraced() -> Iterator[None]:
    """Operators run on real tensors here, even in the midst of an export."""
    with outside_tracing(), torch._C.DisableTorchFunction():
        yield


def trace(function: Callable[..., Any], values: Sequence[Any], like: Any, **settings: Any) -> fx.GraphModule:
    """The graph of `function` on `values`, fakes of the same capture as `like`, in their symbolic shapes."""
    with fake_mode(like):
        return make_fx(function, **settings)(*values)


def forward_of(module: fx.GraphModule) -> Callable[..., Any]:
    _LazyGraphModule.force_recompile(module)
    return module.forward


def resume_guards(values: Sequence[Any]) -> None:
    """Export stops recording assumptions about shapes when it returns; the later passes make some too."""
    fake_mode(values).shape_env.frozen = False


def mps_generators() -> list[torch.Generator]:
    return [torch.mps._get_default_mps_generator()] if torch.backends.mps.is_available() else []


def quiet_fakes() -> Any:
    """A fake operator logs its error before it raises it."""
    return patch.object(logging.getLogger(FakeTensor.__module__), "disabled", True)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


class FakeMould:
    """Makes fake tensors with the layout of one, at none of the cost of an operator."""

    def __init__(self, like: Any) -> None:
        with in_kernel_invocation_manager(like.fake_mode):
            self._first = FakeTensor(like.fake_mode, like, like.fake_device)
        self.sizes = tuple(map(expression, like.shape))
        self._attributes = vars(self._first) | {"avp_mould": self}
        self._settings = {"dispatch_device": True, "device_for_backend_keys": like.fake_device}

    def __call__(self) -> Tensor:
        # Above autograd, they would all share one count of writes.
        with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
            made = Tensor._make_subclass(FakeTensor, self._first, False, **self._settings)
        vars(made).update(self._attributes)
        return made


def fake_like(like: Any, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype) -> Tensor:
    with torch._C.DisableTorchFunction(), in_kernel_invocation_manager(like.fake_mode):
        blank = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        return FakeTensor(like.fake_mode, blank, like.fake_device)


def add_node(graph: Any, target: Any, args: Any, kwargs: Any, op: str = "call_function") -> fx.Node:
    """`Graph.create_node`, without the checks and the search for a name that are most of its time."""
    name = f"n{next(_node_numbers)}n"
    graph._insert(node := fx.Node(graph, name, op, target, args, kwargs))
    graph._find_nodes_lookup_table.insert(node)
    graph._len += 1
    return node


def copy_node(graph: fx.Graph, node: fx.Node, operand: Callable[[fx.Node], Any]) -> fx.Node:
    """`Graph.node_copy`, as quick as `add_node`."""
    if node.op in ("placeholder", "output"):
        return graph.node_copy(node, operand)
    copy = add_node(graph, node.target, *fx.node.map_arg((node.args, node.kwargs), operand), node.op)
    copy.meta = node.meta.copy()
    return copy


def shape_guard(examples: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool]:
    """A test of whether new inputs meet all that was assumed so far about the fake `examples`."""
    shapes = fake_mode(examples).shape_env
    code = shapes.produce_guards_expression(examples, ignore_static=False) or "True"

    def holds(inputs: Sequence[Tensor]) -> bool:
        blanks = [torch.empty(x.shape, device="meta") for x in inputs]
        return bool(shapes.evaluate_guards_expression(code, blanks))

    return holds


def expression(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def sizes_of(example: Any) -> tuple[sympy.Expr, ...]:
    """No sizes, for what is not a tensor."""
    if not isinstance(example, Tensor):
        return ()
    mould = vars(example).get("avp_mould")
    return mould.sizes if mould else tuple(map(expression, example.shape))


def layout_of(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for two tensors that no operator could tell apart but by their values."""
    with torch._C.DisableTorchFunction():
        sizes = (
            n if isinstance(n, int) else n.node.expr
            for n in (*tensor.shape, *tensor.stride(), tensor.storage_offset())
        )
        return tensor.dtype, getattr(tensor, "fake_device", None) or tensor.device, *sizes


def has_known_value(tensor: Tensor) -> bool:
    """Whether export can read it, and so may write it into its graph as a number."""
    with untraced():
        return tensor.constant is not None if isinstance(tensor, FakeTensor) else tensor.numel() == 1


def hint(size: Any) -> int:
    """A size's value in the example input, with no assumption recorded. A data-dependent size counts as 1."""
    return int(size.node.hint or 1) if isinstance(size, torch.SymInt) else int(size)


def has_unbacked_sizes(example: Any) -> bool:
    """Whether it has a size, or is a number, that depends on the values of a tensor."""
    kinds = Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
    return any(free_unbacked_symbols(x) for x in pytree.tree_leaves(example) if isinstance(x, kinds))


def hint_of(size: sympy.Expr, like: Tensor) -> int:
    shapes = fake_mode(like).shape_env
    with shapes.suppress_guards():
        return int(shapes.evaluate_expr(size))


def fixed_at_hint(size: sympy.Expr, like: Tensor) -> sympy.Integer:
    """Records the assumption that the size stays what it is in the example input."""
    return sympy.Integer(fake_mode(like).shape_env.evaluate_expr(size))


class _Arithmetic(PythonReferenceAnalysis):
    int_truediv = staticmethod(operator.truediv)


def evaluate(size: sympy.Expr, symbols: Mapping[sympy.Symbol, Any]) -> Any:
    """A symbolic size, from the (possibly symbolic) integers that its symbols stand for."""
    return int(size) if size.is_number else sympy_interp(_Arithmetic, dict(symbols), size)


def tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """A module's own parameters, buffers and children: the live dictionaries, not copies."""
    return module._parameters, module._buffers, module._modules


def hooks(module: nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return module._forward_pre_hooks, module._forward_hooks


def defines_layers(file: str) -> bool:
    return file.startswith(_LAYERS) and file != nn.modules.module.__file__


def version(tensor: Tensor) -> int | None:
    """How often it was written to. An inference tensor keeps no count."""
    return None if tensor.is_inference() else tensor._version


def shallow_clone(module: nn.Module) -> nn.Module:
    """A module with its own attributes and tables, and the same tensors and children.

    `copy.copy` fails on parametrised modules, and `copy.deepcopy` on old-style `weight_norm`.
    """
    base: Any = Findable if isinstance(module, Findable) else object
    clone = base.__new__(type(module))
    vars(clone).update(vars(module))
    copies = {k: v.copy() for k, v in vars(module).items() if isinstance(v, dict | set | list)}
    # A subclass's copy may be a plain dict, as for Lightning's `hparams`.
    vars(clone).update({k: v for k, v in copies.items() if type(v) is type(vars(module)[k])})
    vars(clone).pop("_compiled_call_impl", None)
    return clone


def uncompiled(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod") if isinstance(module, torch._dynamo.OptimizedModule) else module  # noqa: B009


def hollow_tensor(cls: type) -> Any:
    return Tensor._make_wrapper_subclass(cls, (), device=torch.device("meta"))


def wrapper_tensor(cls: type, like: Tensor) -> Any:
    return Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=like.device)


def has_autograd(op: OpOverload) -> bool:
    return op.has_kernel_for_dispatch_key(torch._C.DispatchKey.Autograd)


def _select_unguarded(input: Any, *args: Any, **kwargs: Any) -> Any:
    shapes = input.fake_mode.shape_env if isinstance(input, FakeTensor) else None
    with shapes.suppress_guards() if shapes else contextlib.nullcontext():
        return _selectors[0](input, *args, **kwargs)


@contextlib.contextmanager
def any_batch_size() -> Iterator[None]:
    """While shapes are traced, the choice of a convolution's kernel would otherwise guard on batch < 16."""
    # One stack for all threads: whichever leaves last puts back what the first found.
    with _selecting:
        _selectors.append(torch._C._select_conv_backend)
        torch._C._select_conv_backend = _select_unguarded
    try:
        yield
    finally:
        with _selecting:
            torch._C._select_conv_backend = _selectors.pop()


def any_number_of_recompiles() -> Any:
    """Dynamo's limit is for code that then runs eagerly. With `fullgraph`, it would raise."""
    return torch._dynamo.config.patch(recompile_limit=2**20, accumulated_recompile_limit=2**20)


def inductor_modes() -> dict[str, dict[str, Any]]:
    return torch._inductor.list_mode_options()


def with_inductor_settings(settings: dict[str, Any], function: Callable[..., Any]) -> Callable[..., Any]:
    def patched(*args: Any) -> Any:
        with torch._inductor.config.patch(settings):
            return function(*args)

    return patched


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def is_intercepted() -> bool:
    """Whether a transform, a tracer or a mode expects to see each operator. A default device does not."""
    modes = torch._C._len_torch_function_stack()
    return (
        torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._get_tracing_state() is not None
        or any_autocast()
        or modes > 1
        or (modes == 1 and not isinstance(torch._C._get_function_stack_at(0), DeviceContext))
    )


_KERNEL_SETTINGS = [
    *(partial(torch._C._get_fp32_precision_getter, "cuda", op) for op in ("matmul", "conv", "rnn")),
    *(getattr(torch._C, f"_get_cublas_allow_{x}_reduced_precision_reduction") for x in ("fp16", "bf16")),
    *(getattr(torch._C, f"_get_{x}_sdp_enabled") for x in ("flash", "mem_efficient", "math", "cudnn")),
    torch._C._get_cublas_allow_fp16_accumulation,
    torch._C._get_cudnn_enabled,
    torch._C._get_cudnn_deterministic,
    torch._C._get_deterministic_algorithms,
]


def kernel_settings() -> tuple[Any, ...]:
    """The global flags by which PyTorch chooses a CUDA kernel, such as those for TF32."""
    return tuple(map(operator.call, _KERNEL_SETTINGS))


def end_allocating_to(pool: Any, device: torch.device) -> None:
    """After a failed capture, some releases go on taking memory from its pool. The others raise here."""
    with contextlib.suppress(RuntimeError, AttributeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)


class Findable(nn.Module):
    """For a function that Dynamo runs as it traces: torch 2.11 passes it an `id`, but no module."""

    def __new__(cls, *_: Any, **__: Any) -> Any:
        module = super().__new__(cls)
        _findable[id(module)] = module
        return module


def allow_rnn_in_this_trace() -> None:
    allowed = contextlib.ExitStack()
    allowed.enter_context(torch._dynamo.config.patch(allow_rnn=True))
    InstructionTranslator.current_tx().output.add_cleanup_hook(allowed.close)


def guard_this_trace(holds: Callable[[], bool], meaning: str) -> None:
    """Dynamo runs the graph that it is tracing only while `holds`, and traces again after."""

    def add(builder: Any, _: Any) -> None:
        root = builder.guard_manager.root
        try:
            root.add_lambda_guard(lambda _: holds(), [meaning], None)
        except TypeError:  # older releases take no stack
            root.add_lambda_guard(lambda _: holds(), [meaning])

    install_guard(GlobalStateSource().make_guard(add))


def without_load_hooks(state: dict[str, Any], *hooks: Any) -> dict[str, Any]:
    """A module's state, less some of the hooks of `load_state_dict`."""
    tables = {name: state[name] for name in ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")}
    for name, table in tables.items():
        tables[name] = type(table)({key: x for key, x in table.items() if getattr(x, "hook", x) not in hooks})
    return state | tables


def graph_break(module: fx.GraphModule) -> str | None:
    """The stack trace of the break at which Dynamo ended this graph, if it did."""
    reason: Any = module.compile_subgraph_reason
    return "".join(traceback.format_list(reason.user_stack)) if reason.graph_break else None


def is_wrapped_float(placeholder: fx.Node) -> bool:
    """Dynamo passes a float that has been seen to change as a tensor."""
    argument = placeholder.meta["grapharg"]
    return argument.pass_arg_as_tensor and not argument.is_tensor


def is_module_state(placeholder: fx.Node) -> bool:
    marked = "_dynamo_static_input_type" in placeholder.meta.get("tensor_dict", {})
    return marked or isinstance(placeholder.meta["example_value"], nn.Parameter)


def whole_stack_traces() -> Any:
    """Export would keep only the frames of functions named `forward`, and lose the line inside a helper."""

    def innermost(_: Any, frames: traceback.StackSummary) -> traceback.StackSummary:
        return frames.from_list([frame for frame in frames if not frame.filename.startswith(LIBRARIES)][-1:])

    return patch.object(fx.proxy.TracerBase, "_filter_traceback_frames", innermost)


def register_container(cls: type, flatten: Callable[..., Any], unflatten: Callable[..., Any]) -> None:
    """A pytree whose context starts with its children's names.

    An exported program saves it as a plain dict, so that the file opens where avp_fx is not installed.
    """

    def with_keys(value: Any) -> Any:
        children, context = flatten(value)
        return list(zip(map(pytree.MappingKey, context[0]), children, strict=True)), context

    pytree.register_pytree_node(
        cls,
        flatten,
        unflatten,
        serialized_type_name="builtins.dict",
        to_dumpable_context=lambda context: json.dumps(context[0]),
        from_dumpable_context=json.loads,
        flatten_with_keys_fn=with_keys,
    )
    pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE["builtins.dict"] = dict


def share_weights(module: nn.Module, original: nn.Module) -> None:
    """The very tables, so that a weight assigned to either module is the other's too."""
    vars(module).update(_parameters=original._parameters, _buffers=original._buffers)
