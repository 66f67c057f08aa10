"""A model whose repeated blocks are exported once is held against the same model exported whole."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import avp_fx
from avp_fx.passes.capture import export
from tests.oracles import Function, assert_agrees, tiled


class Block(nn.Module):
    """Linear in its input, so that the result is exact."""

    def __init__(self, p=0.2, scale=0.5, then=lambda self, x, y: x + y):
        super().__init__()
        self.first, self.drop, self.second = nn.Linear(4, 4), nn.Dropout(p), nn.Linear(4, 4)
        self.scale, self.then = scale, then

    def forward(self, x):
        y = self.second(self.drop(self.first(x) * self.scale).flip(-1) + 1).roll(1, -1)
        return self.then(self, x, (y.reshape(len(x), 2, 2).mT.flatten(1) - 1) / 2)


def stack(*special, **settings):
    return nn.Sequential(*(Block(**settings) for _ in range(4)), *special)


def keeping(self, x, y):
    self.kept = y * 2
    return x + y


def with_kept(self, x):
    return self.blocks(x) + self.blocks[2].kept


class Stepped(Block):
    def forward(self, x, table, step):
        return super().forward(x + table[step])


def with_steps(self, x):
    for place, block in enumerate(self.blocks):
        x = block(x, self.table, torch.tensor(place))
    return x


def stepped():
    return Function(with_steps, blocks=nn.ModuleList(Stepped() for _ in range(4)), table=torch.randn(4, 4))


def hooked():
    model = stack()
    model[2].drop.register_forward_hook(lambda module, args, output: output * 3)
    return model


def tied():
    model = stack()
    model[3].second.weight = model[0].first.weight
    return model


# With whether the blocks can stand for each other.
MODELS = {
    "alike": (stack, True),
    "one module many times": (lambda: nn.Sequential(*[Block()] * 4), True),
    "another rate": (lambda: stack(Block(p=0.5)), True),
    "another constant": (lambda: stack(Block(scale=2.0)), True),
    "a hook on one": (hooked, None),
    "a tied weight": (tied, True),
    "writes to its input": (lambda: stack(then=lambda self, x, y: x.add_(y)), False),
    "writes to its own tensor": (lambda: stack(then=lambda self, x, y: y.add_(x)), True),
    "reads a number from a tensor": (stepped, False),
    "keeps a tensor": (lambda: Function(with_kept, blocks=stack(then=keeping)), False),
}


@pytest.fixture
def spliced(monkeypatch):
    """Holds an item for each export whose repeats were filled in."""
    done, splice = [], export.splice
    monkeypatch.setattr(export, "splice", lambda graph: done.append(splice(graph)))
    return done


@pytest.mark.parametrize("name", MODELS)
def test_repeats_give_the_models_own_moments(name, spliced):
    (build, can_stand), x = MODELS[name], torch.randn(3, 4)
    model = build()
    with torch.no_grad():
        result = avp_fx.transform(model, verify=False)(x.clone())
    assert_agrees(result, tiled(model, x))
    assert can_stand in (None, bool(spliced))


def test_a_block_that_branches_on_its_batch_is_captured_again():
    def last(self, x, y):
        return x + y if x.shape[0] < self.most else x - y

    model = stack(then=last)
    for block, most in zip(model, (100, 100, 5, 100), strict=True):
        block.most = most
    net = avp_fx.transform(model, verify=False)
    for rows in (3, 6):
        x = torch.randn(rows, 4)
        wanted = model.eval()(x)
        torch.testing.assert_close(net(x).mean, wanted)


def test_an_encoder_keeps_its_sites_its_numbers_and_its_gradients(spliced, monkeypatch):
    layers = [nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in range(3)]
    model, x = nn.Sequential(*layers), torch.randn(2, 5, 8)

    def outcome():
        net = avp_fx.transform(model, verify=False)
        result = net(x)
        gradients = torch.autograd.grad(result.var.sum(), [layer.linear1.weight for layer in layers])
        return [site.name for site in net.plan.sites], result.mean, result.var, gradients

    sites, *once = outcome()
    assert spliced
    monkeypatch.setattr(export, "repeated_modules", lambda *_: {})
    whole_sites, *whole = outcome()
    assert sites == whole_sites and "2.dropout1" in sites
    torch.testing.assert_close(once, whole)


def test_only_a_model_that_writes_to_a_tensor_is_functionalised(monkeypatch):
    calls, real = [], torch.export.ExportedProgram.run_decompositions
    monkeypatch.setattr(
        torch.export.ExportedProgram, "run_decompositions", lambda *args: calls.append(1) or real(*args)
    )

    def viewing(self, x):
        return F.dropout(x, 0.3).mT.reshape(-1, 6).contiguous().to(torch.float32).chunk(2, 1)[1].flatten(1)

    def writing(self, x):
        y = F.dropout(x, 0.3)
        y.mT[:, 0].mul_(3)
        return y

    x = torch.randn(4, 2, 3)
    for count, model in enumerate(map(Function, (viewing, writing))):
        assert_agrees(avp_fx.transform(model, verify=False)(x), tiled(model, x))
        assert len(calls) == count
