"""One row for each registered operator. A new row brings all of `test_operators.py` with it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

aten = torch.ops.aten


@dataclass(frozen=True)
class Case:
    covers: str
    """The registered operators that this row must reach."""
    function: Callable
    shape: tuple = (2, 3, 4)
    positive: bool = False
    slack: float = 0.06
    """The error allowed beyond the sampling's, in deviations, where the plan is not exact."""
    oracle: Callable | None = None
    """The same values, where autograd's Jacobian of `function` is not that of its values."""


def fixed(*shape):
    return (torch.arange(torch.Size(shape).numel(), dtype=torch.float64) * 2.399 + len(shape)).sin().reshape(
        shape
    ) * 0.7


def index(*values):
    return torch.tensor(values)


def halves(function):
    return lambda x: function(*x.chunk(2, -1))


def written(x):
    y = x.clone()
    y[:, 1] = 2 * x[:, 0]
    y[:, :, 1:3] += x[:, :, :2]
    return y


def shares_within_groups(x):
    powers, groups = x.exp(), index(0, 1, 0)
    return powers / x.new_zeros(2, 2, 4).index_add(1, groups, powers)[:, groups]


def put(x, accumulate):
    return x.index_put((index(0, 1, 1), index(2, 0, 1)), x[0] * 2, accumulate)


def unpooled(pool, unpool, x):
    return unpool(*pool(x, 2, return_indices=True), 2)


def recurrent(op, gates, x, bidirectional=False):
    count = 1 + bidirectional
    weights = [fixed(3 * gates, 4), fixed(3 * gates, 3), fixed(3 * gates), fixed(3 * gates) / 2] * count
    start = fixed(count, 2, 3)
    return op(x, (start, start) if gates == 4 else start, weights, True, 1, 0.0, False, bidirectional, True)[
        0
    ]


def cell(op, gates, x):
    state = x[:, 1, :3]
    result = op(
        x[:, 0], (state, x[:, 2, :3]) if gates == 4 else state, fixed(3 * gates, 4), fixed(3 * gates, 3)
    )
    return torch.cat(result, -1) if gates == 4 else result


def attention(x, **options):
    return F.scaled_dot_product_attention(
        x,
        x[:, :1] * 0.5 if "enable_gqa" in options else x * 0.5,
        x[:, : 1 if "enable_gqa" in options else None],
        **options,
    )


LINE, IMAGE, VOLUME = (2, 2, 6), (2, 2, 4, 4), (1, 2, 2, 4, 4)
NAMED = "abs asinh atan cos cosh erf erfc exp exp2 expm1 neg relu sigmoid sin sinh tanh t tril triu"
FUNCTIONAL = "celu elu gelu glu hardsigmoid hardswish hardtanh leaky_relu mish silu softplus"
STATISTICS = fixed(3), fixed(3).abs() + 0.5, fixed(3) + 1, fixed(3)
GRID = fixed(2, 2, 3, 2)
GROUPS = index(0, 0, 1)[:, None].expand(2, 3, 4)

