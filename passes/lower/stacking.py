"""Makes each operator of a graph take many samples at once, along a new first axis.

This is `vmap`, done once and not in each call. It also keeps PyTorch's fused kernels, for normalisation,
attention and recurrence, which `vmap` takes apart: such an operator sees the samples as further rows.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.core.numerics import widened
from avp_fx.core.private import sizes_of
from avp_fx.passes.analysis.cost import CONVOLUTIONS
from avp_fx.passes.editing import aten, families, family, is_random, value
from avp_fx.passes.simplify.layers import BATCH_NORM
from avp_fx.rules.attention import ATTENTION
from avp_fx.rules.recurrent import RECURRENT
from avp_fx.rules.registry import DECOMPOSITIONS

# Besides those that PyTorch tags so.
_POINTWISE = families(
    "alias celu contiguous detach elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid "
    "mish relu6 selu silu softplus softshrink square threshold to _to_copy"
)
_ON_LAST_AXES = families("constant_pad_nd layer_norm linear pixel_shuffle pixel_unshuffle rms_norm tril triu")
_ALONG_AXES = families(
    "_log_softmax _softmax amax amin argmax argmin chunk cumsum flatten flip glu index_select "
    "linalg_vector_norm log_softmax logsumexp max mean min narrow roll select slice softmax sort split "
    "split_with_sizes squeeze std sum topk transpose unbind unflatten unfold unsqueeze var var_mean"
)
_AXIS_NAMES = {"dim", "dims", "dim0", "dim1", "start_dim", "end_dim", "dimension"}
# With the number of axes that their first operand has, if it has rows. None stands for two or more.
_BY_ROWS: dict[Any, int | None] = dict.fromkeys(families("group_norm instance_norm prelu"))
for _space, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    _names = "avg_pool{0} max_pool{0} max_pool{0}_with_indices adaptive_avg_pool{0} adaptive_max_pool{0}"
    _names += " upsample_nearest{0} _upsample_nearest_exact{0} upsample_{1}{0}"
    _names += " reflection_pad{0} replication_pad{0}"
    _BY_ROWS |= dict.fromkeys(families(_names.format(f"{_space}d", _linear)), _space + 2)
_BY_ROWS[aten.upsample_bicubic2d] = 4


def _batch_norm(x: Tensor, *settings: Any) -> Any:
    """In float32, as PyTorch's kernel: a scale may overflow half precision, or cancel against its shift."""
    wide = [widened(t) if isinstance(t, Tensor) else t for t in (x, *settings)]
    result, *statistics = DECOMPOSITIONS[BATCH_NORM](*wide)
    return result if result.dtype == x.dtype else result.to(x.dtype), *statistics


# vmap has no rule for these.
_FOR_VMAP: dict[Any, Any] = {op: DECOMPOSITIONS[op] for op in (*RECURRENT, ATTENTION, aten.lstm_cell.default)}
_FOR_VMAP[BATCH_NORM] = _batch_norm


class Stacker:
    """Builds the new graph, in which each random tensor is (samples, *its shape)."""

    def __init__(self) -> None:
        self.graph = fx.Graph()
        self._tracer = fx.proxy.GraphAppendingTracer(self.graph)
        self.count: Any = self.input("samples")
        self.values: dict[fx.Node, Any] = {}
        self._rows: dict[fx.Node, Any] = {}
        """Some of the values again, with the samples and the first axis as one."""

    def input(self, name: str) -> fx.Proxy:
        return fx.Proxy(self.graph.placeholder(name), self._tracer)

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return self._tracer.create_proxy("call_function", function, args, kwargs)

    def of(self, argument: Any) -> Any:
        return fx.node.map_arg(argument, self.values.__getitem__)

    def aligned(self, node: fx.Node, ndim: int) -> Any:
        """So that it broadcasts against stacks of tensors with `ndim` axes."""
        missing = ndim - value(node).ndim if is_random(node) else 0
        return self.values[node][(slice(None), *[None] * missing)] if missing else self.values[node]

    def stack(self, node: fx.Node) -> Any:
        """With the axis of the samples, even if it is fixed."""
        x = self.values[node]
        return x if is_random(node) else x.expand(self.count, *[-1] * value(node).ndim)

    def add(self, node: fx.Node) -> None:
        if is_random(node):
            found = (rule(self, node) for rule in _RULES)
            self.values[node] = next(result for result in found if result is not None)
        elif node.op == "call_method" and node.target == "size":
            x, axis = node.args
            self.values[node] = self.of(x).size(_shifted(axis) if is_random(x) else axis)
        else:
            # A fixed node reads at most the shape of a random one.
            copy = self.graph.node_copy(node, lambda x: (self.of(x)[0] if is_random(x) else self.of(x)).node)
            self.values[node] = fx.Proxy(copy, self._tracer)

    def rows(self, node: fx.Node) -> Any:
        if node not in self._rows:
            self._rows[node] = self.stack(node).flatten(0, 1)
        return self._rows[node]

    def from_rows(self, node: fx.Node, rows: Any) -> Any:
        if isinstance(value(node), Tensor):
            self._rows[node] = rows
            return self.apart(rows, 0)
        self._rows |= {user: rows[user.args[1]] for user in node.users}
        return [self.apart(rows[place], 0) for place in range(len(value(node)))]

    def apart(self, rows: Any, axis: int) -> Any:
        return self.call(torch.unflatten, rows, axis, (self.count, -1))

    def has_rows(self, node: fx.Node) -> bool:
        return node in self._rows


