"""Independent noise that enters the graph at one node."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from avp_fx.core.layout import reshaped, same_sizes, stored_like
from avp_fx.core.numerics import gram, root
from avp_fx.core.precision import coarse, fine
from avp_fx.core.probes import arranged_probes
from avp_fx.core.rows import Rows


class Source(NamedTuple):
    """Independent standard variables, and how the node responds to them.

    With `loadings` (layers, cases, *shape), each layer has its own variables, one for all the
    entries along the `shared` axes. Without, each entry has one variable, of variance `var`.
    """

    var: Tensor
    rows: Rows
    loadings: Tensor | None = None
    shared: tuple[int, ...] = ()

    @property
    def variables(self) -> Rows:
        return self.rows.collapsed(self.shared)

    @property
    def block(self) -> list[int]:
        """The shape of one row's variables."""
        return [1 if self.loadings is None else self.loadings.shape[0], *self.variables.block]

    def arranged(self, directions: Tensor) -> Tensor:
        """Directions (count, variables) as values of the variables: (count, layers, 1, *shape)."""
        layers, *block = self.block
        return self.variables.tile(reshaped(directions, [directions.shape[0], layers, 1, math.prod(block)]))

    def probed(self, rank: int, salt: int, like: Tensor, earlier: Tensor | None) -> Tensor:
        """`earlier` columns plus the `response` to `probes`, marked as coarse, in the layout of `like`."""

        def arrange(signed: Tensor) -> Tensor:
            values = stored_like(self.arranged(signed), like)
            return values if self._is_layered else values[:, 0]

        values = arranged_probes(self.block, rank, salt, like, arrange)
        if self._is_layered:
            return self.response(values) if earlier is None else earlier + self.response(values)
        return self._loading * values if earlier is None else earlier.addcmul(self._loading, values)

    def response(self, values: Tensor) -> Tensor:
        """The node's deviations (count, cases, *shape) for `arranged` values of the variables."""
        if self._is_layered:
            return torch.einsum("cl...,l...->c...", values, self.loadings)
        return self._loading * values[:, 0]

    @property
    def _is_layered(self) -> bool:
        return not same_sizes(self.block[:1], [1])

    @property
    def _loading(self) -> Tensor:
        """Where there is one layer."""
        return root(self.var) if self.loadings is None else self.loadings

    def gram(self, cotangent: Tensor) -> Tensor:
        """The covariance that it causes in the targets: (cases, *rows, K, K)."""
        if self.loadings is not None:
            return gram(self.sensitivity(cotangent))
        return gram(fine(self.rows.gather(coarse(cotangent) * root(self.var), any_order=True)))

    def sensitivity(self, cotangent: Tensor) -> Tensor:
        """The transpose of `response`, by rows: (count, cases, *rows, variables)."""
        if self.loadings is None:
            return self.rows.gather(cotangent * root(self.var))
        if not self._is_layered:
            pulled = cotangent * self.loadings
            return self.variables.gather(pulled.sum(self.shared, keepdim=True) if self.shared else pulled)
        if not self.shared:
            summed = cotangent[:, None] * self.loadings
        else:
            # As a product, which never stores each sweep times each layer.
            sweep, *axes, layer = range(cotangent.ndim + 1)
            kept = [sweep, layer, *(axis for axis in axes if axis - cotangent.ndim not in self.shared)]
            summed = torch.einsum(cotangent, [sweep, *axes], self.loadings, [layer, *axes], kept)
            summed = summed.reshape(*summed.shape[:3], *self.variables.shape)
        return self.variables.gather(summed).movedim(1, -2).flatten(-2)
