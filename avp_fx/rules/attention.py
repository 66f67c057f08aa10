"""Fused attention, spelled out so that its dropout and its softmax get their own rules."""

import math
from typing import Any

import torch
from torch import Tensor

from avp_fx.rules.registry import decomposition
from avp_fx.rules.step import with_defaults

ATTENTION = torch.ops.aten.scaled_dot_product_attention.default


@decomposition(ATTENTION)
def attention(
    query: Tensor, key: Tensor, value: Tensor, *settings: Any, scale: Any = None, enable_gqa: bool = False
) -> Tensor:
    attn_mask, dropout_p, is_causal = with_defaults(settings, None, 0.0, False)
    if enable_gqa:
        key, value = (_for_each_query_head(x, query.shape[-3]) for x in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.transpose(-1, -2)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    if attn_mask is not None:
        # A finite floor keeps a fully masked row finite; it is then zeroed, as the fused kernel does.
        floor = torch.finfo(scores.dtype).min
        allowed = attn_mask if attn_mask.dtype == torch.bool else attn_mask != -math.inf
        scores = (scores if attn_mask is allowed else scores + attn_mask).masked_fill(~allowed, floor)
    weights = scores.softmax(-1)
    if dropout_p:
        weights = torch.dropout(weights, dropout_p, True)
    mixed = weights @ value
    return mixed if attn_mask is None or is_causal else mixed * allowed.any(-1, keepdim=True).to(mixed.dtype)


def _for_each_query_head(x: Tensor, heads: int) -> Tensor:
    *front, groups, length, width = x.shape
    repeated = x.unsqueeze(-3).expand(*front, groups, heads // groups, length, width)
    return repeated.reshape(*front, heads, length, width)
