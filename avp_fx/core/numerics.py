"""Arithmetic on variances that stays finite, with finite gradients, at zero."""

import torch
import torch.nn.functional as F
from torch import Tensor

TINY = 1e-30
FAR = 1e15
# With fewer rows a matrix product does not pay, and a sum of products fuses.
THINNEST_PRODUCT = 3


def root(var: Tensor) -> Tensor:
    # Not a sum: ONNX's optimiser takes the addition of so small a number for no operation.
    return var.clamp_min(TINY).sqrt()


def finite(t: Tensor) -> Tensor:
    """Far enough to stand for an infinity, and near enough to be squared."""
    return t.clamp(-FAR, FAR)


def wide_type(dtype: torch.dtype) -> torch.dtype:
    """Half precision can hold neither a small variance nor a large one."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def widened(tensor: Tensor) -> Tensor:
    return tensor if wide_type(tensor.dtype) == tensor.dtype else tensor.float()


def unless_rounding(difference: Tensor, size: Tensor | float) -> Tensor:
    """A dropped entry must be zero exactly, for a function that steps there."""
    return difference.masked_fill(difference.abs() < 8 * torch.finfo(difference.dtype).eps * size, 0)


def plus(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """A sum in which None is zero."""
    return first if second is None else second if first is None else first + second


def with_columns(stack: Tensor, count: int) -> Tensor:
    """Padded with zeros along its first axis, or cut."""
    missing = count - stack.shape[0]
    if isinstance(missing, int) and missing == 0:
        return stack
    return F.pad(stack, [0, 0] * (stack.ndim - 1) + [0, missing])


def diagonal_of(matrix: Tensor) -> Tensor:
    """As a slice, since Inductor warns about its own lowering of `diagonal`."""
    return matrix.flatten(-2)[..., :: matrix.shape[-1] + 1]


def cholesky(gram: Tensor) -> Tensor:
    """Columns (K, ..., K) whose outer products sum to `gram` (..., K, K), which may be singular.

    Spelled out because `torch.linalg.cholesky` rejects singular matrices and has no ONNX form.
    """
    floor = (diagonal_of(gram) * (8 * torch.finfo(gram.dtype).eps)).clamp_min(TINY)
    gram = gram.addcmul(floor[..., None], torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device))
    columns = []
    for k in range(gram.shape[-1]):
        left = diagonal_of(gram).maximum(floor).sqrt()
        # No entry can exceed its deviation. Past the matrix's rank, rounding errors would grow without end.
        column = (gram[..., k] / left[..., k, None]).clamp(-left, left)
        columns.append(column)
        gram = gram.addcmul(column[..., :, None], column[..., None, :], value=-1)
    return torch.stack(columns)


def top_eigenvector(matrix: Tensor) -> Tensor:
    """By repeated squaring. Where the top eigenvalues are close, any mix of their vectors serves."""
    size = matrix.shape[-1]
    for _ in range(4 if size > 1 else 0):
        matrix = matrix / (matrix.abs().amax((-2, -1), keepdim=True) + TINY)
        # A product does not pay for a small matrix, and the other form fuses.
        matrix = matrix @ matrix if size > 4 else (matrix[..., None] * matrix[..., None, :, :]).sum(-2)
    start = torch.arange(1, size + 1, dtype=matrix.dtype, device=matrix.device).sqrt().mul(7).sin()
    vector = (matrix * start).sum(-1)
    return vector / (vector.abs().amax(-1, keepdim=True) + TINY)


def gram(sensitivity: Tensor) -> Tensor:
    """J Jᵀ (cases, *rows, K, K) from J (K, cases, *rows, variables)."""
    jacobian = sensitivity.movedim(0, -2)
    if jacobian.shape[-2] < THINNEST_PRODUCT:
        return (jacobian[..., :, None, :] * jacobian[..., None, :, :]).sum(-1)
    return jacobian @ jacobian.mT
