"""Whether a recording of a graph's kernels would do all that the graph does."""

import torch
from torch import Tensor, fx

from avp_fx.core import private
from avp_fx.core.private import pytree
from avp_fx.passes.editing import aten, draws, families, family, storage_of

# These wait for the device, to read a value or to check for an error, though no tag says so.
_WAITING = {"cholesky", "cholesky_inverse", "cholesky_solve", "corrcoef", "cov", "ctc_loss", "inverse"}
_WAITING |= {"is_nonzero", "item", "logdet", "matrix_exp", "multinomial", "nanquantile", "quantile", "svd"}
_WAITING |= {"histc", "masked_scatter"}
_READ_A_NUMBER = {aten.masked_fill.Tensor, aten.index_fill.int_Tensor}
_PLAIN_LINALG = {"linalg_cross", "linalg_diagonal", "linalg_qr", "linalg_vecdot", "linalg_vector_norm"}
_TAKE_MASKS = families("index index_put _unsafe_index _unsafe_index_put")
_TAKE_HOST_NUMBERS = families("add sub mul div")
_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe}


def is_recordable(module: fx.GraphModule, device: torch.device) -> bool:
    return all(_is_on(node, device) and _only_launches(node) for node in module.graph.nodes)


def _tensors(*nodes: fx.Node) -> list[Tensor]:
    return [x for node in nodes for x in pytree.tree_leaves(node.meta.get("val")) if isinstance(x, Tensor)]


def _is_on(node: fx.Node, device: torch.device) -> bool:
    """Work on the host is not replayed, so it must give the same each time, and stay there."""
    made, read = _tensors(node), _tensors(*node.all_input_nodes)
    if any(x.layout != torch.strided for x in made):
        return False
    elsewhere = [x for x in (*made, *read) if x.device != device]
    if not elsewhere or (node.op == "placeholder" and not node.users):
        return True
    if node.op in ("placeholder", "output"):
        return False
    if len(elsewhere) == len(made) + len(read):
        return not draws(node) and all(x.is_cpu for x in elsewhere)
    are_numbers = all(x.is_cpu and not x.ndim for x in elsewhere)
    return family(node) in _TAKE_HOST_NUMBERS and are_numbers and made[0].device == device


def _only_launches(node: fx.Node) -> bool:
    op = node.target
    if node.op == "get_attr":
        return not any(x.requires_grad for x in _tensors(node))
    if node.op == "call_module" or isinstance(op, private.HigherOrderOperator):
        return False
    if not isinstance(op, private.OpOverload):
        return True
    # Another library's operator may wait for the device, or do its work on the host.
    if op.namespace not in ("aten", "prims", "avp_fx") or private.has_unbacked_sizes(node.meta.get("val")):
        return False
    if family(node) in _TAKE_MASKS:
        indices = pytree.tree_leaves(node.args[1])
        return all(x.dtype not in (torch.bool, torch.uint8) for x in _tensors(*filter(None, indices)))
    if family(node) == aten.as_strided:
        # A replay reads a copy of each input.
        return storage_of(node).op != "placeholder"
    name = family(node).__name__.lstrip("_")
    solves = name.startswith("linalg_") and name not in _PLAIN_LINALG
    is_tagged = family(node) != aten.one_hot and _TAGS.intersection(op.tags)
    return not (solves or is_tagged or name in _WAITING or op in _READ_A_NUMBER)
