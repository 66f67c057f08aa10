from avp_fx.pipeline import transform
from avp_fx.result import Moments
