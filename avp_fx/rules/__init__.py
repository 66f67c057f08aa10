"""The rule registry. Importing a family's module enters its rules."""

from avp_fx.rules import (  # noqa: F401
    activations,
    affine,
    attention,
    indexing,
    movement,
    noise,
    normalising,
    product,
    recurrent,
    resampling,
    selecting,
    sparse,
)
