"""Lines up the labels of a sequence model with its outputs: padding is left out, and next tokens shifted."""

import re

import torch
from torch import Tensor

from avp_fx.api.batch_roles import Interface
from avp_fx.api.batching import Batch
from avp_fx.api.labels import IGNORED, Labelled, as_labels
from avp_fx.core.private import pytree
from avp_fx.results.result import Moments


class TokenLabels:
    def __init__(self, interface: Interface) -> None:
        self._interface = interface
        self._shifts: bool | None = None
        self._is_table = False

    def aligned(self, batch: Batch, result: Moments) -> Labelled:
        labels = as_labels(batch.labels, result.mean.device)
        if len(result.shape) < 2 or labels.shape[:2] != result.shape[:2]:
            return Labelled(result, labels)
        mask = self._mask(batch, labels)
        # A table's width may happen to be one batch's length, but is not that of all.
        self._is_table |= len(result.shape) == 2 and mask is None
        if self._is_table:
            return Labelled(result, labels)
        tokens = [x for x in batch.tensors if x.shape == labels.shape[:2] and not x.is_floating_point()]
        tokens = [x for x in tokens if x is not mask and x.dtype != torch.bool]
        if mask is not None:
            labels = labels if labels.is_floating_point() else labels.long()
            is_padding = (mask == 0).reshape(*mask.shape, *[1] * (labels.ndim - 2))
            labels = labels.masked_fill(is_padding, torch.nan if labels.is_floating_point() else IGNORED)
        if labels.ndim == 2 < len(result.shape) and result.shape[-1] > 1 and not labels.is_floating_point():
            self._shifts = self._is_unshifted(batch, labels, tokens) if self._shifts is None else self._shifts
            if self._shifts:
                labels = torch.nn.functional.pad(labels[:, 1:].long(), (0, 1), value=IGNORED)
                labels = labels if mask is None else labels.masked_fill(mask == 0, IGNORED)
        return Labelled(result, labels, bool(tokens) or mask is not None)

    def _mask(self, batch: Batch, labels: Tensor) -> Tensor | None:
        names = (parameter.name for parameter in self._interface.positional)
        arguments = dict(zip(names, batch.args, strict=False)) | batch.kwargs
        mask = arguments.get(f"{'decoder_' * ('decoder_input_ids' in arguments)}attention_mask")
        # One that is added to the scores has zeros at the tokens.
        fits = isinstance(mask, Tensor) and mask.shape == labels.shape[:2] and bool((mask >= 0).all())
        return mask if fits else None

    def _is_unshifted(self, batch: Batch, labels: Tensor, tokens: list[Tensor]) -> bool | None:
        """Whether the labels are the input tokens of a model that predicts the next. None if too few say."""
        known = labels >= 0
        if not tokens:
            is_causal = re.search("CausalLM|LMHeadModel", type(self._interface.model).__name__)
            return "inputs_embeds" in batch.kwargs and is_causal is not None
        same = next((x for x in tokens if bool((x == labels)[known].all())), None)
        if same is None:
            return False
        return self._ignores_later_tokens(batch, same, known) if bool((known.sum(1) > 0).any()) else None

    def _ignores_later_tokens(self, batch: Batch, tokens: Tensor, known: Tensor) -> bool:
        """Changes each row's last labelled token, and looks at the output just before it."""
        last = (known * torch.arange(known.shape[1], device=known.device)).argmax(1, keepdim=True)
        changed = tokens.scatter(1, last, (tokens.gather(1, last) - 1).abs())
        other = pytree.tree_map(lambda x: changed if x is tokens else x, (batch.args, batch.kwargs))
        before, after = self._interface.tried(batch.args, batch.kwargs), self._interface.tried(*other)
        if isinstance(before, Exception) or isinstance(after, Exception):
            return False
        rows = (last[:, 0] > 0).nonzero()[:, 0]
        pairs = [(a, b) for a, b in zip(before, after, strict=True) if a.shape[:2] == tokens.shape]
        if not pairs or not len(rows):
            return False
        first, second = (x.float().nan_to_num(0, 0, 0) for x in pairs[0])
        earlier, own = ((first[rows, last[rows, 0] - n] - second[rows, last[rows, 0] - n]) for n in (1, 0))
        return bool(earlier.norm() <= 1e-4 * own.norm())
