"""Errors that end a command with one line. A bad kernel is never one of them: it gets a verdict."""


class WarpwrightError(Exception):
    exit_code = 3


class NoResultError(WarpwrightError):
    """There is nothing to show or export."""

    exit_code = 1


class UsageError(WarpwrightError):
    """Bad usage or input."""

    exit_code = 2


class MachineError(WarpwrightError):
    """A fault of ours, of the machine or of the model's server."""

    exit_code = 3
