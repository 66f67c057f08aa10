"""Fused attention, spelled out so that its dropout and its softmax get their own rules."""

import math
from typing import Any

import torch
from torch import Tensor

from avp_fx.core.numerics import widened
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
    # The fused kernels keep their scores in float32.
    scores = (widened(query) * (query.shape[-1] ** -0.5 if scale is None else scale)) @ widened(key).mT
    allowed = attn_mask
    if attn_mask is not None and attn_mask.dtype != torch.bool:
        scores, allowed = scores + attn_mask, attn_mask != -math.inf
    if is_causal:
        earlier = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        allowed = earlier if allowed is None else allowed & earlier
    if allowed is not None:
        # A finite floor keeps a fully masked row finite; it is then zeroed, as the fused kernel does.
        scores = scores.masked_fill(~allowed, torch.finfo(scores.dtype).min)
    weights = scores.softmax(-1)
    weights = weights if weights.dtype == value.dtype else weights.to(value.dtype)
    if dropout_p:
        weights = torch.dropout(weights, dropout_p, True)
    mixed = weights @ value
    return mixed if attn_mask is None else mixed * allowed.any(-1, keepdim=True).to(mixed.dtype)


def _for_each_query_head(x: Tensor, heads: int) -> Tensor:
    *front, groups, length, width = x.shape
    repeated = x.unsqueeze(-3).expand(*front, groups, heads // groups, length, width)
    return repeated.reshape(*front, heads, length, width)
