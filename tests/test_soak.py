"""With default settings, no model gets a deviation that is far out, and few are refused."""

import pytest
import torch

import avp_fx
from tests.oracles import tiled
from tests.soak import drawn

MODELS = 200


def outcome(seed):
    """The ratio of deviations, the mean's error, and whether the plan was replaced; None if refused."""
    model, x = drawn(seed)
    truth, net = tiled(model, x, count=2000, at_once=250), avp_fx.transform(model)
    try:
        with torch.no_grad():
            found = net(x)
    except avp_fx.AvpError:
        return None
    scale, replaced = truth.std(0).norm(), any("stronger" in note for note in net.plan.notes)
    return float(found.std.norm() / scale), float((found.mean - truth.mean(0)).norm() / scale), replaced


@pytest.mark.slow
def test_random_trained_models():
    outcomes = {seed: outcome(seed) for seed in range(MODELS)}
    answered = {seed: found for seed, found in outcomes.items() if found}
    ratios, shifts, replaced = torch.tensor(list(answered.values())).T
    factors, shares = ratios.maximum(1 / ratios), torch.tensor([0.5, 0.9, 1.0])
    print(f"\nrefused: {sorted(outcomes.keys() - answered.keys())}; plans replaced: {replaced.sum():.0f}")
    print(f"median, 90 %, worst: deviation {factors.quantile(shares)}, mean {shifts.quantile(shares)}")
    assert {seed: found for seed, found in answered.items() if not 1 / 1.5 <= found[0] <= 1.5} == {}
    assert len(answered) >= 0.97 * MODELS
