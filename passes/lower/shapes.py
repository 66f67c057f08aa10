"""The fake results of operators, each worked out once for a layout of its arguments.

PyTorch takes milliseconds to reason about the symbolic strides of a result. For the commonest operators the
sizes are plain to see, and the real kernel shows the type and the order in memory, on tiny tensors.
"""

import math
from collections.abc import Hashable, Sequence
from functools import cache
from itertools import zip_longest
from typing import Any

import sympy
import torch
from torch import Tensor

from avp_fx.core import private
from avp_fx.core.precision import coarse, fine
from avp_fx.core.private import SYMBOLIC, hint
from avp_fx.core.probes import COLUMNS
from avp_fx.passes.editing import aten

_SAME_LAYOUT = {coarse, fine, aten.detach.default, aten.alias.default}
_VIEWS = {aten.view.default, aten._unsafe_view.default}
_REDUCTIONS = {aten.sum.dim_IntList, aten.mean.dim, aten.amax.default}


class Shapes:
    def __init__(self) -> None:
        self._results: dict[Any, Any] = {}
        self._dense: dict[Any, private.FakeMould] = {}
        self._moulds: dict[Any, private.FakeMould] = {}

    def key(self, x: Any, tensors: list[Tensor]) -> Any:
        """Equal for arguments that differ only in their tensors' values. It adds those to `tensors`."""
        kind = type(x)
        if isinstance(x, tuple | list):
            return kind, *[self.key(part, tensors) for part in x]
        if isinstance(x, Tensor):
            tensors.append(x)
            return vars(x).get("avp_mould") or self.mould(x)
        if kind is slice:
            return kind, self.key((x.start, x.stop, x.step), tensors)
        if kind in SYMBOLIC:
            return x.node.expr
        return (kind, x) if isinstance(x, Hashable) else object()

    def result(self, op: Any, args: Any, kwargs: Any) -> Any:
        tensors: list[Tensor] = []
        # Each layer has probes of its own, all of one shape.
        key = op, self.key(((args[0], args[3]) if op is COLUMNS else args, *kwargs.items()), tensors)
        if key not in self._results and tensors and all(map(_is_ordinary, tensors)):
            self._results[key] = self._by_a_sample(op, args, kwargs, tensors)
        if (known := self._results.get(key)) is not None:
            return known()
        # The C++ shape functions would fix the symbolic sizes.
        with private.enable_python_dispatcher():
            result = op(*args, **kwargs)
        if isinstance(result, Tensor):
            vars(result).pop("avp_mould", None)
            if not private.schema(op).is_mutable and result.layout == torch.strided:
                self._results[key] = self.mould(result)
        return result

    def mould(self, x: Tensor) -> Any:
        """The same for all dense fake tensors of one layout. Any other tensor is like no other."""
        if not private.is_fake(x) or x.layout != torch.strided:
            return object()
        layout = private.layout_of(x)
        if layout not in self._moulds:
            self._moulds[layout] = private.FakeMould(x)
        return vars(x).setdefault("avp_mould", self._moulds[layout])

    def _by_a_sample(self, op: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor]) -> Any:
        if op in _SAME_LAYOUT:
            return self.mould(args[0])
        if op in _VIEWS:
            shape = _viewed(*args)
            return (
                None
                if shape is None
                else self._dense_mould(args[0], shape, range(len(shape))[::-1], args[0].dtype)
            )
        if (shape := _shape(op, args, kwargs, tensors)) is None or len({x.device for x in tensors}) > 1:
            return None
        try:
            with private.untraced():
                sample = op(*map(_sample, args), **{name: _sample(x) for name, x in kwargs.items()})
        except RuntimeError:
            return None
        if not isinstance(sample, Tensor):
            return None
        # Among equal strides, an axis of size 1 lies inside the others unless it comes first.
        order = sorted(range(sample.ndim), key=lambda a: (sample.stride(a), sample.shape[a], -a))
        return self._dense_mould(tensors[0], shape, order, sample.dtype)

    def _dense_mould(
        self, like: Tensor, shape: Sequence[Any], order: Sequence[int], dtype: torch.dtype
    ) -> Any:
        """`order` has the innermost axis first."""
        key = dtype, like.device, self.key(list(shape), []), *order
        if key not in self._dense:
            strides, step = dict[int, Any](), 1
            for axis in order:
                strides[axis], step = step, step * shape[axis]
            made = private.fake_like(like, shape, [strides[a] for a in sorted(order)], dtype)
            self._dense[key] = self.mould(made)
        return self._dense[key]


def _is_ordinary(x: Tensor) -> bool:
    """Dense, not empty, and of sizes that the data do not decide."""
    is_dense = private.is_fake(x) and x.layout == torch.strided
    return is_dense and all(n > 0 if isinstance(n, int) else (n.node.hint or 0) > 1 for n in x.shape)


def _viewed(x: Tensor, shape: Sequence[Any]) -> Sequence[Any] | None:
    """The shape of a view of a contiguous tensor, if its sizes multiply up with no assumption."""
    entries = sympy.Integer(1)
    for size, stride in zip(reversed(private.sizes_of(x)), reversed(x.stride()), strict=True):
        if size != 1 and private.expression(stride) != entries:
            return None
        entries *= size
    is_whole = private.expression(x.storage_offset()) == 0
    return shape if is_whole and entries == math.prod(map(private.expression, shape)) else None


def _shape(op: Any, args: Any, kwargs: Any, tensors: Sequence[Tensor]) -> list[Any] | None:
    """None if it is not plain to see."""
    if op in _REDUCTIONS and len(args) > 1 and args[1] and args[0].ndim:
        axes, keeps = {axis % args[0].ndim for axis in args[1]}, any(args[2:])
        return [1 if a in axes else n for a, n in enumerate(args[0].shape) if keeps or a not in axes]
    if op == aten._to_copy.default:
        return list(args[0].shape) if kwargs.keys() == {"dtype"} else None
    if op.namespace != "aten" or torch.Tag.pointwise not in op.tags or private.schema(op).is_mutable:
        return None
    shape = []
    for sizes in zip_longest(*(reversed(x.shape) for x in tensors), fillvalue=1):
        long = {n if isinstance(n, int) else n.node.expr: n for n in sizes if hint(n) != 1}
        if len(long) > 1:
            return None
        shape.append(next(iter(long.values()), 1))
    return shape[::-1]


def _sample(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x.node.hint if type(x) in SYMBOLIC else x
    strides = [*map(hint, x.stride())]
    ranks = sorted({0, *strides})
    return _ones(tuple(min(2, hint(n)) for n in x.shape), tuple(map(ranks.index, strides)), x.dtype)


@cache
def _ones(shape: tuple[int, ...], ranks: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """With strides in the order of `ranks`, where rank 0 is a stride of 0."""
    return torch.ones(2 ** max(ranks, default=0) * 8, dtype=dtype, device="cpu").as_strided(
        shape, [2**rank // 2 for rank in ranks]
    )
