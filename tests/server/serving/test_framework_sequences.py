"""Sequences on TorchScript and SavedModels, as Triton's repositories declare them."""

import asyncio

import pytest

from carpool_client import AsyncClient
from support.lasting import STATE, x
from support.servers import serving

pytestmark = pytest.mark.frameworks

CONFIG = """
max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: 1 }
output { name: "%s" data_type: TYPE_FP32 dims: 1 }
sequence_batching { max_sequence_idle_microseconds: 60000000 %s }
"""
IMPLICIT = 'oldest {} state { input_name: "h" output_name: "%s" data_type: TYPE_FP32 dims: 1 }'
START = 'control_input { name: "start" control { fp32_false_true: [0, 1] } }'


def totals(root, output):
    """Of four sequences that run at once, each three steps of its own number."""

    async def one(client, number):
        async with client.sequence("m") as call:
            return [dict(await call.run(x(number), timeout=60)) for _ in range(3)]

    async def main():
        async with AsyncClient(server.grpc_address) as client:
            return await asyncio.gather(*(one(client, number) for number in range(4)))

    with serving(root) as server:
        assert asyncio.run(main()) == [[{output: n * i} for i in (1, 2, 3)] for n in range(4)]


def test_torchscript_with_implicit_state(tmp_path):
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def forward(self, x, h):
            return x + h, x + h

    (tmp_path / "m" / "1").mkdir(parents=True)
    torch.jit.script(Net()).save(tmp_path / "m" / "1" / "model.pt")
    config = 'backend: "pytorch"' + CONFIG % ("y__0", IMPLICIT % "state__1")
    (tmp_path / "m" / "config.pbtxt").write_text(config)
    totals(tmp_path, "y__0")


def test_torchscript_that_keeps_its_own_state(tmp_path):
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.total = torch.zeros(1, 1)

        def forward(self, x, start):
            self.total = self.total * (1 - start) + x
            return self.total

    (tmp_path / "m" / "1").mkdir(parents=True)
    torch.jit.script(Net()).save(tmp_path / "m" / "1" / "model.pt")
    (tmp_path / "m" / "config.pbtxt").write_text('backend: "pytorch"' + CONFIG % ("y__0", START))
    totals(tmp_path, "y__0")


@pytest.mark.parametrize(
    ("name", "text"),
    [("carpool.toml", STATE), ("config.pbtxt", CONFIG % ("y", IMPLICIT % "h_next"))],
    ids=["settings", "triton"],
)
def test_a_saved_model(tmp_path, name, text):
    tf = pytest.importorskip("tensorflow")
    row = tf.TensorSpec((None, 1))
    step = tf.function(lambda x, h: {"y": x + h, "h_next": x + h}, input_signature=[row, row])
    tf.saved_model.save(tf.Module(), str(tmp_path / "m" / "1"), signatures=step)
    (tmp_path / "m" / name).write_text(text)
    totals(tmp_path, "y")
