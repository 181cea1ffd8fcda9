"""The one exception that commands report without a traceback."""


class UserError(Exception):
    """A problem that the user can mend. The message names the cause."""
