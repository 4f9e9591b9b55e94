"""The errors whose message is meant for the user. The command line prints them without a traceback."""


class NetcarveError(Exception):
    """The base of netcarve's errors. Its message names the cause and the way out."""


class InputError(NetcarveError, ValueError):
    """A setting, a file or a folder that cannot be used as it is."""


class UnreadablePictures(InputError):
    """`predict` could not read some of its pictures. `rows` holds its answers for the others."""

    rows: list[dict]


class OutOfMemory(NetcarveError, RuntimeError):
    """Even the smallest piece of work does not fit. The model is as it was before the failed step."""


class Diverged(NetcarveError, RuntimeError):
    """Many updates in a row were not finite."""


class StorageError(NetcarveError, OSError):
    """A file could not be written. What was there before is intact."""


class ProcessLost(NetcarveError, RuntimeError):
    """Another of a run's processes has ended, failed or stopped answering."""


def first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0]


def short_cause(error: Exception) -> str:
    """Return another library's error in a form that fits inside a sentence."""
    return first_line(error)[:200].rstrip(".")
