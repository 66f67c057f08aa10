"""Unusual arguments and types. A new row brings all of `test_edges.py` with it.

Each function takes a (2, 3, 4) tensor of any floating type, and is smooth around `point()`.
"""

import math

import torch
import torch.nn.functional as F

aten = torch.ops.aten
INF = math.inf


def point():
    """Distinct multiples of 1/16, which every type holds exactly."""
    return ((torch.arange(24) * 7 % 24 - 11.5) / 8).reshape(2, 3, 4).double()


def like(x, *shape):
    return ((torch.arange(math.prod(shape)) * 5 % 13 - 6.5) / 8).reshape(shape).to(x.dtype)


def ints(*values, dtype=torch.long):
    return torch.tensor(values, dtype=dtype)


def bytes_():
    return ints(200, 17, 255, 1, dtype=torch.uint8)


def mask():
    return ints(1, 0, 1, 0, dtype=torch.bool)


def groups():
    """Unsorted, and the second of three is empty."""
    return ints(2, 0, 2, 0).expand(2, 3, 4)


def assigned(x, where, values):
    x = x.clone()
    x[where] = values
    return x


def reduced(x, how, base=None, **options):
    return (like(x, 2, 3, 3) if base is None else base).scatter_reduce(-1, groups(), x, how, **options)


def attention(x, *args, **options):
    return F.scaled_dot_product_attention(x[None], x[None].flip(-1), x[None], *args, **options)


def small_lstm(x):
    state = x.new_zeros(1, 2, 2)
    weights = [like(x, 8, 4) / 256, like(x, 8, 2)]
    return torch.lstm(x, (state, state), weights, False, 1, 0.0, False, False, True)[0]


