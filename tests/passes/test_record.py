"""The trace of a user's own rule, which may do what the library's rules never do."""

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

import avp_fx
from avp_fx.rules.step import aligned, linear
from tests.oracles import Function


def differenced(d):
    y = d.clone()
    y[..., 1:] -= d[..., :-1]
    return y


def placed(d):
    first, second = torch.zeros_like(d), torch.zeros_like(d)
    first[..., 0], second[..., 2] = d[..., 1], d[..., 3]
    return first + 2 * second


@pytest.mark.parametrize("push", [differenced, placed])
def test_a_push_may_write_through_a_view(push):
    def function(x: Tensor) -> Tensor:
        return push(x)

    op, matrix = (
        torch.library.custom_op(f"avp_fx_tests::{push.__name__}", function, mutates_args=()),
        push(torch.eye(6)),
    )
    op.register_fake(torch.empty_like)
    avp_fx.register_rule(
        op, rule=lambda x: linear([x], [aligned(x, mixed=[-1])], push, lambda v: v @ matrix.square())
    )
    x, twice = torch.randn(4, 6), matrix @ matrix
    result = avp_fx.transform(Function(lambda _, x: op(op(F.dropout(x, 0.2)))), verify=False)(x)
    torch.testing.assert_close((result.mean, result.var), (x @ twice, x.square() / 4 @ twice.square()))
