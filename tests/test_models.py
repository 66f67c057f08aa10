"""Real model definitions, small and briefly trained, against sampling. `-m slow` runs the rest of them."""

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers as hf
from monai.networks.nets import UNet
from torch import nn

import avp_fx
from tests.oracles import Function, assert_close_on_average, noisy, repeated, score, tiled, trained

pytestmark = pytest.mark.filterwarnings("ignore")
vision = torchvision.models


def calibrated(model, *shape):
    """With BatchNorm statistics that fit, or an untrained network's signal would die out."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(16, *shape))
    return model, (torch.randn(2, *shape),)


def segmenter(head):
    body = nn.Sequential(
        nn.Conv2d(3, 32, 3, 4), nn.ReLU(), nn.Dropout(0.5), nn.Conv2d(32, 32, 3, 1, 1), nn.ReLU()
    )
    backbone = Function(lambda self, x: {"out": self.body(x)}, body=body)
    return calibrated(vision.segmentation.FCN(backbone, head(32, 4)), 3, 24, 24)


def googlenet():
    model = vision.googlenet(num_classes=10, init_weights=False)
    return calibrated(model, 3, 64, 64)


def efficientnet():
    blocks = [vision.efficientnet.MBConvConfig(*row) for row in ((1, 3, 1, 16, 16, 2), (4, 3, 2, 16, 24, 3))]
    return calibrated(vision.EfficientNet(blocks, 0.2, num_classes=10, last_channel=64), 3, 16, 16)


def convnext():
    blocks = [vision.convnext.CNBlockConfig(16, 32, 2), vision.convnext.CNBlockConfig(32, None, 2)]
    return calibrated(vision.ConvNeXt(blocks, 0.3, layer_scale=1.0, num_classes=10), 3, 16, 16)


def text(auto, config, **extra):
    ids = torch.randint(3, 50, (2, 7))
    mask = (torch.arange(7) < torch.tensor([[7], [5]])).long()
    return auto.from_config(config), (ids, mask, *extra.values())


SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 64,
    "initializer_range": 0.15,
}
GPT2 = {
    "vocab_size": 50,
    "n_embd": 32,
    "n_layer": 2,
    "n_head": 4,
    "initializer_range": 0.15,
    "pad_token_id": 0,
}


def keyword_model(model, *names):
    return Function(lambda self, *inputs: self.inner(**dict(zip(names, inputs, strict=True))), inner=model)


def gpt2(auto):
    model, inputs = text(auto, hf.GPT2Config(**GPT2))
    return keyword_model(model, "input_ids", "attention_mask"), inputs


def t5():
    config = hf.T5Config(
        vocab_size=50, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4, feed_forward_proj="gated-gelu"
    )
    return text(hf.AutoModelForSeq2SeqLM, config, decoder_input_ids=torch.randint(3, 50, (2, 4)))


def wav2vec2():
    convolutions = {
        "conv_dim": (16, 16),
        "conv_stride": (4, 4),
        "conv_kernel": (8, 4),
        "num_conv_pos_embeddings": 8,
        "num_conv_pos_embedding_groups": 2,
    }
    return hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**SIZES, **convolutions)), (torch.randn(2, 160),)


def tcn():
    def forward(self, x):
        for layer in self.layers:
            x = (x + F.dropout1d(layer(x)[..., : x.shape[-1]].relu(), 0.2, self.training)).relu()
        return self.head(x)

    layers = nn.ModuleList(
        nn.utils.weight_norm(nn.Conv1d(24, 24, 3, padding=2 * d, dilation=d)) for d in (1, 2, 4)
    )
    with torch.no_grad():
        for layer in layers:
            layer(torch.zeros(1, 24, 1))
    return Function(forward, layers=layers, head=nn.Conv1d(24, 2, 3)), (torch.randn(2, 24, 20),)


def recurrent(kind, pick, **options):
    rnn = kind(8, 24, 2, batch_first=True, dropout=0.3, **options)
    head = nn.Linear(24 * (1 + rnn.bidirectional), 2)
    return Function(lambda self, x: self.head(pick(self.rnn(x)[0])), rnn=rnn, head=head), (
        torch.randn(4, 6, 8),
    )


def cells():
    def forward(self, x):
        state = None
        for step in x.unbind(1):
            state = self.cell(self.drop(step), state)
        return self.drop(state[0])

    return Function(forward, cell=nn.LSTMCell(16, 24), drop=nn.Dropout(0.2)), (torch.randn(4, 5, 16),)


def groups_3d():
    layers = [
        nn.Conv3d(1, 8, 3, padding=1),
        nn.Dropout3d(0.1),
        nn.Conv3d(8, 8, 3, padding=1),
        nn.GroupNorm(2, 8),
        nn.SiLU(),
        nn.Dropout(0.2),
    ]
    return nn.Sequential(*layers, nn.ConvTranspose3d(8, 2, 2, 2)), (torch.randn(2, 1, 6, 6, 6),)


def segnet():
    def forward(self, x):
        x = F.max_pool2d(self.drop(x.relu()), 2)
        x, winners = F.max_pool2d(self.down(x).relu(), 2, return_indices=True)
        return self.head(self.up(F.max_unpool2d(self.drop(self.middle(x).relu()), winners, 2)).relu())

    layers = {name: nn.Conv2d(16, 16, 3, padding=1) for name in ("down", "middle", "up")}
    return Function(forward, drop=nn.Dropout(0.2), head=nn.Conv2d(16, 2, 3), **layers), (
        torch.randn(2, 16, 12, 12),
    )


def whole_transformer():
    model = nn.Transformer(32, 4, 1, 1, 64, batch_first=True)
    causal = Function(
        lambda self, a, b: self.inner(
            a, b, tgt_mask=self.inner.generate_square_subsequent_mask(4), tgt_is_causal=True
        ),
        inner=model,
    )
    return causal, (torch.randn(2, 6, 32), torch.randn(2, 4, 32))


# Each with its largest error, in deviations. A sketched output has more than a swept one.
QUICK = {
    "efficientnet": (efficientnet, 0.05),
    "fcn": (lambda: segmenter(vision.segmentation.fcn.FCNHead), 0.17),
    "bert": (lambda: text(hf.AutoModelForTokenClassification, hf.BertConfig(**SIZES, num_labels=5)), 0.16),
    "gpt2": (lambda: gpt2(hf.AutoModelForCausalLM), 0.19),
    "monai": (
        lambda: calibrated(UNet(2, 1, 3, (8, 16, 32), (2, 2), num_res_units=1, dropout=0.1), 1, 16, 16),
        0.16,
    ),
    "tcn": (tcn, 0.08),
    "lstm": (lambda: recurrent(nn.LSTM, lambda y: y[:, -1]), 0.06),
    "segnet": (segnet, 0.24),
}
SLOW = {
    "vgg": lambda: calibrated(vision.VGG(vision.vgg.make_layers([8, "M", 512], True), 10), 3, 14, 14),
    "mobilenet": lambda: calibrated(vision.mobilenet_v3_small(num_classes=10), 3, 32, 32),
    "convnext": convnext,
    "googlenet": googlenet,
    "deeplab": lambda: segmenter(vision.segmentation.deeplabv3.DeepLabHead),
    "timm vit": lambda: calibrated(
        timm.models.VisionTransformer(
            16,
            4,
            num_classes=10,
            embed_dim=32,
            depth=2,
            num_heads=4,
            drop_rate=0.1,
            attn_drop_rate=0.1,
            proj_drop_rate=0.1,
            drop_path_rate=0.2,
        ),
        3,
        16,
        16,
    ),
    "timm swin": lambda: calibrated(
        timm.models.SwinTransformer(
            16,
            2,
            num_classes=10,
            embed_dim=16,
            depths=(2, 1),
            num_heads=(2, 4),
            window_size=4,
            attn_drop_rate=0.1,
            proj_drop_rate=0.1,
            drop_path_rate=0.2,
        ),
        3,
        16,
        16,
    ),
    "distilbert": lambda: text(
        hf.AutoModelForSequenceClassification,
        hf.DistilBertConfig(
            vocab_size=50, n_layers=2, n_heads=4, dim=32, hidden_dim=64, initializer_range=0.15
        ),
    ),
    "gpt2 classifier": lambda: gpt2(hf.AutoModelForSequenceClassification),
    "t5": t5,
    "vit": lambda: calibrated(
        hf.ViTForImageClassification(
            hf.ViTConfig(
                **SIZES,
                image_size=16,
                patch_size=4,
                hidden_dropout_prob=0.1,
                attention_probs_dropout_prob=0.1,
                num_labels=10,
            )
        ),
        3,
        16,
        16,
    ),
    "wav2vec2": wav2vec2,
    "llama": lambda: text(
        hf.AutoModelForCausalLM, hf.LlamaConfig(**SIZES, num_key_value_heads=2, attention_dropout=0.1)
    ),
    "nn.Transformer": whole_transformer,
    "gru": lambda: recurrent(nn.GRU, lambda y: y, bidirectional=True),
    "rnn": lambda: recurrent(nn.RNN, lambda y: y.mean(1)),
    "cells": cells,
    "3-d": groups_3d,
}


def more_rows(x, count):
    """Like those of `x`. A row's entries have a part in common, as a signal's or an image's do."""
    if x.is_floating_point():
        common = torch.randn(count, x.shape[1], *[1] * (x.ndim - 2))
        return 0.6 * torch.randn(count, *x.shape[1:]) + 0.8 * common
    return x[torch.arange(count) % len(x)] if x.max() <= 1 else torch.randint(3, 50, (count, *x.shape[1:]))


