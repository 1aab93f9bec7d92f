"""The error that a user can act on."""


class SareError(ValueError):
    """Bad input or an unusable environment. The message names the cause and the way out."""
