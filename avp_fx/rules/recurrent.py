"""LSTM, GRU and plain RNN: split at their built-in dropout, and unrolled where noise flows through them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.core.numerics import wide_type, widened
from avp_fx.rules.registry import aten, decomposition
from avp_fx.rules.step import with_defaults

State = tuple[Tensor, ...]
Cell = Callable[[Tensor, Tensor, State], State]
"""From the input's and the hidden state's contributions to the gates, and the state, to the next state."""


def _lstm(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    gates = (from_input + from_hidden).unflatten(-1, (4, -1))
    if gates.dtype != wide_type(gates.dtype):
        # The subtraction below would leave a small candidate no digits.
        wide = _lstm(widened(from_input), widened(from_hidden), state)
        return tuple(part.to(gates.dtype) for part in wide)
    # One sigmoid serves all four gates, since tanh(x) = 2·sigmoid(2x) − 1.
    doubled = (torch.arange(4, device=gates.device) == 2)[:, None] + gates.new_ones(())
    write, keep, candidate, read = ((gates * doubled).sigmoid() * doubled - (doubled - 1)).unbind(-2)
    memory = keep * state[1] + write * candidate
    return read * memory.tanh(), memory


def _gru(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    width = state[0].shape[-1]
    reset, update = (from_input[..., : 2 * width] + from_hidden[..., : 2 * width]).sigmoid().chunk(2, -1)
    candidate = (from_input[..., 2 * width :] + reset * from_hidden[..., 2 * width :]).tanh()
    return ((1 - update) * candidate + update * state[0],)


CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda a, b, _: ((a + b).tanh(),),
    "rnn_relu": lambda a, b, _: ((a + b).relu(),),
}
RECURRENT = {getattr(aten, name).input: cell for name, cell in CELLS.items()}


def by_layer(op: Any, x: Tensor, start: Any, params: Sequence[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    """A stack as single layers with explicit dropout, so that a layer before the first noise stays fused."""
    has_biases, layers, dropout, train, bidirectional, batch_first = settings
    width, count, finals = 1 + bidirectional, len(params) // layers, []
    for layer in range(layers):
        own = slice(layer * width, (layer + 1) * width)
        state = start[own] if isinstance(start, Tensor) else [part[own] for part in start]
        weights = params[layer * count : (layer + 1) * count]
        x, *final = op(x, state, weights, has_biases, 1, 0.0, train, bidirectional, batch_first)
        x = torch.dropout(x, dropout, train) if layer < layers - 1 else x
        finals.append(final)
    return x, *(torch.cat(parts) for parts in zip(*finals, strict=True))


def _unrolled(cell: Cell, x: Tensor, start: Any, params: Sequence[Tensor], *settings: Any) -> State:
    has_biases, layers, _, _, bidirectional, batch_first = settings
    assert layers == 1, "by_layer runs first"
    time, count = int(batch_first), len(params) // (1 + bidirectional)
    sequences, finals = [], []
    for backward in range(1 + bidirectional):
        w_input, w_hidden, *rest = params[backward * count : (backward + 1) * count]
        (b_input, b_hidden), projection = (rest[:2], rest[2:]) if has_biases else ((None, None), rest)
        state = tuple(part[backward] for part in ([start] if isinstance(start, Tensor) else start))
        inputs, outputs = F.linear(x, w_input, b_input).unbind(time), []
        for from_input in reversed(inputs) if backward else inputs:
            state = cell(from_input, F.linear(state[0], w_hidden, b_hidden), state)
            state = (F.linear(state[0], projection[0]), *state[1:]) if projection else state
            outputs.append(state[0])
        sequences.append(torch.stack(outputs[::-1] if backward else outputs, time))
        finals.append(state)
    return torch.cat(sequences, -1), *(torch.stack(parts) for parts in zip(*finals, strict=True))


def one_step(cell: Cell, x: Tensor, start: Any, w_input: Tensor, w_hidden: Tensor, *biases: Any) -> Any:
    b_input, b_hidden = with_defaults(biases, None, None)
    state = (start,) if isinstance(start, Tensor) else tuple(start)
    state = cell(F.linear(x, w_input, b_input), F.linear(state[0], w_hidden, b_hidden), state)
    return state[0] if isinstance(start, Tensor) else state


for _name, _cell in CELLS.items():
    decomposition(getattr(aten, _name).input)(partial(_unrolled, _cell))
    decomposition(getattr(aten, f"{_name}_cell").default)(partial(one_step, _cell))