def main_output(output):
    if isinstance(output, torch.Tensor | avp_fx.Moments):
        return output
    return output["out" if "out" in output else "logits"]


def only_dropout(model):
    """Train mode also switches on auxiliary heads, LayerDrop and SpecAugment, which are not dropout."""
    if isinstance(model, vision.GoogLeNet):
        model.aux_logits, model.aux1, model.aux2 = False, None, None
    if isinstance(model, hf.Wav2Vec2ForCTC):
        model.config.layerdrop, model.config.apply_spec_augment = 0.0, False
    return model


def trained_and_sampled(build, steps=80):
    model, inputs = build()
    model = trained(only_dropout(model), [more_rows(x, 48) for x in inputs], main_output, steps)
    inputs = [more_rows(x, 4) for x in inputs]
    return model, inputs, tiled(model, *inputs, count=2000, pick=main_output, at_once=200)


@torch.no_grad()
def scored(model, inputs, samples, **options):
    return score(main_output(avp_fx.transform(model, **options)(*inputs)), samples)


TOO_LONG_FOR_CI = "efficientnet", "monai", "gpt2"


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in TOO_LONG_FOR_CI)) for x in QUICK]
)
def test_a_trained_model_meets_a_bar_that_the_diagonal_misses(name):
    """The bars include the error of the 2,000 samples, which is 0.022 deviations."""
    build, error = QUICK[name]
    case = trained_and_sampled(build)
    found, diagonal = scored(*case), scored(*case, cov="diag")
    assert max(found.mean_err, found.std_err) <= error and abs(found.bias - 1) <= 0.1, found
    assert diagonal.std_err > error, diagonal


