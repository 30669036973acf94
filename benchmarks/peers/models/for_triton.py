"""Triton hands its Python backend a batch as a list of requests, here of one row each."""

import os
import sys

# Triton's interpreter ignores PYTHONPATH. These go first, since with numpy 2 outputs are empty.
sys.path.insert(0, os.environ["BENCH_PACKAGES"])
sys.path.insert(0, os.environ["BENCH_MODELS"])

import numpy as np
import triton_python_backend_utils as triton
from one_thread import open_session


class TritonPythonModel:
    def initialize(self, arguments: dict) -> None:
        self.session = open_session()
        self.output = self.session.get_outputs()[0].name

    def execute(self, requests: list) -> list:
        rows = zip(*(request.inputs() for request in requests), strict=True)
        feeds = {tensors[0].name(): _merged(tensors) for tensors in rows}
        (batch,) = self.session.run(None, feeds)
        return [
            triton.InferenceResponse([triton.Tensor(self.output, batch[row : row + 1])])
            for row in range(len(requests))
        ]


def _merged(tensors: tuple) -> np.ndarray:
    arrays = [tensor.as_numpy() for tensor in tensors]
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
