"""Batching without a server: many threads call one model, and their requests share its runs.

python examples/batch_in_process.py
"""

from concurrent.futures import ThreadPoolExecutor
from statistics import mean

import numpy as np

from carpool_batching import (
    BatchingSession,
    FunctionSession,
    InvalidInput,
    Result,
    SessionError,
    SessionSpec,
    TensorSpec,
)

CALLERS, REQUESTS, WIDTH = 32, 500, 1024
SPEC = SessionSpec(
    inputs={"x": TensorSpec("float32", (None, WIDTH))},
    outputs={"y": TensorSpec("float32", (None, WIDTH))},
)

random = np.random.default_rng(0)
weights = random.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5


def layer(x: np.ndarray) -> dict[str, np.ndarray]:
    if np.isnan(x).any():
        raise InvalidInput("x holds a NaN")
    return {"y": np.tanh(x @ weights)}


def main() -> None:
    requests = random.standard_normal((REQUESTS, 1, WIDTH), np.float32)
    requests[7, 0, 0] = np.nan  # This one fails. Those in its batch do not.

    with BatchingSession(FunctionSession(layer, SPEC)) as session:

        def call(x: np.ndarray) -> Result | SessionError:
            try:
                return session.run({"x": x})
            except SessionError as error:
                return error

        with ThreadPoolExecutor(CALLERS) as callers:
            outcomes = list(callers.map(call, requests))

    batch_sizes = []
    for number, (x, outcome) in enumerate(zip(requests, outcomes, strict=True)):
        if isinstance(outcome, SessionError):
            print(f"request {number} failed with {outcome.code.name}: {outcome}")
        else:
            np.testing.assert_allclose(outcome["y"], layer(x)["y"], atol=1e-4)
            batch_sizes.append(outcome.metadata.batch_size)
    print(f"{len(batch_sizes)} requests got the answer that they would get alone")
    print(f"on average a request ran in a batch of {mean(batch_sizes):.1f}")


if __name__ == "__main__":
    main()
