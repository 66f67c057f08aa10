"""The rule registry. Importing a family's module enters its rules."""

from avp_fx.rules import activations, affine, attention, grouped, indexing, movement, noise  # noqa: F401, I001
from avp_fx.rules import normalising, product, ranked, recurrent, resampling, selecting, sparse  # noqa: F401
