"""An ONNX transformer in bfloat16, on OpenVINO. ONNX Runtime has no such kernels for x86."""

import sys
from collections.abc import Sequence
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from carpool_batching import DEFAULT_OPTIONS, RunOptions, Session, SessionSpec, Tensors
from carpool_server.backends.options import LoadError, LoadOptions


class Bfloat16Session(Session):
    shares_memory = False

    def __init__(self, file: Path, spec: SessionSpec | None, options: LoadOptions) -> None:
        self.spec = spec
        if options.device != "cpu":
            raise LoadError('text.precision = "bfloat16" is for the CPU')
        core = _openvino().Core()
        if not has_instructions():
            raise LoadError("this processor has no bfloat16 instructions; remove text.precision")
        core.set_property({"ENABLE_MMAP": False})  # Or a copy over the file would change it.
        threads = options.intra_op_threads
        self._model = core.compile_model(
            file,
            "CPU",
            {
                "INFERENCE_PRECISION_HINT": "bf16",
                "INFERENCE_NUM_THREADS": threads * options.runs_at_once,
                "NUM_STREAMS": options.runs_at_once,
                "ENABLE_CPU_PINNING": False,
            },
        )
        self._idle: SimpleQueue[Any] = SimpleQueue()

    def run(
        self,
        feeds: Tensors,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Tensors:
        try:
            request = self._idle.get_nowait()
        except Empty:
            request = self._model.create_infer_request()
        outputs = request.infer(dict(feeds))
        self._idle.put(request)
        return {name: outputs[name] for name in fetches or ()}

    def close(self) -> None:
        self._model, self._idle = None, SimpleQueue()


def has_instructions() -> bool:
    """Without them, OpenVINO would quietly compute in float32."""
    return "BF16" in _openvino().Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _openvino() -> Any:
    # It reports each import to Intel, unless this package of its own is absent.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        import openvino
    except ImportError:
        raise LoadError(
            'text.precision = "bfloat16" needs OpenVINO: pip install openvino'
        ) from None
    return openvino