CASES = [
    *(Case(name, lambda x, name=name: getattr(torch, name)(x) * 2, (4, 3)) for name in NAMED.split()),
    *(Case(name, getattr(F, name)) for name in FUNCTIONAL.split()),
    *(
        Case(name, getattr(torch, name), positive=True)
        for name in ("log", "log2", "log10", "sqrt", "rsqrt", "reciprocal")
    ),
    Case("relu6", lambda x: aten.relu6(x * 4)),
    Case("gelu", partial(F.gelu, approximate="tanh")),
    Case("elu", partial(F.elu, alpha=0.5)),
    Case("softplus", partial(F.softplus, beta=3)),
    Case("log_sigmoid", lambda x: F.logsigmoid(x) * 2),
    Case("log_sigmoid_forward", lambda x: aten.log_sigmoid_forward(x)[0] * 2),
    Case("curve", lambda x: torch.cat([F.hardshrink(x), F.softshrink(x)]), slack=0.1),
    Case("threshold", lambda x: F.threshold(x, 0.1, -0.5), slack=0.1),
    Case("sign", lambda x: x.sign(), slack=0.1),
    Case("prelu _prelu_kernel", lambda x: F.prelu(x, fixed(3))),
    Case("pow", lambda x: torch.cat([x**2, x**3, x**0.5, 2**x]), positive=True),
    Case("clamp", lambda x: torch.cat([x.clamp(-0.5, 0.7), x.clamp(fixed(4) - 1, fixed(4) + 1)]), slack=0.1),
    Case(
        "clamp_min clamp_max",
        lambda x: torch.cat([x.clamp_min(0.2), x.clamp_max(0.1), x.clamp_min(fixed(4))]),
    ),
    Case(
        "curve",
        lambda x: torch.cat(
            [x * x.sigmoid(), torch.where(x > 0, x, x.exp() - 1), F.tanhshrink(x), F.softsign(x)]
        ),
    ),
    Case("elu leaky_relu", lambda x: torch.cat([F.selu(x), F.rrelu(x)])),
    Case("line", lambda x: x * 3 - x + 1),
    Case(
        "add sub rsub",
        halves(
            lambda a, b: torch.add(a, b, alpha=2) - torch.sub(fixed(2), a.flip(1), alpha=3) + (1 - b.flip(2))
        ),
    ),
    Case("mul", halves(torch.mul)),
    Case("mul", lambda x: x * x.mean(-1, keepdim=True), slack=0.1),
    Case("div", halves(torch.div), positive=True),
    Case(
        "addcmul addcdiv",
        halves(lambda a, b: a.addcmul(a, b, value=2) + a.addcdiv(a, b, value=0.5)),
        positive=True,
    ),
    Case("lerp", halves(lambda a, b: a.lerp(b, 0.3))),
    Case("maximum minimum", halves(lambda a, b: torch.cat([a.maximum(b), a.minimum(b)]))),
    Case(
        "where masked_fill",
        halves(lambda a, b: torch.where(fixed(3, 1) > 0, a, b).masked_fill(fixed(2) > 0, 2)),
    ),
    Case("sum mean", lambda x: x.sum(1) + x.mean((0, 1)) + x.sum() + x.mean()),
    Case("cumsum", lambda x: x.cumsum(1)),
    Case("prod", lambda x: x.prod(1), positive=True),
    Case("var std", lambda x: torch.cat([x.var(-1), x.std(-1, correction=0)]), (2, 2, 8), slack=0.1),
    Case("var_mean", lambda x: torch.cat(torch.var_mean(x, 1))),
    Case("linalg_vector_norm", lambda x: torch.cat([x.norm(dim=-1), x.norm(p=1, dim=-1)]), slack=0.1),
    Case("amax amin", lambda x: torch.cat([x.amax(1), x.amin(1)]), slack=0.1),
    Case("max min", lambda x: x.max(1).values + x.min(), slack=0.1),
    Case("softmax _softmax", lambda x: x.softmax(1) + aten._softmax(x, -1, False), slack=0.1),
    Case("_safe_softmax", lambda x: aten._safe_softmax(x, -1) * 2, slack=0.1),
    Case("log_softmax _log_softmax", lambda x: x.log_softmax(1) + aten._log_softmax(x, -1, False)),
    Case("logsumexp", lambda x: x.logsumexp((0, 2))),
    Case("layer_norm normalise", lambda x: F.layer_norm(x, (12,), fixed(12), fixed(12)), (2, 12), slack=0.1),
    Case("rms_norm", lambda x: F.rms_norm(x, (12,), fixed(12)), (2, 12), slack=0.1),
    Case("normalise", lambda x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt(), (2, 12), slack=0.1),
    Case("group_norm", lambda x: F.group_norm(x, 2, fixed(4), fixed(4)), (2, 4, 6), slack=0.1),
    Case("instance_norm", F.instance_norm, IMAGE, slack=0.1),
    Case("_native_batch_norm_legit_no_training", lambda x: F.batch_norm(x, *STATISTICS)),
    Case(
        "_native_batch_norm_legit", lambda x: F.batch_norm(x, None, None, training=True), (4, 2, 4), slack=0.1
    ),
    Case("linear", lambda x: F.linear(x, fixed(5, 4), fixed(5))),
    Case("linear", lambda x: F.linear(x[0], x[1])),
    Case("matmul", lambda x: (fixed(2, 3) @ x @ fixed(4, 3)) @ fixed(3)),
    Case("matmul", lambda x: x[..., :2] @ x[..., 2:].mT, slack=0.1),
    Case("bmm baddbmm", lambda x: torch.baddbmm(x, x.bmm(fixed(2, 4, 2)), fixed(2, 2, 4), beta=2, alpha=3)),
    Case("mm addmm", lambda x: torch.addmm(x[0], fixed(3, 3).mm(x[1]), fixed(4, 4), beta=0.5, alpha=2)),
    Case("conv1d convolution", lambda x: F.conv1d(x, fixed(3, 2, 3), fixed(3), 2, 1), LINE),
    Case("conv1d", lambda x: F.conv1d(x, fixed(2, 1, 2), padding="same", dilation=3, groups=2), LINE),
    Case("conv2d", lambda x: F.conv2d(x, fixed(4, 1, 3, 2), fixed(4), (1, 2), (1, 0), groups=2), IMAGE),
    Case("conv2d", lambda x: F.conv2d(x, fixed(2, 2, 2, 2), dilation=2), IMAGE),
    Case("conv2d", lambda x: F.conv2d(x, fixed(3, 2, 1, 1), stride=2), IMAGE),
    Case("conv2d", lambda x: F.conv2d(x[:1], x[1:, :, :2, :2]), IMAGE, slack=0.1),
    Case("conv3d", lambda x: F.conv3d(x, fixed(1, 2, 2, 3, 3), padding=(0, 1, 0)), VOLUME),
    Case("conv_transpose1d", lambda x: F.conv_transpose1d(x, fixed(2, 1, 3), None, 2, 1, 1), LINE),
    Case(
        "conv_transpose2d",
        lambda x: F.conv_transpose2d(x, fixed(2, 1, 2, 2), fixed(2), groups=2, dilation=2),
        (2, 2, 2, 2),
    ),
    Case(
        "conv_transpose3d", lambda x: F.conv_transpose3d(x, fixed(2, 1, 2, 2, 2), stride=2), (1, 2, 1, 2, 2)
    ),
    Case("avg_pool2d", lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False), IMAGE),
    Case("avg_pool2d", lambda x: F.avg_pool1d(x, 2), LINE),
    Case("avg_pool3d", lambda x: F.avg_pool3d(x, 2, divisor_override=3), VOLUME),
    Case("adaptive_avg_pool2d", lambda x: F.adaptive_avg_pool2d(x, (3, 2)), IMAGE),
    Case("_adaptive_avg_pool2d", lambda x: aten._adaptive_avg_pool2d(x, (1, 1)), IMAGE),
    Case("adaptive_avg_pool3d", lambda x: F.adaptive_avg_pool3d(x, (1, 3, 3)), VOLUME),
    Case("_adaptive_avg_pool3d", lambda x: aten._adaptive_avg_pool3d(x, (1, 2, 2)), VOLUME),
    Case("max_pool1d", lambda x: F.max_pool1d(x, 3, 2, 1), LINE, slack=0.1),
    Case("max_pool2d", lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True), IMAGE, slack=0.12),
    Case("max_pool2d", lambda x: F.max_pool2d(x.relu(), 2, 1, dilation=2), IMAGE, slack=0.1),
    Case("max_pool3d", lambda x: F.max_pool3d(x, 2), VOLUME, slack=0.12),
    Case("adaptive_max_pool1d", lambda x: F.adaptive_max_pool1d(x, 4), LINE, slack=0.1),
    Case("adaptive_max_pool2d", lambda x: F.adaptive_max_pool2d(x, 2), IMAGE, slack=0.1),
    Case("adaptive_max_pool3d", lambda x: F.adaptive_max_pool3d(x, (2, 1, 3)), VOLUME, slack=0.12),
    Case("max_pool1d_with_indices", partial(unpooled, F.max_pool1d, F.max_unpool1d), LINE, slack=0.35),
    Case("max_pool2d_with_indices step", partial(unpooled, F.max_pool2d, F.max_unpool2d), IMAGE, slack=0.5),
    Case(
        "max_pool3d_with_indices", partial(unpooled, F.max_pool3d, F.max_unpool3d), (1, 2, 2, 2, 2), slack=0.6
    ),
    Case(
        "max_unpool2d",
        lambda x: F.max_unpool2d(x, F.max_pool2d(fixed(2, 2, 4, 4), 2, return_indices=True)[1], 2),
        (2, 2, 2, 2),
    ),
    Case(
        "max_unpool3d",
        lambda x: F.max_unpool3d(x, F.max_pool3d(fixed(*VOLUME), 2, return_indices=True)[1], 2),
        (1, 2, 1, 2, 2),
    ),
    *(
        Case(
            name,
            partial(F.interpolate, mode=mode, **options),
            (1, 2, *[3] * space) if space < 3 else (1, 1, 2, 2, 2),
        )
        for name, mode, space, options in [
            *((f"upsample_nearest{n}d", "nearest", n, {"scale_factor": 2}) for n in (1, 2, 3)),
            *((f"_upsample_nearest_exact{n}d", "nearest-exact", n, {"scale_factor": 1.7}) for n in (1, 2, 3)),
            ("upsample_linear1d", "linear", 1, {"size": 5, "align_corners": True}),
            ("upsample_bilinear2d", "bilinear", 2, {"scale_factor": 1.5}),
            ("upsample_trilinear3d", "trilinear", 3, {"size": 3}),
            ("upsample_bicubic2d", "bicubic", 2, {"size": 4, "align_corners": True}),
            ("_upsample_bilinear2d_aa", "bilinear", 2, {"size": 2, "antialias": True}),
            ("_upsample_bicubic2d_aa", "bicubic", 2, {"size": 2, "antialias": True}),
            ("adaptive_avg_pool2d", "area", 2, {"size": 2}),
        ]
    ),
    Case("grid_sampler", lambda x: F.grid_sample(x, GRID, align_corners=False), IMAGE),
    Case("grid_sampler_2d", lambda x: aten.grid_sampler_2d(x, GRID, 1, 1, True), IMAGE),
    Case("grid_sampler_3d", lambda x: aten.grid_sampler_3d(x, fixed(1, 2, 1, 2, 3), 0, 0, False), VOLUME),
    Case("pad", lambda x: F.pad(x, [1, -1, 0, 1], value=2.0)),
    *(Case("pad", partial(F.pad, pad=[2, 1], mode=mode)) for mode in ("reflect", "replicate", "circular")),
    Case("constant_pad_nd", lambda x: aten.constant_pad_nd(x, [1, 0], 1.0)),
    *(
        Case(
            f"{kind}_pad{n}d",
            lambda x, name=f"{kind}_pad{n}d", n=n: getattr(aten, name)(x, [1, 0] * n),
            (1, 2, *[2] * n),
        )
        for kind in ("reflection", "replication")
        for n in (1, 2, 3)
    ),
    Case("view permute transpose", lambda x: x.view(6, 4).transpose(0, 1).reshape(2, 2, 6).permute(2, 0, 1)),
    Case("_unsafe_view", lambda x: aten._unsafe_view(x, [4, 6]) * 2),
    Case("squeeze unsqueeze expand", lambda x: x[:, :1].squeeze(1).unsqueeze(0).expand(2, -1, -1) * 2),
    Case("select slice", lambda x: x[1, :, 1::2]),
    Case("repeat", lambda x: x[:, 0].repeat(2, 1, 2)),
    Case("flip roll", lambda x: x.flip(0, 2).roll(1, 1).roll(5)),
    Case("diagonal", lambda x: x.diagonal(1, 1, 2)),
    Case("unfold", lambda x: x.unfold(2, 2, 1)),
    Case("im2col col2im", lambda x: F.fold(F.unfold(x, 2), (3, 3), 2), (1, 2, 3, 3)),
    Case(
        "pixel_shuffle pixel_unshuffle", lambda x: F.pixel_shuffle(F.pixel_unshuffle(x, 2).flip(1), 2), IMAGE
    ),
    Case(
        "cat stack",
        lambda x: torch.stack([torch.cat([x[:, 0], fixed(2, 1)], 1), torch.cat([x[:, 1], x[:, 0, :1]], 1)]),
    ),
    Case("split split_with_sizes unbind", lambda x: x.split(3, 2)[0].split([1, 2], 1)[1].unbind(1)[0]),
    Case("unsafe_split", lambda x: aten.unsafe_split(x, 2, 2)[1]),
    Case("select_scatter slice_scatter copy", written),
    Case("", lambda x: x.float().flip(0).double()),
    Case("detach", lambda x: x.detach() * 2, oracle=lambda x: x * 2),
    Case("index", lambda x: x[:, index(0, 2, 2), index(1, 3, 3)]),
    Case("_unsafe_index", lambda x: aten._unsafe_index(x, [None, index(1, 1)])),
    Case("gather", lambda x: x[torch.arange(x.shape[0]), index(2, -3)]),
    Case("gather", lambda x: x.gather(2, index(0, 0, 3).expand(2, 3, 3))),
    Case("index_select embedding", lambda x: F.embedding(index(0, 1, 1), x.index_select(1, index(2, 2))[0])),
    Case("index_add", lambda x: x.index_add(1, index(0, 0, 2), x.flip(2), alpha=2)),
    Case("index_put scatter", partial(put, accumulate=False)),
    Case("index_put scatter_add", partial(put, accumulate=True)),
    Case("scatter", lambda x: x.scatter(2, index(1).expand(2, 3, 1), 2.0)),
    Case(
        "scatter_reduce",
        lambda x: fixed(2, 2, 4).scatter_reduce(1, GROUPS, x, "mean"),
    ),
    Case(
        "scaled_dot_product_attention", partial(attention, is_causal=True, scale=0.3), (1, 2, 3, 4), slack=0.1
    ),
    Case(
        "scaled_dot_product_attention",
        partial(attention, attn_mask=fixed(3, 3) > -0.3),
        (1, 2, 3, 4),
        slack=0.12,
    ),
    Case(
        "scaled_dot_product_attention",
        partial(attention, attn_mask=fixed(3, 3), enable_gqa=True),
        (1, 2, 3, 4),
        slack=0.12,
    ),
    Case("lstm", partial(recurrent, torch.lstm, 4, bidirectional=True), slack=0.15),
    Case("gru", partial(recurrent, torch.gru, 3), slack=0.15),
    Case("rnn_tanh", partial(recurrent, torch.rnn_tanh, 1), slack=0.15),
    Case("rnn_relu", partial(recurrent, torch.rnn_relu, 1), slack=0.15),
    *(
        Case(f"{name}_cell", partial(cell, getattr(torch, f"{name}_cell"), gates), slack=0.15)
        for name, gates in (("lstm", 4), ("gru", 3), ("rnn_tanh", 1), ("rnn_relu", 1))
    ),
    Case(
        "scatter_reduce group_max", lambda x: fixed(2, 2, 4).scatter_reduce(1, GROUPS, x, "amax"), slack=0.1
    ),
    Case("index_reduce", lambda x: fixed(2, 3, 4).index_reduce(1, index(0, 0, 1), x, "amin"), slack=0.1),
    Case("segment_reduce", lambda x: torch.segment_reduce(x[0], "max", lengths=index(1, 2)), slack=0.1),
    Case("aminmax std_mean", lambda x: sum((*x.aminmax(dim=1), *torch.std_mean(x, 1))), slack=0.15),
    Case("ranked common_part", lambda x: x.sort(1).values[..., :2] + x.topk(2).values, slack=0.15),
    Case("median", lambda x: x.median() + x.kthvalue(2).values, slack=0.15),
    Case("cummax cummin", lambda x: torch.cat([x.cummax(1).values, x.cummin(2).values]), slack=0.1),
    Case("addbmm", lambda x: fixed(3, 2).addbmm(x, fixed(2, 4, 2), beta=2, alpha=3)),
    Case("squared_length taxicab_length", lambda x: x.square().sum(-1) + x.abs().mean(-1), slack=0.1),
    Case("inner radial_factor", halves(partial(F.cosine_similarity, dim=-1)), (2, 12), slack=0.15),
    Case("cosines", lambda x: F.normalize(x[0]) @ F.normalize(x[1]).T, (2, 2, 6), slack=0.15),
    Case("cdist", lambda x: torch.cdist(x[0], x[1]), slack=0.1),
    Case("pdist", lambda x: F.pdist(x[0]), slack=0.1),
    Case("ratio", lambda x: x / x.sum(-1, keepdim=True), positive=True),
    Case("group_softmax", shares_within_groups, slack=0.12),
    # No rule: autodiff.
    Case("", lambda x: x.cumprod(-1), positive=True, slack=0.15),
    Case("", halves(torch.atan2), positive=True, slack=0.15),
]

# Capture removes these before any rule is looked up, or they are noise, which `test_noise.py` covers.
ELSEWHERE = (
    "_to_copy alias clone contiguous positive lift_fresh_copy reshape batch_norm "
    "drop dropped_max gaussian uniform sparse_product"
)
