"""The error that every user's mistake raises."""

from botorch.exceptions import InputDataError


class InputError(InputDataError, ValueError):
    """Data, an option or a file cannot be used. The message names the cause."""