@pytest.mark.slow
@pytest.mark.parametrize("name", SLOW)
def test_a_larger_model_agrees_with_sampling(name):
    found = scored(*trained_and_sampled(SLOW[name], steps=4 if name in ("vgg", "googlenet") else 80))
    assert max(found.mean_err, found.std_err) <= 0.28 and abs(found.bias - 1) <= 0.13, found


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_and_length_need_no_new_capture(side):
    model, ids = (
        hf.GPT2LMHeadModel(hf.GPT2Config(**GPT2 | {"n_layer": 1})).eval(),
        torch.randint(3, 50, (2, 6)),
    )
    net, pad = avp_fx.transform(model), [3, 0] if side == "left" else [0, 3]

    def call(ids, mask):
        with torch.no_grad():
            return net(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp_min(0))

    plain = call(ids, torch.ones_like(ids))
    plan = net.plan
    padded = call(F.pad(ids, pad), F.pad(torch.ones_like(ids), pad))
    assert net.plan is plan and isinstance(padded, hf.modeling_outputs.CausalLMOutputWithCrossAttentions)
    samples = tiled(model, ids, count=1000, pick=main_output)
    alone, among = score(plain.logits, samples), score(padded.logits[:, pad[0] : pad[0] + 6], samples)
    assert among.std_err < 1.3 * alone.std_err and among.mean_err < 1.3 * alone.mean_err


EDGES = torch.stack([torch.arange(90) % 30, (torch.arange(90) * 7 + torch.arange(90) // 30) % 30])
ADJACENCY = torch.sparse_coo_tensor(EDGES, torch.full((90,), 0.4), (30, 30), check_invariants=True)
NEIGHBOURS = {
    "coo": lambda a, x: torch.sparse.mm(a, x),
    "csr": lambda a, x: a @ x,
    "index_add": lambda a, x: torch.zeros_like(x).index_add_(0, EDGES[0], x[EDGES[1]] * 0.4),
    "scatter_add": lambda a, x: x.new_zeros(x.shape).scatter_add_(
        0, EDGES[0, :, None].expand(-1, x.shape[1]), x[EDGES[1]] * 0.4
    ),
}


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("name", NEIGHBOURS)
def test_a_graph_convolution_keeps_the_correlation_between_nodes(name, pooled):
    def forward(self, x, adjacency):
        for layer in self.layers:
            x = NEIGHBOURS[name](adjacency, layer(F.dropout(x, 0.3, self.training))).relu()
        return x.mean(0) if pooled else x

    model = Function(forward, layers=nn.ModuleList([nn.Linear(24, 24), nn.Linear(24, 24), nn.Linear(24, 6)]))
    x, adjacency, sampler = (
        torch.randn(30, 24),
        ADJACENCY.to_sparse_csr() if name == "csr" else ADJACENCY,
        noisy(model),
    )
    samples = repeated(lambda: sampler(x, adjacency), 2000)
    assert_close_on_average(avp_fx.transform(model.eval())(x, adjacency), samples, error=0.15, bias=0.1)
    assert_close_on_average(avp_fx.monte_carlo(model, 1000)(x, adjacency), samples, error=0.02, bias=0.02)
