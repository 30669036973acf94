"""Each store's library raises its own errors. Only a clear "no such file" may count as one."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

_GONE = (404, 410)
# What a store says of a missing file to one who may not list, or whose URL is signed for another.
_REFUSED = (400, 401, 403)


@contextmanager
def as_os_error(refused_is_missing: bool = False) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise OSError(errno.EIO, str(error)) from error
    except Exception as error:
        cause = _real_cause(error)
        status = _status(cause)
        if isinstance(cause, FileNotFoundError) or status in _GONE:
            raise FileNotFoundError(errno.ENOENT, "not found, or access is denied") from error
        if refused_is_missing and (isinstance(cause, PermissionError) or status in _REFUSED):
            raise FileNotFoundError(errno.ENOENT, "access is denied") from error
        raise OSError(errno.EIO, f"{type(cause).__name__}: {cause}") from error


def _real_cause(error: Exception) -> BaseException:
    """fsspec's HTTP store, for one, raises `FileNotFoundError` from whatever went wrong."""
    cause = error.__cause__
    if cause is None or not isinstance(error, FileNotFoundError):
        return error
    is_network = isinstance(cause, OSError) or type(cause).__module__.startswith("aiohttp")
    return cause if is_network or _status(cause) else error


def _status(error: BaseException) -> int | None:
    """The HTTP status, where aiohttp or the hub's client keeps it."""
    response = getattr(error, "response", None)
    status = getattr(error, "status", None) or getattr(response, "status_code", None)
    return status if isinstance(status, int) else None
