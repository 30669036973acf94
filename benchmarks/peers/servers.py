"""Installs each peer in its own environment, and starts it with one model under many settings."""

import json
import shutil
import socket
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tritonclient.utils import np_to_triton_dtype

from benchmarks.harness import BenchmarkError, machine
from benchmarks.harness.protocols import MODEL_INFER, Protocol
from benchmarks.harness.servers import HOST, Server, launch
from benchmarks.harness.workloads import Tensors, Workload

_MODELS = Path(__file__).with_name("models")
_ENVIRONMENTS = machine.ROOT / "build" / "peers"
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


class Setting(NamedTuple):
    batch_size: int
    wait_ms: int = 0

    @property
    def name(self) -> str:
        return f"batch{self.batch_size}_wait{self.wait_ms}ms"


class Peer(NamedTuple):
    title: str
    release: str
    requirements: Sequence[str]
    start: Callable[..., AbstractContextManager[Server]]
    least_wait_ms: int = 0
    """Below this, it does not batch at all."""
    protocol: Callable[[Workload, Setting], Protocol] = lambda workload, setting: MODEL_INFER

    def install(self) -> Path:
        """With our release of ONNX Runtime, so that the model costs every server the same."""
        folder = _ENVIRONMENTS / self.title.lower()
        requirements = [*self.requirements, f"onnxruntime=={version('onnxruntime')}"]
        stamp, wanted = folder / "installed.txt", f"{_PYTHON} {' '.join(requirements)}"
        if not stamp.exists() or stamp.read_text() != wanted:
            print(f"installing {self.title} in {folder}", file=sys.stderr)
            pip = [folder / "bin" / "python", "-m", "pip", "install", "--quiet", *requirements]
            for step in ([sys.executable, "-m", "venv", "--clear", folder], pip):
                if subprocess.run(step, stdout=sys.stderr).returncode:
                    raise BenchmarkError(f"{self.title} could not be installed")
            stamp.write_text(wanted)
        return folder

    @contextmanager
    def serve(
        self, workload: Workload, settings: Sequence[Setting], **how: bool
    ) -> Iterator[tuple[Server, list[Setting]]]:
        """Each setting, or the nearest that this peer has, is served under its own name."""
        nearest = {
            Setting(size, max(wait_ms, self.least_wait_ms) if size > 1 else 0)
            for size, wait_ms in settings
        }
        with self.start(self.install(), workload, sorted(nearest), **how) as server:
            yield server, sorted(nearest)


def triton_command(
    environment: Path, repository: Path, rest: bool = False
) -> tuple[list[object], dict[str, str], int]:
    """With its variables and its one port."""
    packages = environment / "lib" / f"python{_PYTHON}" / "site-packages"
    home = packages / "pytriton" / "tritonserver"
    stub = home / "python_backend_stubs" / _PYTHON / "triton_python_backend_stub"
    if not (in_place := home / "backends" / "python" / stub.name).exists():
        shutil.copy(stub, in_place)
    for program in (home / "bin" / "tritonserver", in_place):
        program.chmod(0o755)
    (port,) = free_ports(1)
    used, unused = ("http", "grpc") if rest else ("grpc", "http")
    command = [
        home / "bin" / "tritonserver",
        *(f"--model-repository={repository}", f"--backend-directory={home / 'backends'}"),
        *(f"--{used}-address={HOST}", f"--{used}-port={port}"),
        *(f"--allow-{other}=false" for other in (unused, "metrics", "sagemaker", "vertex-ai")),
        "--grpc-infer-allocation-pool-size=128",
    ]
    variables = {
        "LD_LIBRARY_PATH": f"{packages}/nvidia_pytriton.libs:{sysconfig.get_config_var('LIBDIR')}",
        "PYTHONHOME": sys.base_prefix,
        "BENCH_PACKAGES": str(packages),
        "BENCH_MODELS": str(_MODELS),
    }
    return command, variables, port


def triton_repository(workload: Workload, settings: Sequence[Setting]) -> Path:
    repository = machine.new_folder()
    for setting in settings:
        (folder := repository / setting.name / "1").mkdir(parents=True)
        shutil.copy(_MODELS / "for_triton.py", folder / "model.py")
        folder.with_name("config.pbtxt").write_text(_triton_config(workload, setting))
    return repository


def _triton(
    environment: Path, workload: Workload, settings: Sequence[Setting], rest: bool = False
) -> AbstractContextManager[Server]:
    repository = triton_repository(workload, settings)
    command, variables, port = triton_command(environment, repository, rest)
    command.append("--disable-auto-complete-config")
    sign = "Started HTTPService" if rest else "Started GRPCInferenceService"
    return _launch(command, workload.path, variables, port, {sign: 1})


