"""The mean of a text's token vectors, scaled to length 1."""

import numpy as np

from carpool_server import TensorSpec


class Model:
    inputs = {
        "hidden": TensorSpec("float32", (None, "tokens", 384)),
        "mask": TensorSpec("int64", (None, "tokens")),
    }
    outputs = {"embedding": TensorSpec("float32", (None, 384))}

    def run(self, hidden, mask):
        total = np.einsum("rtd,rt->rd", hidden, mask.astype(np.float32))
        length = np.linalg.norm(total, axis=1, keepdims=True)
        return {"embedding": total / np.maximum(length, 1e-12)}
