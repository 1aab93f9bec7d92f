"""The error that a user can act on."""


class SareError(ValueError):
    """Bad input or an unusable environment. The message names the cause and the way out."""


class CannotCompute(SareError):
    """The data is too little, or too uniform, for this result. The book says so and carries on."""


class InUse(SareError):
    """Another process holds a run's lock."""
