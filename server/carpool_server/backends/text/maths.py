"""Arithmetic that the heads and the text routes share."""

import numpy as np

from carpool_batching.core.dtypes import Array


def identity(x: Array) -> Array:
    return x


def sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def softmax(x: Array) -> Array:
    return np.asarray(np.exp(x - np.logaddexp.reduce(x, axis=-1, keepdims=True)))


def unit_length(x: Array) -> Array:
    return np.asarray(x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), 1e-12))