EDGES = {
    "types": {
        "byte factor": lambda x: x * bytes_(),
        "byte factor by an alias": lambda x: torch.outer(x[0, 0], bytes_()),
        "byte with alpha": lambda x: torch.sub(x * 64, bytes_(), alpha=2),
        "byte minimum": lambda x: x.minimum(bytes_()) + x.clamp(max=bytes_()),
        "boolean minimum": lambda x: x.minimum(mask()),
        "byte addcmul": lambda x: torch.addcmul(x * 256, bytes_(), bytes_() // 8),
        "integer divisor": lambda x: x / ints(3, 7, 1, 9),
        "huge integer factor": lambda x: x * 2**33 / 2**34,
        "joined with integers": lambda x: torch.cat([x[0, 0], bytes_()]) @ like(x, 8, 2),
        "chosen against integers": lambda x: torch.where(mask(), x, bytes_()),
        "small divisor": lambda x: x / 1024 / x.new_full((4,), 2.0**-17),
        "large factor": lambda x: x / 512 * x.new_full((4,), 512.0),
        "default eps": lambda x: F.rms_norm(x / 32, (4,)),
        "padded pool of low values": lambda x: F.max_pool1d(x * 4096 - 32768, 2, padding=1),
        "tiny running variance": lambda x: F.batch_norm(x / 4096, like(x, 3) * 0, like(x, 3) * 0, eps=1e-9),
        "zeros like it": lambda x: x + (x.new_ones(4) @ like(x, 4, 4)) + torch.ones_like(x) @ like(x, 4, 4),
        "added to float64": lambda x: (x + like(x, 4).double()) @ like(x, 4, 2).double(),
        "float64 scalar": lambda x: (x[0].sum().double() * like(x, 4)) @ like(x, 4, 2),
        "softmax dtype": lambda x: x.softmax(-1, torch.float64) @ like(x, 4, 2).double(),
        "reduction dtype": lambda x: x.sum(1, dtype=torch.float64) @ x.cumsum(0, dtype=torch.float64)[0].T,
        "norm dtype": lambda x: (
            torch.linalg.vector_norm(x, INF, 1, dtype=torch.float64) @ like(x, 4).double()
        ),
        "large scores": lambda x: F.scaled_dot_product_attention(x[None], x[None] + 8, x[None], scale=3),
        "small gates": small_lstm,
    },
    "infinities": {
        "ignored base": lambda x: reduced(x, "mean", x.new_full((2, 3, 3), -INF), include_self=False)[
            ..., ::2
        ],
        "masked division by zero": lambda x: torch.where(mask(), x / mask(), 0),
        "division by zero made a number": lambda x: (x * mask() / mask()).nan_to_num(),
        "masked missing target": lambda x: torch.where(mask(), (x - like(x, 4) * mask() / mask()) ** 2, 0),
        "ignored offset": lambda x: torch.addmm(x.new_full((2,), math.nan), x[0], like(x, 4, 2), beta=0),
        "masked maximum": lambda x: x.masked_fill(mask(), -INF).amax(-1),
        "masked minimum": lambda x: x.masked_fill(mask(), INF).amin(-1),
        "masked logsumexp": lambda x: x.masked_fill(mask(), -INF).logsumexp(-1),
        "masked exp and sigmoid": lambda x: (
            (y := x.masked_fill(mask(), -INF).flip(0)).exp() + y.flip(1).sigmoid()
        ),
        "masked relu": lambda x: x.masked_fill(mask(), -INF).flip(0).relu(),
        "masked clamp": lambda x: x.masked_fill(mask(), -INF).flip(0).clamp(min=-4),
        "infinite bounds": lambda x: x.clamp(x.new_full((4,), -INF), x.new_full((4,), INF)),
        "lowest bound": lambda x: x.clamp(min=torch.finfo(x.dtype).min),
        "widest bounds": lambda x: x.clamp(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max),
        "threshold to infinity": lambda x: F.threshold(x, -4, -INF),
        "softmax of nothing, hidden": lambda x: x.masked_fill(mask(), -INF).softmax(1).masked_fill(mask(), 0),
        "softmax of nothing, made zero": lambda x: x.masked_fill(mask(), -INF).softmax(1).nan_to_num().sum(0),
        "attention to nothing": lambda x: attention(x, like(x, 3, 3).masked_fill(mask()[:3, None], -INF)),
    },
    "scatters": {
        "repeated index": lambda x: like(x, 2, 3, 3).scatter(2, groups(), x),
        "repeated assignment": lambda x: assigned(x, (slice(None), ints(1, 1)), x[:, ::2] * 2),
        "repeated unpooling": lambda x: F.max_unpool1d(x[..., :3], ints(1, 1, 3).expand(2, 3, 3), 2, 1),
        "small index": lambda x: x.scatter(-1, groups()[:1, :2, :2], x * 2),
        "small index, added": lambda x: x.scatter_add(1, groups()[:1, :2, :3], x * 2),
        "small index, averaged": lambda x: x.scatter_reduce(1, groups()[:1, :2, :3], x * 2, "mean"),
        "small index, gathered": lambda x: x.gather(1, groups()[:1, :2, :3]),
        "empty index": lambda x: x.scatter_add(1, ints(), x * 2),
        "old reduce": lambda x: x.scatter(2, groups(), 0.5, reduce="add"),
        "sum without self": lambda x: reduced(x, "sum", x[..., :3] * 2, include_self=False),
        "maximum": lambda x: reduced(x, "amax", like(x, 2, 3, 3) + 1 / 16),
        "minimum without self": lambda x: reduced(x, "amin", include_self=False),
        "maximum with a random self": lambda x: reduced(x, "amax", x[..., :3].flip(0)),
        "maximum of fixed values": lambda x: reduced(like(x, 2, 3, 4) + 1 / 16, "amax", x[..., :3]),
        "maximum of masked values": lambda x: reduced(
            x.masked_fill(mask(), -INF), "amax", x.new_zeros(2, 3, 3)
        ),
        "index_reduce": lambda x: like(x, 2, 3, 4).index_reduce(
            1, ints(2, 0, 2), x, "amax", include_self=False
        ),
        "segments": lambda x: torch.segment_reduce(x[0], "max", lengths=ints(1, 0, 2), initial=-1),
        "segment means": lambda x: torch.segment_reduce(
            x[0], "mean", offsets=ints(1, 3, 4).expand(3, 3), axis=1
        ),
        "int32 index": lambda x: x.index_put((ints(-1, 0, dtype=torch.int32),), x * 2, True),
        "masked columns": lambda x: assigned(x, (..., mask()), 2.0),
        "masked rows": lambda x: assigned(x, (slice(None), mask()[:3]), x[0, 1] * 2),
        "index_copy and fill": lambda x: x.index_copy(1, ints(2), x[:, :1]).index_fill(-1, ints(-1), 2),
        "random fill": lambda x: x.masked_fill(mask(), x[0, 0, 0] * 3),
        "padding_idx": lambda x: F.embedding(ints(0, 1, 1), x[0], padding_idx=1),
    },
    "arguments": {
        "no axes, summed": lambda x: x[0, 0, 0].cumsum(0) + x[0, 0, 1].prod(-1) + x[0, 1, 0].logsumexp(0),
        "no axes, moved": lambda x: x[0, 0, 0].flip(0) + x[0, 0, 1].gather(0, ints(0)[0]).t().amax(0),
        "no axes, normalised": lambda x: x[0, 0, 0].softmax(0) * x[1],
        "no rounding": lambda x: torch.div(x, x.flip(0) + 4, rounding_mode=None),
        "corrections": lambda x: (
            x.var((0, 2), correction=2.5) + sum(torch.std_mean(x, (0, -1), correction=0))
        ),
        "orders": lambda x: sum(torch.linalg.vector_norm(x + 2, n, -1) for n in (-INF, -1, 0.5, 3)),
        "bound from a size": lambda x: x.clamp(max=x.shape[0]) + x.clamp(min=-1 / x.shape[0]),
        "powers": lambda x: x**0 + x.flip(0) ** 5 + (x.flip(1) + 2) ** ints(1, 2, -1, 3),
        "vector weight": lambda x: F.linear(x[..., None] * like(x, 3), like(x, 3))[:, 1],
        "bias with rows": lambda x: F.linear(x[0], like(x, 2, 4), like(x, 3, 2))[1],
        "strided": lambda x: (x.transpose(0, 2) * 2).as_strided((3, 3), (2, 5), 1),
        "strided view": lambda x: (x * 2)[1].as_strided((2, 3), (1, 4)),
        "strided map": lambda x: F.conv2d(x[None], like(x, 2, 2, 2, 2)).as_strided((2, 2), (7, 2)),
        "written diagonal": lambda x: x.diagonal_scatter(x[:, 0, :3] * 2, 0, 1, 2),
        "ceil_mode": lambda x: (
            F.avg_pool2d(x, 2, 2, 1, True, divisor_override=3) + F.max_pool2d(x, 2, 2, 1, 1, True)
        ),
        "cropped circle": lambda x: F.pad(x, [-1, 2], "circular"),
        "empty part": lambda x: torch.cat([x[:, :0], x, x.new_zeros(0)], 1) + x[:, :0].prod(1, True),
        "aminmax": lambda x: sum(x.aminmax(dim=-1, keepdim=True)),
        "addbmm": lambda x: x[0, :, :2].addbmm(x, like(x, 2, 4, 2), beta=2, alpha=3),
        "running extremes": lambda x: x.cummax(-1).values + x.cummin(1).values,
        "sorted": lambda x: x.sort(1, descending=True).values + x.topk(1, largest=False).values,
        "ranked": lambda x: x.median(-1).values + x.kthvalue(3).values + x.median(),
    },
}
