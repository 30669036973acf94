"""A repository's transformer in PyTorch: to be exported, or to run where it cannot be."""

import inspect
import os
from pathlib import Path
from typing import Any

# Everything is on disk by now, so transformers has no reason to call the hub.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import torch
import transformers

from carpool_batching import Session, SessionSpec, TensorSpec
from carpool_server.backends.options import LoadError, LoadOptions
from carpool_server.backends.torch.session import TorchSession, device_for

_OFFLINE = {"local_files_only": True, "trust_remote_code": False}
_ENCODER_HALVES = ("t5", "mt5", "umt5")


class Transformer(torch.nn.Module):  # type: ignore[misc]
    """Takes its inputs in order, and gives one tensor."""

    def __init__(self, folder: Path, scores: bool, tokenizer: Any) -> None:
        super().__init__()
        self.model = _read_model(folder, scores)
        self.output = "logits" if scores else "last_hidden_state"
        self.inputs = ["input_ids", "attention_mask"]
        takes = inspect.signature(self.model.forward).parameters
        if "token_type_ids" in takes and "token_type_ids" in tokenizer.model_input_names:
            self.inputs.append("token_type_ids")
        self.eval()

    def forward(self, *tensors: Any) -> Any:
        return self.model(**dict(zip(self.inputs, tensors, strict=True)))[self.output]


def read_tokenizer(folder: Path) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers.AutoTokenizer.from_pretrained(folder, **_OFFLINE)


def _read_model(folder: Path, scores: bool) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, **_OFFLINE)
    if getattr(config, "auto_map", None):
        raise LoadError(
            "its config.json names Python code of its own, under auto_map; put an ONNX export in "
            "its folder as onnx/model.onnx, or load it from a model.py"
        )
    config.use_cache = False
    kind = transformers.AutoModel
    if scores:
        kind = transformers.AutoModelForSequenceClassification
    elif config.model_type in _ENCODER_HALVES:
        kind = transformers.AutoModelForTextEncoding
    model, report = kind.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",
        use_safetensors=True,
        output_loading_info=True,
        **_OFFLINE,
    )
    # transformers would fill them with random numbers. An embedding never passes the pooler.
    if missing := sorted(k for k in report["missing_keys"] if scores or "pooler" not in k):
        raise LoadError(f"its weights lack {missing[0]}, which its config.json calls for")
    return model


def load(folder: Path, scores: bool, options: LoadOptions) -> Session:
    module = Transformer(folder, scores, read_tokenizer(folder)).to(device_for(options))
    # transformers maps the file, so a copy over it would change a live model.
    for weight in module.parameters():
        weight.data = weight.data.clone()
    ids = TensorSpec("int64", (None, None))
    spec = SessionSpec(
        dict.fromkeys(module.inputs, ids), {module.output: TensorSpec("float32", None)}
    )
    return TorchSession(
        lambda feeds: {module.output: module(*(feeds[name] for name in module.inputs))},
        spec,
        options,
    )
