"""What a SavedModel says of a tensor beyond its dtype and shape. It needs no TensorFlow."""

from dataclasses import fields

from carpool_batching import TensorSpec


class GraphTensorSpec(TensorSpec):
    graph_name: str
    """Such as `x:0`."""
    default: bytes | None
    """The serialized `TensorProto` that stands in for an input that is left out."""

    def __init__(
        self, dtype: str, shape: list[int] | None, graph_name: str, default: bytes | None = None
    ) -> None:
        super().__init__(dtype, shape, optional=default is not None)
        vars(self).update(graph_name=graph_name, default=default)

    def __eq__(self, other: object) -> bool:
        """Names in a graph make no difference to what a tensor accepts."""
        return isinstance(other, TensorSpec) and all(
            getattr(self, field.name) == getattr(other, field.name) for field in fields(TensorSpec)
        )

    __hash__ = TensorSpec.__hash__
