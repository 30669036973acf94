"""What the text routes' errors share, whichever client they are shaped for."""

from carpool_batching import InvalidInput


class BadField(InvalidInput):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field!r} {problem}")
        self.field = field


class EmptyField(BadField):
    pass
