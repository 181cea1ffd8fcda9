"""The one exception that commands report without a traceback."""


class UserError(Exception):
    """A problem that the user can mend. The message names the cause."""


def own_message(error: Exception) -> str:
    """Without the chain of configurables that gin appends to whatever passes through one."""
    return str(error).partition("\n  In call to configurable")[0]
