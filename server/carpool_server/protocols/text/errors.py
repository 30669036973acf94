"""What the text routes' errors share, whichever client they are shaped for."""

from carpool_batching import Code, InvalidInput, SessionError

_STATUSES = {
    Code.INVALID_ARGUMENT: 400,
    Code.ALREADY_EXISTS: 409,
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.RESOURCE_EXHAUSTED: 413,
    Code.CANCELLED: 499,
    Code.UNIMPLEMENTED: 501,
    Code.UNAVAILABLE: 503,
    Code.DEADLINE_EXCEEDED: 504,
}


class BadField(InvalidInput):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field!r} {problem}")
        self.field = field


class EmptyField(BadField):
    pass


def status_of(error: SessionError) -> int:
    return _STATUSES.get(error.code, 500)
