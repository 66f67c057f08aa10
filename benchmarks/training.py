"""Trains a model once, and keeps its weights, so that every script can be stopped and run again."""

from pathlib import Path

import torch
from tqdm import trange

RESULTS = Path(__file__).parent / "results"


def cached(name, compute):
    path = RESULTS / "cache" / f"{name}.pt"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(compute(), path.with_suffix(".part"))
        path.with_suffix(".part").rename(path)
    return torch.load(path, "cpu")


def trained(name, model, x, y, loss, steps, batch=64, rate=3e-3):
    @torch.enable_grad()
    def fit():
        optimiser = torch.optim.AdamW(model.train().parameters(), rate)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps)
        for _ in trange(steps, desc=f"Training {name}", leave=False):
            rows = torch.randint(len(x), (batch,))
            optimiser.zero_grad()
            loss(model(x[rows]), y[rows]).backward()
            optimiser.step()
            schedule.step()
        return model.state_dict()

    model.load_state_dict(cached(f"{name}-{steps}", fit))
    return model.eval()
