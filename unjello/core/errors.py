"""The one exception type whose message is written for users."""


class UnjelloError(Exception):
    """The message names the cause and, where there is one, the remedy.

    It names a parameter by its Python name in backticks (`readout_ms`, `overwrite=True`); the command line prints the
    flag instead.
    """
