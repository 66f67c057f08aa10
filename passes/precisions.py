"""The precision in which the model itself runs each product, as a note that stays on its node."""

from collections.abc import Iterable, Sequence

import torch
from torch import fx

from avp_fx.core.precision import HALF_TYPES, Precision
from avp_fx.passes.editing import families, family
from avp_fx.rules.attention import ATTENTION
from avp_fx.rules.recurrent import RECURRENT

COMPOSITE_PRODUCTS = {op.overloadpacket for op in (*RECURRENT, ATTENTION)} | families(
    "einsum tensordot inner bilinear linalg_matmul linalg_multi_dot chain_matmul lstm_cell gru_cell "
    "rnn_tanh_cell rnn_relu_cell"
)
PRODUCTS = COMPOSITE_PRODUCTS | families(
    "linear matmul mm bmm addmm baddbmm addbmm mv addmv convolution _convolution conv1d conv2d conv3d "
    "conv_transpose1d conv_transpose2d conv_transpose3d"
)
"""A distance is not among them: it may be spelled as a product, whose terms cancel."""

_KEY = "avp_fx precision"


def note_precision(node: fx.Node, precision: Precision) -> None:
    # Export and `editing.provenance` both hand "custom" on to a node's parts.
    node.meta["custom"] = {**node.meta.get("custom", {}), _KEY: precision}


def precision_of(node: fx.Node) -> Precision | None:
    """None throughout a model that has no product in half precision."""
    return node.meta.get("custom", {}).get(_KEY)


def half_types(nodes: Iterable[fx.Node]) -> set[torch.dtype]:
    return {found.dtype for found in map(precision_of, nodes) if found and found.dtype in HALF_TYPES}


def described_precision(nodes: Sequence[fx.Node], lowered: fx.Graph, coarse: bool) -> list[str]:
    """For the plan of these random nodes."""
    notes = []
    if halves := half_types(nodes):
        names = " and ".join(sorted(str(dtype).removeprefix("torch.") for dtype in halves))
        notes.append(
            f"Products that the model runs in {names} run in that, and so are exact only up to its rounding."
        )
    if halves == {torch.float16}:
        is_narrow = any(
            family(x) in PRODUCTS and x.meta.get("dtype") == torch.bfloat16 for x in lowered.nodes
        )
        notes.append(
            f"Their variances need a wider range, and take {'bfloat16' if is_narrow else 'float32'}."
        )
    if coarse:
        notes.append("Sketches, sweeps and the variances of large products are computed in bfloat16.")
    return notes
