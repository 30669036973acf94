"""A mosec server whose bodies are raw bytes: one row of each input in, one of the output out."""

import json
import os

import numpy as np
from mosec import Runtime, Server, Worker
from one_thread import open_session


class Model(Worker):
    def __init__(self) -> None:
        super().__init__()
        self.session = open_session()
        self.row = np.dtype([tuple(field) for field in json.loads(os.environ["BENCH_ROW"])])

    def deserialize(self, data: bytes) -> bytes:
        return data

    def serialize(self, data: np.ndarray) -> bytes:
        return data.tobytes()

    def forward(self, data: bytes | list[bytes]) -> np.ndarray | list[np.ndarray]:
        is_batch = isinstance(data, list)
        rows = np.frombuffer(b"".join(data) if is_batch else data, self.row)
        (batch,) = self.session.run(None, {name: rows[name] for name in self.row.names})
        return list(batch) if is_batch else batch


if __name__ == "__main__":
    server = Server()
    server.register_runtime(
        {
            f"/{name}": [Runtime(Model, max_batch_size=size, max_wait_time=wait_ms)]
            for name, (size, wait_ms) in json.loads(os.environ["BENCH_SETTINGS"]).items()
        }
    )
    server.run()
