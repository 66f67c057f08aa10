"""Trained models with a batch of inputs: from scikit-learn's data, rendered scenes and the model hub."""

import re
from functools import partial
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from sklearn import datasets

from benchmarks import networks, scenes
from benchmarks.training import trained


def on_digits(name, build, shape, steps=600):
    images, labels = datasets.load_digits(return_X_y=True)
    x, y = (torch.tensor(images, dtype=torch.float32) / 8 - 1).reshape(-1, *shape), torch.tensor(labels)
    return trained(name, build(), x[:1400], y[:1400], F.cross_entropy, steps), (x[-64:],)


def regression():
    features, target = (
        torch.tensor(part, dtype=torch.float32)
        for part in datasets.make_friedman1(4256, noise=0.5, random_state=0)
    )
    x, y = (features - 0.5) * 3.5, (target[:, None] - 14) / 5
    return trained("mlp", networks.mlp(10, 200, 3, 1, 0.1), x[256:], y[256:], F.mse_loss, 1500), (x[:256],)


def segmentation(name, **rates):
    x, y, _ = scenes.render(402)
    return trained(
        name, networks.UNet(scenes.CLASSES, **rates), x[2:], y[2:], F.cross_entropy, 300, batch=8, rate=1e-2
    ), (x[:2],)


def from_hub(auto, name, count, start=0):
    import transformers

    sentences = re.findall(r"[A-Z][a-z]+(?: [A-Za-z,]+){7,11}\.", " ".join(" ".join(topics.values()).split()))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(
        list(dict.fromkeys(sentences))[start : start + count], padding=True, return_tensors="pt"
    )
    return Logits(getattr(transformers, auto).from_pretrained(name)).eval(), (
        batch.input_ids,
        batch.attention_mask,
    )


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        output = self.model(input_ids=ids, attention_mask=mask)
        return output.logits if "logits" in output else output.last_hidden_state


LOCAL = {
    "mlp": regression,
    "cnn": partial(on_digits, "cnn", partial(networks.cnn, 8), (1, 8, 8)),
    "gated": partial(on_digits, "gated", networks.Gated, (64,)),
    "lstm": partial(on_digits, "lstm", networks.Recurrent, (8, 8), steps=1000),
    "encoder": partial(on_digits, "encoder", networks.Encoder, (8, 8)),
    "unet": partial(segmentation, "unet"),
    "unet_head": partial(segmentation, "unet_head", central=0.0, last=0.3),
}
HUB = {
    "sentiment": partial(
        from_hub,
        "AutoModelForSequenceClassification",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        8,
    ),
    "ner": partial(from_hub, "AutoModelForTokenClassification", "dslim/bert-base-NER", 4),
    "embeddings": partial(from_hub, "AutoModel", "sentence-transformers/all-MiniLM-L6-v2", 8),
    "gpt2": partial(from_hub, "AutoModelForCausalLM", "distilbert/distilgpt2", 2),
}


# For the libraries that propagate input noise alone.
WITHOUT_DROPOUT = {
    "noisy_mlp": partial(on_digits, "noisy_mlp", networks.plain_mlp, (64,)),
    "noisy_cnn": partial(on_digits, "noisy_cnn", networks.plain_cnn, (1, 8, 8)),
}
ALL = LOCAL | HUB | WITHOUT_DROPOUT


def load(name, device="cpu"):
    torch.manual_seed(0)
    model, inputs = ALL[name]()
    return model.to(device), tuple(x.to(device) for x in inputs)


def unseen(name, device="cpu"):
    """Inputs to tune on: 32 rows that `load` does not give."""
    inputs = (
        scenes.render(32, seed=1)[:1] if name == "unet" else from_hub(*HUB[name].args[:2], 32, start=8)[1]
    )
    return tuple(x.to(device) for x in inputs)