def _shifted(axis: Any) -> Any:
    return axis + (axis >= 0) if isinstance(axis, int) else [_shifted(x) for x in axis]


def _tensors(node: fx.Node) -> list[fx.Node]:
    return [x for x in node.all_input_nodes if isinstance(x.meta.get("val"), Tensor)]


def _only_first(node: fx.Node) -> Any:
    """The first operand, if it is the only random one, and is used only there."""
    others: list[fx.Node] = []
    fx.node.map_arg((node.args[1:], node.kwargs), others.append)
    return node.args[0] if node.args and is_random(node.args[0]) and not any(map(is_random, others)) else None


def _again(to: Stacker, node: fx.Node, *first: Any) -> Any:
    return to.call(node.target, *first, *to.of(node.args[len(first) :]), **to.of(node.kwargs))


def _each_operand(to: Stacker, node: fx.Node, operand: Callable[[fx.Node], Any]) -> Any:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), operand)
    return to.call(node.target, *args, **kwargs)


def _part(to: Stacker, node: fx.Node) -> Any:
    return to.of(node.args[0])[node.args[1]] if node.target is operator.getitem else None


def _pointwise(to: Stacker, node: fx.Node) -> Any:
    if torch.Tag.pointwise not in getattr(node.target, "tags", ()) and family(node) not in _POINTWISE:
        return None
    result, tensors = value(node), _tensors(node)
    scalars = [x for x in tensors if is_random(x) and not value(x).ndim]
    # With an axis, a scalar would count for more in the choice of the result's type.
    if not isinstance(result, Tensor) or (scalars and len(tensors) > 1):
        return None
    if node.kwargs.get("memory_format") in (torch.channels_last, torch.channels_last_3d):
        return to.from_rows(node, _again(to, node, to.rows(tensors[0])))
    if all(is_random(x) and to.has_rows(x) and sizes_of(value(x)) == sizes_of(result) for x in tensors):
        return to.from_rows(node, _each_operand(to, node, lambda x: to.rows(x) if x in tensors else to.of(x)))
    return _each_operand(to, node, lambda x: to.aligned(x, result.ndim))


def _on_last_axes(to: Stacker, node: fx.Node) -> Any:
    if family(node) not in _ON_LAST_AXES or _only_first(node) is None:
        return None
    is_plain = family(node) != aten.linear or value(node.args[1]).ndim == 2
    return _again(to, node) if is_plain and value(node).ndim == value(node.args[0]).ndim else None


def _along_axes(to: Stacker, node: fx.Node) -> Any:
    if family(node) not in _ALONG_AXES or (x := _only_first(node)) is None or not value(x).ndim:
        return None
    parameters = private.schema(node.target).arguments
    given = dict(zip((p.name for p in parameters), node.args, strict=False)) | dict(node.kwargs)
    axes = {p.name: given.get(p.name, p.default_value) for p in parameters if p.name in _AXIS_NAMES}
    # No axis stands for all.
    if not axes or any(axis is None or axis in ([], ()) for axis in axes.values()):
        return None
    named = to.of(given) | {name: _shifted(axis) for name, axis in axes.items()}
    first = [named.pop(p.name) for p in parameters[: len(node.args)]]
    return to.call(node.target, *first, **named)


def _rearranged(to: Stacker, node: fx.Node) -> Any:
    if node.target in (aten.reshape.default, aten.expand.default, aten.permute.default):
        x: Any = node.args[0]
        sizes = to.of(node.args[1])
        if node.target == aten.permute.default:
            return to.of(x).permute(0, *_shifted(sizes))
        if node.target == aten.expand.default:
            return to.aligned(x, len(sizes)).expand(to.count, *sizes)
        return to.of(x).reshape(to.count, *sizes)
    if node.target in (aten.slice_scatter.default, aten.select_scatter.default) and not node.kwargs:
        base, part = map(to.stack, node.args[:2])  # type: ignore[arg-type]
        return _again(to, node, base.contiguous(), part, _shifted((*node.args, 0)[2]))
    if node.target in (aten.cat.default, aten.stack.default) and not node.kwargs:
        parts: Any = node.args[0]
        # `cat` skips an empty vector, whatever the others' shape.
        if len({value(x).ndim for x in parts}) == 1:
            return to.call(node.target, [to.stack(x) for x in parts], _shifted((*node.args, 0)[1]))
    return None


