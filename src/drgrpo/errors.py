"""The error that a user can mend, and the one exception that is the user's to raise."""


class UserError(ValueError):
    """Names a cause and its remedy in one line. The command line prints it with no traceback."""


class NoRoomError(UserError):
    """The work does not fit the memory. A timing that raises it is recorded as skipped."""


class EndEpisode(Exception):
    """A tool raises this to end its episode as finished. Any text goes into the transcript."""
