"""The error that a user can mend."""


class UserError(ValueError):
    """Names a cause and its remedy in one line. The command line prints it with no traceback."""


class NoRoomError(UserError):
    """The work does not fit the memory. A timing that raises it is recorded as skipped."""