def _product(to: Stacker, node: fx.Node) -> Any:
    if node.target == aten.addmm.default and not node.kwargs:
        bias, x, weight = node.args
        if not (is_random(bias) or is_random(weight)) and value(bias).ndim == 1:
            return to.call(aten.linear.default, to.of(x), to.of(weight).t(), to.of(bias))
    if node.target == aten.bilinear.default and not any(map(is_random, node.args[2:])):
        return _again(to, node, *map(to.stack, node.args[:2]))  # type: ignore[arg-type]
    if node.target in (aten.matmul.default, aten.mm.default, aten.bmm.default):
        left: Any
        right: Any
        left, right = node.args
        if min(value(left).ndim, value(right).ndim) > 1:
            return to.aligned(left, value(node).ndim) @ to.aligned(right, value(node).ndim)
    return None


def _by_rows(to: Stacker, node: fx.Node) -> Any:
    if node.target in (aten.max_unpool2d.default, aten.max_unpool3d.default):
        x, places = node.args[:2]
        return to.from_rows(node, _again(to, node, to.rows(x), to.rows(places)))  # type: ignore[arg-type]
    if (x := _only_first(node)) is None:
        return None
    kind, ndim = family(node), getattr(value(x), "ndim", 0)
    if node.target == BATCH_NORM and all(user.args[1] == 0 for user in node.users):
        rows = to.call(torch.batch_norm, to.rows(x), *to.of(node.args[1:5]), False, *node.args[5:], True)
        return [to.from_rows(user, rows) for user in node.users]
    if kind in CONVOLUTIONS:
        applies = ndim == value(node.args[1]).ndim
    elif kind == aten.pad:
        applies = ndim == len(node.args[1]) // 2 + 2  # type: ignore[arg-type]
    else:
        applies = kind in _BY_ROWS and ndim > 1 and _BY_ROWS[kind] in (None, ndim)
    return to.from_rows(node, _again(to, node, to.rows(x))) if applies else None


def _attention(to: Stacker, node: fx.Node) -> Any:
    if node.target != ATTENTION or "attn_mask" in node.kwargs:
        return None
    operands: list[Any] = [x for x in node.args[:4] if x is not None]
    sizes = [sizes_of(value(x)) for x in operands]
    if all(len(own) == 3 for own in sizes[:3]) and len(sizes[-1]) <= 3:
        return _again(to, node, *map(to.stack, operands[:3]), *(to.aligned(x, 3) for x in operands[3:]))
    # A mask that is the same for all rows needs no copies.
    if len(sizes) == 4 and not is_random(operands[3]) and (len(sizes[3]) < 4 or sizes[3][0] == 1):
        del operands[3], sizes[3]
    if any(len(own) != 4 or own[0] != sizes[0][0] for own in sizes):
        return None
    return to.from_rows(node, _again(to, node, *map(to.rows, operands)))


def _recurrent(to: Stacker, node: fx.Node) -> Any:
    if node.target not in RECURRENT:
        return None
    arguments: Sequence[Any] = node.args
    x, start, weights, has_biases, layers, _, _, bidirectional, batch_first = arguments
    if any(map(is_random, weights)):
        return None

    def as_columns(state: fx.Node) -> Any:
        return to.stack(state).transpose(0, 1).flatten(1, 2).contiguous()

    # cuDNN has a gradient only in train mode. Capture has taken the dropout out.
    settings = has_biases, layers, 0.0, True, bidirectional, batch_first
    sequence = to.rows(x) if batch_first else as_columns(x)
    results = to.call(node.target, sequence, fx.node.map_arg(start, as_columns), to.of(weights), *settings)
    found = [to.apart(results[place], 1).transpose(0, 1) for place in range(len(value(node)))]
    return [to.apart(results[0], 0), *found[1:]] if batch_first else found


def _by_vmap(to: Stacker, node: fx.Node) -> Any:
    graph, inputs = fx.Graph(), node.all_input_nodes
    copy = graph.node_copy(node, {x: graph.placeholder(x.name) for x in inputs}.__getitem__)
    if node.target in _FOR_VMAP:
        copy.target = _plain(_FOR_VMAP[node.target])
    graph.output(copy)
    one = private.forward_of(private.graph_module(torch.nn.Module(), graph))
    axes = tuple(0 if is_random(x) else None for x in inputs)
    return to.call(_plain(torch.vmap(one, axes)), *to.of(inputs))


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    """A graph can call only what has a name."""

    def for_each_sample(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return for_each_sample


_RULES: list[Callable[[Stacker, fx.Node], Any]] = [_part, _pointwise, _on_last_axes, _along_axes, _rearranged]
_RULES += [_product, _by_rows, _attention, _recurrent, _by_vmap]
