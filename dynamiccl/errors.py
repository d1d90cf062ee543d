"""The error that the command line shows as one line, with no traceback."""


class InputError(ValueError):
    """A setting or file that the user gave is wrong. The message names it and says what was expected."""
