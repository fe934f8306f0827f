"""The error that a user can mend."""


class UserError(ValueError):
    """Names a cause and its remedy in one line. The command line prints it with no traceback."""
