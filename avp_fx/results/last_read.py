"""Lets `probs`, `entropy` and `mutual_information` share one pass of the cubature.

Only the result that was read last is remembered, and only while it is alive, so memory does not grow with
the number of results. The note is no part of the result, and so of no copy or pickle.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from avp_fx.core.constants import has_values
from avp_fx.results.classification import Averaged


class _Note(NamedTuple):
    result: "weakref.ref[Any]"
    stream: Any
    seen: Sequence[Tensor]
    found: Averaged


_notes: list[_Note] = []


def can_share(tensors: Sequence[Tensor]) -> bool:
    """Each read that is traced, recorded or differentiated must be a graph of its own."""
    if not all(map(has_values, tensors)) or torch.jit.is_tracing():
        return False
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        return False
    is_dual = any(torch.autograd.forward_ad.unpack_dual(x).tangent is not None for x in tensors)
    return not is_dual and not (tensors[0].is_cuda and torch.cuda.is_current_stream_capturing())


def shared(
    result: Any, axis: int | None, exposed: Sequence[Tensor], read: Callable[[], Averaged]
) -> Averaged:
    """What `read` gives, which the caller must not hand out. `exposed` are the tensors that a user can reach.

    Their values are compared, since a write through `.data`, or in inference mode, leaves no other trace.
    """
    stream = torch.cuda.current_stream(exposed[0].device) if exposed[0].is_cuda else None
    if (found := _recalled(result, axis, stream, exposed)) is None:
        _notes.clear()
        found, owner = read(), weakref.ref(result, lambda _: _notes.clear())
        _notes[:] = [_Note(owner, stream, [x.clone() for x in exposed], found)]
    return found


def _recalled(result: Any, axis: int | None, stream: Any, exposed: Sequence[Tensor]) -> Averaged | None:
    for note in _notes[:]:
        is_its_own = note.result() is result and (note.found.axis, note.stream) == (axis, stream)
        if is_its_own and all(map(_is_unchanged, exposed, note.seen)):
            return note.found
    return None


def _is_unchanged(now: Tensor, then: Tensor) -> bool:
    return (now.dtype, now.device) == (then.dtype, then.device) and torch.equal(now, then)
