"""Takes a graph that was traced in float32 to half precision, where that is several times faster.

That is the arithmetic that `core.precision` marked as coarse, and the products that `products.py` chooses.
A value is cast only when something reads it in another type. So a half-precision weight, which `promote`
widened, reaches its products as it is. `meta["dtype"]` has the type of each node that is no longer float32.
"""

from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.core.precision import HALF_TYPES, coarse, fine, operand
from avp_fx.core.wide_head import snapshot
from avp_fx.passes.analysis.cost import entries
from avp_fx.passes.editing import aten, drop_unused, families, family, storage_of, value
from avp_fx.passes.lower.products import Choices, chosen_types, float_inputs, is_float32, moves

Type = torch.dtype | None
"""None is the type that a node was traced in."""

_NARROWABLE = families(
    "mm bmm addmm convolution mul div add sub neg pow sum mean where cat clone constant_pad_nd reshape view "
    "expand permute transpose t unsqueeze squeeze select slice alias slice_backward select_backward flip "
    "addcmul contiguous roll upsample_bilinear2d upsample_nearest2d avg_pool2d gather index_select"
)
_VIEWS = families("expand t transpose permute unsqueeze")
_ON_WEIGHTS = families("addcmul mul pow sub")
_PROMOTING = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor}


def narrow(module: fx.GraphModule, coarsens: bool, allows_bfloat16: bool) -> fx.GraphModule:
    """A copy without the marks. Those for coarse arithmetic count only if it `coarsens`."""
    narrower = _Narrower(chosen_types(module.graph, allows_bfloat16), coarsens)
    for node in module.graph.nodes:
        narrower.add(node)
    drop_unused(narrower.graph)
    return private.graph_module(module, narrower.graph)


class _Narrower:
    def __init__(self, choices: Choices, coarsens: bool) -> None:
        self.graph, self._coarsens = fx.Graph(), coarsens
        self._products, self._derived = choices
        self._forms: dict[tuple[fx.Node, Type], fx.Node] = {}
        self._stored: dict[fx.Node, Type] = {}
        """The type that each node is computed in. Its other forms are casts of that."""
        self._unmarked: dict[fx.Node, fx.Node] = {}
        self._coarse: set[fx.Node] = set()

    def add(self, node: fx.Node) -> None:
        if node.target in (coarse, fine, operand):
            (x,) = node.all_input_nodes
            self._unmarked[node] = self._unmarked.get(x, x)
            self._coarse.update([node] if self._coarsens and node.target == coarse else [])
            return
        read = self._coarse.intersection(node.all_input_nodes)
        is_coarse = any(isinstance(x.meta.get("val"), Tensor | tuple | list) for x in read)
        self._coarse.update([node] if is_coarse else [])
        if node.op == "output":
            self.graph.node_copy(node, self._result)
        elif (precision := self._products.get(node)) is not None:
            self._store(node, precision.dtype if precision.dtype in HALF_TYPES else None)
            if precision.keeps_sums:
                self._keep_sums(node)
        elif is_coarse and is_float32(node) and _is_narrowable(node):
            self._store(node, torch.bfloat16)
        elif is_coarse and is_float32(node) and node.target == aten.new_zeros.default:
            self._store(node, torch.bfloat16).update_kwarg("dtype", torch.bfloat16)
        elif self._products and is_float32(node):
            self._add_without_widening(node)
        else:
            self._store(node, None)

    def _add_without_widening(self, node: fx.Node) -> None:
        inputs = float_inputs(node)
        held = [x for x in inputs if self._type_of(x)]
        if _is_widening(node):
            self._stored[node] = dtype = value(inputs[0]).dtype
            self._forms[node, dtype] = self._fetched(inputs[0], None)
        elif (moves(node) or node.target is snapshot) and held and all(map(is_float32, inputs)):
            types = set(map(self._type_of, inputs))
            self._store(node, types.pop() if len(types) == 1 else None)
        elif held and node.target == aten.linalg_vector_norm.default:
            self._store(node, None, as_stored=held[0]).update_kwarg("dtype", torch.float32)
        elif held and node.target in _PROMOTING and len(inputs) == 2 and all(value(x).ndim for x in inputs):
            # The operator widens one operand by itself.
            self._store(node, None, as_stored=max(held, key=lambda x: entries(value(x))))
        else:
            self._store(node, None)

    def _keep_sums(self, node: fx.Node) -> None:
        """A product adds its offset before it rounds, so a second one gives what the first rounded off."""
        rounded = self._forms[node, self._stored[node]]
        op = aten.baddbmm.default if family(node) == aten.bmm else aten.addmm.default
        rest = self._call(rounded, rounded.meta["dtype"], op, rounded, *rounded.args, beta=-1)
        self._forms[node, None] = self._call(rounded, None, aten.add.Tensor, self._fetched(node, None), rest)
        self._stored[node] = None

    def _result(self, node: fx.Node) -> fx.Node:
        is_weight = any(x.target is snapshot for x in node.all_input_nodes)
        found = self._fetched(node, self._type_of(node) if is_weight else None)
        # A mark looked like a copy.
        if found.target == aten.contiguous.default and storage_of(found).op != "call_function":
            found.target = aten.clone.default
        return found

    def _type_of(self, node: fx.Node) -> Type:
        return self._stored[self._unmarked.get(node, node)]

    def _store(self, node: fx.Node, dtype: Type, as_stored: fx.Node | None = None) -> fx.Node:
        self._stored[node] = dtype
        return self._copied(node, dtype, as_stored)

    def _copied(self, node: fx.Node, dtype: Type, as_stored: fx.Node | None = None) -> fx.Node:
        """With its operands in `dtype`, but for the one that is read `as_stored`."""
        copy = private.copy_node(
            self.graph, node, lambda x: self._fetched(x, self._type_of(x) if x is as_stored else dtype)
        )
        copy.meta["dtype"] = dtype if is_float32(node) else None
        self._forms[node, dtype] = copy
        return copy

    def _fetched(self, node: fx.Node, dtype: Type) -> fx.Node:
        # What derives from a mark is worked out in half precision. What the mark was put on is only cast.
        is_derived = node in self._derived and node not in self._unmarked
        node, dtype = self._unmarked.get(node, node), dtype if is_float32(node) else None
        if (node, dtype) in self._forms:
            return self._forms[node, dtype]
        # Casting a broadcast would write out every copy; and a weight's transposes can share one cast.
        is_view = family(node) in _VIEWS and (node.target == aten.expand.default or dtype is not None)
        if is_view or (dtype is not None and is_derived and (moves(node) or family(node) in _ON_WEIGHTS)):
            return self._copied(node, dtype)
        source = self._forms[node, self._stored[node]]
        cast = self._call(node, dtype, aten._to_copy.default, source, dtype=dtype or torch.float32)
        return self._forms.setdefault((node, dtype), cast)

    def _call(self, like: fx.Node, result: Type, op: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
        node = private.add_node(self.graph, op, args, kwargs)
        node.meta = {**like.meta, "dtype": result}
        return node


def _is_narrowable(node: fx.Node) -> bool:
    return (family(node) in _NARROWABLE or node.target == aten.scatter.src) and not node.kwargs.get("dtype")


def _is_widening(node: fx.Node) -> bool:
    if node.target != aten._to_copy.default or node.kwargs.keys() != {"dtype"}:
        return False
    return value(node.args[0]).dtype in HALF_TYPES
