"""The errors that tunebook raises on purpose."""


class TunebookError(Exception):
    """A job could not be done. The message names the cause and, where there is one, the remedy."""
