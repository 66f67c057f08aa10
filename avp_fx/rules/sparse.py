"""Products with a fixed sparse matrix, as in a graph convolution."""

from typing import Any

import torch
from torch import Tensor

from avp_fx.rules.registry import rule
from avp_fx.rules.step import Random, Step, aligned, linear, require_fixed


@torch.library.custom_op("avp_fx::sparse_product", mutates_args=())
def sparse_product(matrix: Tensor, x: Tensor, squared: bool, transposed: bool) -> Tensor:
    """`matrix`, or its transpose, or that with each entry squared, times (..., n, features)."""
    matrix = matrix.detach().to_sparse_coo().coalesce().to(x.dtype)
    matrix = matrix * matrix if squared else matrix
    stacked = x.movedim(-2, 0)
    product = torch.sparse.mm(matrix.t() if transposed else matrix, stacked.flatten(1))
    return product.unflatten(1, stacked.shape[1:]).movedim(0, -2).contiguous()


@sparse_product.register_fake
def _shape(matrix: Tensor, x: Tensor, squared: bool, transposed: bool) -> Tensor:
    return x.new_empty(*x.shape[:-2], matrix.shape[transposed], x.shape[-1])


@sparse_product.register_vmap
def _batched(_: Any, axes: Any, matrix: Tensor, x: Tensor, *flags: bool) -> tuple[Tensor, int]:
    return sparse_product(matrix, x.movedim(axes[1], 0), *flags), 0


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.matrix, _, ctx.squared, ctx.transposed = inputs


def _transposed(ctx: Any, cotangent: Tensor) -> Any:
    return None, sparse_product(ctx.matrix, cotangent, ctx.squared, not ctx.transposed), None, None


sparse_product.register_autograd(_transposed, setup_context=_remember)


@rule(sparse_product)
def _sparse_product(matrix: Tensor, x: Random, *_: bool) -> Step:
    require_fixed(matrix=matrix)

    # torch.func cannot use an operator's own derivative, nor wrap a sparse argument.
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(t: Tensor) -> Tensor:
            return sparse_product(matrix, t, False, False)

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            pass

        @staticmethod
        def backward(ctx: Any, cotangent: Tensor) -> Tensor:
            with torch.no_grad():
                return sparse_product(matrix, cotangent, False, True)

    return linear([x], [aligned(x, [-2])], Product.apply, lambda v: sparse_product(matrix, v, True, False))


PRODUCTS = {torch.mm, torch.matmul, torch.spmm, torch.sparse.mm, Tensor.mm, Tensor.matmul, Tensor.__matmul__}


def as_sparse_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, where one of the two is sparse."""
    if b.layout != torch.strided:
        return sparse_product(b, a.unsqueeze(-1), False, True).squeeze(-1)
    product = sparse_product(a, b if b.ndim > 1 else b[:, None], False, False)
    return product if b.ndim > 1 else product[:, 0]