def _triton_config(workload: Workload, setting: Setting) -> str:
    lines = ['backend: "python"', "instance_group { kind: KIND_CPU }"]
    lines.append(f"max_batch_size: {setting.batch_size}")
    if setting.batch_size > 1:
        lines.append(f"dynamic_batching {{ max_queue_delay_microseconds: {setting.wait_ms}000 }}")
    for side, tensors in (("input", workload.feeds), ("output", workload.answer(workload.feeds))):
        for name, array in tensors.items():
            dtype, dims = np_to_triton_dtype(array.dtype), list(array.shape[1:])
            lines.append(f'{side} {{ name: "{name}" data_type: TYPE_{dtype} dims: {dims} }}')
    return "\n".join(lines)


def _mlserver(
    environment: Path, workload: Workload, settings: Sequence[Setting]
) -> AbstractContextManager[Server]:
    return mlserver_with(environment, "for_mlserver.Model", workload.path, settings)


def mlserver_with(
    environment: Path, runtime: str, path: Path, settings: Sequence[Setting]
) -> AbstractContextManager[Server]:
    repository, (port, http_port) = machine.new_folder(), free_ports(2)
    server = {"host": HOST, "grpc_port": port, "http_port": http_port, "metrics_endpoint": None}
    server |= {"parallel_workers": 0, "debug": False}
    (repository / "settings.json").write_text(json.dumps(server))
    for setting in settings:
        model = {"name": setting.name, "implementation": runtime, "parameters": {"uri": str(path)}}
        model |= {"max_batch_size": setting.batch_size, "max_batch_time": setting.wait_ms / 1e3}
        (folder := repository / setting.name).mkdir()
        (folder / "model-settings.json").write_text(json.dumps(model))
    command = [environment / "bin" / "mlserver", "start", repository]
    signs = {"Loaded model": len(settings), "gRPC server running": 1}
    return _launch(command, path, {"PYTHONPATH": str(_MODELS)}, port, signs)


def _mosec(
    environment: Path, workload: Workload, settings: Sequence[Setting]
) -> AbstractContextManager[Server]:
    (port,) = free_ports(1)
    command = [environment / "bin" / "python", _MODELS / "for_mosec.py", "--timeout=100000"]
    command += [f"--address={HOST}", f"--port={port}"]
    row = [(name, array.dtype.name, array.shape[1:]) for name, array in workload.feeds.items()]
    variables = {
        "BENCH_ROW": json.dumps(row),
        "BENCH_SETTINGS": json.dumps({setting.name: setting for setting in settings}),
    }
    return _launch(command, workload.path, variables, port, {"socket connected": len(settings)})


def _raw_bytes(workload: Workload, setting: Setting) -> Protocol:
    ((name, like),) = workload.answer(workload.feeds).items()

    def encode(model: str, feeds: Tensors) -> bytes:
        return b"".join(array.tobytes() for array in feeds.values())

    def decode(reply: bytes) -> Tensors:
        return {name: np.frombuffer(reply, like.dtype).reshape(-1, *like.shape[1:])}

    return Protocol(f"/{setting.name}", encode, decode, is_grpc=False)


def _launch(
    command: Sequence[object],
    model: Path,
    variables: Mapping[str, str],
    port: int,
    signs: Mapping[str, int],
) -> AbstractContextManager[Server]:
    """It is ready once its log has each of `signs` so many times."""

    def address_when_ready(log: str) -> str | None:
        is_ready = all(log.count(sign) >= times for sign, times in signs.items())
        return f"{HOST}:{port}" if is_ready and _is_listening(port) else None

    environment = {**variables, "BENCH_MODEL": str(model)}
    return launch(command, address_when_ready, environment=environment)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def free_ports(count: int) -> list[int]:
    """The peers do not say which port they took when given 0, so the system is asked first."""
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


# Left to itself, pip finds no releases of OpenTelemetry's packages that go together.
MLSERVER = [
    *("mlserver==1.7.1", "uvloop==0.21.0", "opentelemetry-sdk==1.39.1"),
    *(f"opentelemetry-instrumentation-{part}==0.60b1" for part in ("fastapi", "grpc")),
    "opentelemetry-exporter-otlp-proto-grpc==1.39.1",
]
PEERS = {
    "triton": Peer("Triton", "2.51, Python backend", ["nvidia-pytriton==0.7.0"], _triton),
    "mlserver": Peer("MLServer", "1.7.1", MLSERVER, _mlserver, 1),
    "mosec": Peer("mosec", "0.9.8, raw bytes over HTTP", ["mosec==0.9.8"], _mosec, 1, _raw_bytes),
}
