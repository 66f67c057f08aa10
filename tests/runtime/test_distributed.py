"""Two gloo ranks on loopback, and Lightning."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import avp_fx
from tests.oracles import mlp

pytestmark = pytest.mark.cpu
ROOT = Path(__file__).parents[2]


def on_two_ranks(script):
    with socket.socket() as spare:
        spare.bind(("127.0.0.1", 0))
        port = spare.getsockname()[1]
    launch = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    loopback = {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, *launch, script],
        env=os.environ | loopback,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_sharded_example_scores_every_row():
    assert "Scored 1797 digits on 2 processes" in on_two_ranks(ROOT / "examples" / "sharded_scoring.py")


@pytest.mark.slow
def test_ddp_inside_and_outside():
    assert on_two_ranks(__file__).count("agrees") == 2


def one_rank():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, x, y = mlp(4, 16, 16, 2).double(), torch.randn(8, 4).double(), torch.randn(8, 2).double()
    net, own = avp_fx.transform(model), slice(dist.get_rank(), None, 2)
    whole = torch.autograd.grad(net(x).log_prob(y).mean(), list(model.parameters()))
    shared = DistributedDataParallel(net)
    for _ in range(2):
        model.zero_grad()
        shared(x[own]).log_prob(y[own]).mean().backward()
        torch.testing.assert_close([p.grad for p in model.parameters()], list(whole))
    torch.testing.assert_close(avp_fx.transform(DistributedDataParallel(model))(x).var, net(x).var)
    print("agrees")
    dist.destroy_process_group()


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = mlp(4, 16, 16, 2)

    def forward(self, x):
        return self.body(x)

    def training_step(self, batch):
        return (self(batch[0]) - batch[1]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def test_a_lightning_module_is_followed_through_its_training():
    model, x = Regressor(), torch.randn(8, 4)
    net = avp_fx.transform(model)
    before = net(x).var
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet).fit(
        model, DataLoader(TensorDataset(x, x[:, :2]), 8)
    )
    assert not torch.allclose(net(x).var, before)
    torch.testing.assert_close(net(x).var, avp_fx.transform(model.body)(x).var)


if __name__ == "__main__":
    one_rank()
