"""What avp_fx raises. Each message names the cause and the way out."""


class AvpError(Exception):
    """Base of every error that avp_fx raises."""


class OptionError(AvpError, ValueError):
    """An argument has a value that makes no sense."""


class CaptureError(AvpError):
    """The model could not be turned into one graph that holds all of its noise."""


class NoNoiseError(AvpError):
    """No noise reaches the model's output, so a variance of zero would mislead."""


class UnsupportedOpError(AvpError):
    """Noise reaches an operator that it cannot be propagated through."""


class AccuracyError(AvpError):
    """No plan agrees with samples of the model."""


class PlanTooLargeError(AvpError, MemoryError):
    """The plan needs more memory than the device has."""


class UntrackedAxisError(AvpError):
    """A correlation was asked for that the plan did not keep."""


class DroppedCorrelationWarning(UserWarning):
    """`cov="diag"` is ignoring correlations that change the result."""
