"""The ways to carry or read a covariance. Each is an `Estimator` in a file of its own."""

from avp_fx.estimators.deflation import Deflation
from avp_fx.estimators.diagonal import Diagonal
from avp_fx.estimators.exact_columns import ExactColumns
from avp_fx.estimators.fitted import Fitted
from avp_fx.estimators.interface import Estimator
from avp_fx.estimators.last_layer import LastLayer
from avp_fx.estimators.mask_cases import MaskCases
from avp_fx.estimators.quadrature import Quadrature
from avp_fx.estimators.sketch import Sketch
from avp_fx.estimators.subspace import Subspace
from avp_fx.estimators.sweeps import Sweeps

# Each sees what those before it have taken on, and offers some of what is left. The diagonal stays last.
ESTIMATORS: list[type[Estimator]] = [
    Sweeps,
    MaskCases,
    Quadrature,
    LastLayer,
    ExactColumns,
    Subspace,
    Deflation,
    Sketch,
    Fitted,
    Diagonal,
]
