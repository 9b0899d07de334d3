"""The errors that a user can mend. The command line prints them without a traceback."""


class BlrinferError(Exception):
    """A request that cannot be carried out. The message names the cause and, where there is one, the fix."""


class CheckpointError(BlrinferError):
    """A checkpoint that is damaged, incomplete or written by a newer release."""


class CannotWrite(BlrinferError):
    """A disk is full, or refuses. What was finished before is whole."""
