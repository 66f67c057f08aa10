"""Writes out the casts of autocast that export leaves implicit, so that the graph runs without it.

Functionalisation records the casts around each operator that autocast lists. It keeps a composite operator
whole, and so misses those inside one.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.core.autocast import Autocast
from avp_fx.core.precision import HALF_TYPES, Precision
from avp_fx.passes.editing import aten, family, origin_name, value
from avp_fx.passes.precisions import COMPOSITE_PRODUCTS, note_precision
from avp_fx.rules.attention import ATTENTION

_ROUNDABLE = torch.float32, *HALF_TYPES


@contextmanager
def explicit_casts(root: fx.GraphModule, autocast: Autocast) -> Iterator[None]:
    """Before functionalisation, and around the pass that spells out attention. That must recompile `root`."""
    regions = list(_regions(root, dict(autocast)))
    with private.no_autocast():
        for module, types in regions:
            for node in [x for x in module.graph.nodes if family(x) in COMPOSITE_PRODUCTS]:
                _cast_operands(node, types)
                if node.target == ATTENTION and (dtype := value(node.args[0]).dtype) in HALF_TYPES:
                    note_precision(node, Precision(dtype, keeps_sums=True))
        yield
    for module in (module for module, types in regions if types):
        for node in module.graph.find_nodes(op="call_function", target=aten.matmul.default):
            if origin_name(node) == ATTENTION.overloadpacket.__name__:
                node.target = _matmul_as_given
        module.recompile()


def _regions(module: fx.GraphModule, types: Mapping[str, Any]) -> Iterator[tuple[fx.GraphModule, Any]]:
    """Each graph, with the type of each kind of device on which autocast is on there."""
    yield module, types
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(body := getattr(module, str(node.target), None), fx.GraphModule) and node.users:
            user, inner = next(iter(node.users)), dict(types)
            if origin_name(user) == "wrap_with_autocast":
                settings: Any = user.args
                kind, dtype, is_on = settings[:3]
                inner[kind] = is_on and (dtype or types.get(kind) or torch.get_autocast_dtype(kind))
            yield from _regions(body, {kind: dtype for kind, dtype in inner.items() if dtype})


def _cast_operands(node: fx.Node, types: Mapping[str, torch.dtype]) -> None:
    """The results keep the types that they were traced with."""
    operands = [x for x in node.all_input_nodes if getattr(value(x), "dtype", None) in _ROUNDABLE]
    if not operands or (dtype := types.get(value(operands[0]).device.type)) is None:
        return
    for x in operands:
        if value(x).dtype != dtype:
            with node.graph.inserting_before(node):
                node.replace_input_with(x, _cast(x, dtype, node))
    for result in [node] if isinstance(value(node), Tensor) else list(node.users):
        if isinstance(value(result), Tensor) and (traced := value(result).dtype) != dtype:
            with node.graph.inserting_after(result):
                cast = _cast(result, traced, node)
            result.replace_all_uses_with(cast, lambda user, cast=cast: user is not cast)  # type: ignore[misc]


def _cast(x: fx.Node, dtype: torch.dtype, like: fx.Node) -> fx.Node:
    cast = x.graph.call_function(aten._to_copy.default, (x,), {"dtype": dtype})
    cast.meta = {**like.meta, "val": value(x).to(dtype)}
    return cast


def _matmul_as_given(a: Tensor, b: Tensor) -> Tensor:
    """Autocast would round the scores, which the fused kernel keeps in float32."""
    with private.no_autocast():
        return aten.matmul.default(a, b)
