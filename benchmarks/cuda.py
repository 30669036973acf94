"""ResNet-50 in half precision on a GPU: served with one and two instances, against the bare model.

It needs PyTorch. `--device cpu` runs the same steps in float32 on small pictures, which checks the
benchmark and says nothing of a GPU.
"""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.harness import BenchmarkError, command, machine
from benchmarks.harness.h2load import Load
from benchmarks.harness.protocols import RUN
from benchmarks.harness.report import Row, compared
from benchmarks.harness.rounds import Rounds, Sample, fastest
from benchmarks.harness.servers import carpool
from benchmarks.harness.workloads import calls_a_second

# Requests hold small pictures, which the model enlarges, so that moving them is not the limit.
SENT_SIDE = 32
ROWS_A_REQUEST = 8
HALF_PRECISION_ROUNDING = 0.05


def convolution(before: int, after: int, side: int, stride: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(before, after, side, stride, side // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(after, momentum=None))


class Bottleneck(nn.Module):
    def __init__(self, before: int, width: int, stride: int) -> None:
        super().__init__()
        after = 4 * width
        self.body = nn.Sequential(
            *(convolution(before, width, 1), nn.ReLU()),
            *(convolution(width, width, 3, stride), nn.ReLU()),
            convolution(width, after, 1),
        )
        # With random weights at full strength, the network would magnify rounding errors.
        nn.init.constant_(self.body[-1][1].weight, 0.1)
        self.shortcut = nn.Identity() if before == after else convolution(before, after, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


class ResNet50(nn.Module):
    def __init__(self, side: int) -> None:
        super().__init__()
        layers, channels = [convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
        for width, blocks, stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
            for block in range(blocks):
                layers.append(Bottleneck(channels, width, 1 if block else stride))
                channels = 4 * width
        self.side = side
        self.features = nn.Sequential(*layers)
        self.classes = nn.Linear(channels, 1000)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        x = nn.functional.interpolate(pixels.to(self.classes.weight.dtype) / 255, self.side)
        return self.classes(self.features(x).mean((2, 3)))


def pictures(rows: int) -> torch.Tensor:
    shape = (rows, 3, SENT_SIDE, SENT_SIDE)
    return torch.from_numpy(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))


def export(side: int, dtype: torch.dtype, path: Path) -> nn.Module:
    """The weights are random, which costs the same as trained ones."""
    torch.manual_seed(0)
    network = ResNet50(side).requires_grad_(False)
    network(pictures(16))  # Sets the statistics of the batch normalisation.
    network = network.eval().to(dtype)
    rows = ({0: torch.export.Dim("rows", max=1024)},)
    torch.export.save(torch.export.export(network, (pictures(2),), dynamic_shapes=rows), path)
    return network


def bare(network: nn.Module, batch: torch.Tensor, seconds: float) -> Sample:
    """The batch is on the device already, and the device is waited for only every few runs."""
    runs = 8 if batch.is_cuda else 1

    def run_and_wait() -> None:
        for _ in range(runs):
            logits = network(batch)
        logits[0, 0].item()

    with torch.inference_mode():
        return Sample(runs * len(batch) * calls_a_second(run_and_wait, seconds))


def served(load: Load, seconds: float) -> Sample:
    return Sample(load(seconds).rate * ROWS_A_REQUEST)


@machine.pinned(machine.ALL_CORES)
def measure(device: str, rounds: Rounds) -> list[Row]:
    if on_gpu := device != "cpu":
        if not torch.cuda.is_available():
            raise BenchmarkError("PyTorch finds no GPU; --device cpu checks the benchmark without")
        side, dtype, callers, sizes = 224, torch.float16, 64, (64, 128, 256)
    else:
        side, dtype, callers, sizes = SENT_SIDE, torch.float32, 4, (8, 32)
    path = machine.new_folder() / "model.pt2"
    network = export(side, dtype, path).to(device)
    request = pictures(ROWS_A_REQUEST)
    expected = {"output": network(request.to(device)).float().cpu().numpy()}
    settings = {"path": path, "execution.device": device, "batching.mode": "batch"}
    models = {f"instances{n}": {**settings, "execution.instances": n} for n in (1, 2)}
    with carpool(models, machine.ALL_CORES) as server:
        contenders = {}
        for name in models:
            message = RUN.encode(name, {"pixels": request.numpy()})
            load = Load(server, RUN, message, expected, callers, HALF_PRECISION_ROUNDING)
            contenders[name] = partial(served, load)
        by_size = {
            f"bare, batch {n}": partial(bare, network, pictures(n).to(device)) for n in sizes
        }
        finalists = rounds.screen(by_size, keep=2)
        results = rounds.alternate({**contenders, **finalists})
    best = fastest(results, finalists)
    where = torch.cuda.get_device_name(device) if on_gpu else "the CPU, as a check only"
    target = 0.9 if on_gpu else None
    return [
        Row("Device", where, detail=f"PyTorch {torch.__version__}, {dtype}, {side} x {side}"),
        compared("One instance against the bare model", results, "instances1", best),
        compared("Two instances against the bare model", results, "instances2", best, target),
    ]


if __name__ == "__main__":
    parser = command.parser_for(__doc__, (), Rounds(5, 3))
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N or cpu")
    options = parser.parse_args()
    part = partial(measure, options.device)
    command.run_parts({"ResNet-50": part}, Rounds(options.rounds, options.seconds))
