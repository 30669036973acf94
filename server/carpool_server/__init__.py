"""The Carpool model server. The names here are for authors of Python models."""

from carpool_batching import InvalidInput, TensorSpec

__all__ = ["InvalidInput", "TensorSpec"]
