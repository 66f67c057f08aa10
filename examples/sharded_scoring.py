"""Scores a data set in shards, one for each process.

torchrun --nproc-per-node 2 examples/sharded_scoring.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import avp_fx

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
images, labels = load_digits(return_X_y=True)
# Unlike DistributedSampler, this repeats no row to even out the shards.
x = (torch.tensor(images, dtype=torch.float32) / 16).tensor_split(ranks)[rank]
y = torch.tensor(labels).tensor_split(ranks)[rank]

torch.manual_seed(0)
net = avp_fx.transform(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Dropout(0.3), nn.Linear(64, 10)))
shared, optimiser = DistributedDataParallel(net), torch.optim.Adam(net.parameters(), 1e-2)
for rows in torch.randint(len(x), (100, 32)):
    optimiser.zero_grad()
    F.nll_loss(shared(x[rows]).probs().log(), y[rows]).backward()
    optimiser.step()

scores = avp_fx.predict(
    net, DataLoader(x, 256), reduce=lambda out: out.mutual_information(), progress=rank == 0
)
shards = [None] * ranks
dist.all_gather_object(shards, scores)
if rank == 0:
    scores = torch.cat(shards)
    print(f"Scored {len(scores)} digits on {ranks} processes. Least sure: {scores.topk(5).indices.tolist()}")
dist.destroy_process_group()
