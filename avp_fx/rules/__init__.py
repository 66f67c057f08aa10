"""The rule registry. Importing a family's module enters its rules."""

from avp_fx.rules import activations, affine, attention, grouped, indexing, movement  # noqa: F401, I001
from avp_fx.rules import noise, normalising, product, quadratic, ranked, ratio  # noqa: F401
from avp_fx.rules import recurrent, resampling, selecting, sparse  # noqa: F401
