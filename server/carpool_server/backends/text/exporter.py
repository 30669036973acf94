"""The child process that converts a repository. PyTorch's memory goes when it ends.

Its arguments are the repository's folder, the folder to fill, what to make, and a length in tokens.
"""

import os
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch

from carpool_server.backends.options import LoadError
from carpool_server.backends.text import export, files
from carpool_server.backends.text.pytorch import Transformer, read_tokenizer
from carpool_server.backends.text.sentences import SENTENCES
from carpool_server.backends.text.unpadding import skip_padding

# As a share of the output's largest value.
_TOLERANCE = 1e-4
_LONGEST_TRIED = 512


def convert(source: Path, target: Path, wanted: str, max_tokens: int) -> None:
    tokenizer = read_tokenizer(source)
    (target / files.TOKENIZER).write_text(tokenizer.backend_tokenizer.to_str(), "utf-8")
    if wanted == export.TOKENIZER_ONLY:
        return
    module = Transformer(source, wanted == export.SCORES, tokenizer)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def tensors(*texts: Any) -> tuple[Any, ...]:
        feeds = tokenizer(
            *texts,
            padding=True,
            padding_side="right",
            truncation=True,
            max_length=min(max_tokens, _LONGEST_TRIED),
            return_tensors="pt",
        )
        return tuple(feeds[name] for name in module.inputs)

    some, long = list(SENTENCES[:5]), " ".join(SENTENCES)
    file = target / export.ONNX_FILE
    try:
        _export(module, tensors(some[:3]), file)
        # An exporter can bake in its example's size, length or lack of padding.
        requests = [tensors(["Hi"]), tensors(some, some[::-1]), tensors([long, "Hi"])]
        _compare(module, requests, file)
        _unpad_if_right(module, requests, file)
    except (OSError, MemoryError):
        raise  # These may pass, so they must not be remembered.
    except Exception as error:
        for each in target.glob(f"{file.name}*"):
            each.unlink()
        (target / export.WHY_NOT).write_text(_first_line(error), "utf-8")


def _export(module: Transformer, example: tuple[Any, ...], file: Path) -> None:
    free = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    torch.onnx.export(
        module,
        example,
        file,
        input_names=module.inputs,
        output_names=[module.output],
        dynamic_shapes=((free,) * len(example),),
        dynamo=True,
        verbose=False,
    )


def _unpad_if_right(module: Transformer, requests: list[tuple[Any, ...]], file: Path) -> None:
    model, copy = onnx.load(file, load_external_data=False), file.with_name(export.UNPADDED_FILE)
    try:
        if skip_padding(model.graph):
            copy.write_bytes(model.SerializeToString())
            _compare(module, requests, copy)
    except (OSError, MemoryError):
        raise
    except Exception:  # Some models do look at their padding. The export is right without this.
        copy.unlink(missing_ok=True)


def _compare(module: Transformer, requests: list[tuple[Any, ...]], file: Path) -> None:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    runtime = onnxruntime.InferenceSession(file, settings, ["CPUExecutionProvider"])
    for request in requests:
        feeds = {name: x.numpy() for name, x in zip(module.inputs, request, strict=True)}
        with torch.inference_mode():
            expected = module(*request).numpy()
        gaps = np.abs(runtime.run([module.output], feeds)[0] - expected)
        gap = (gaps[feeds["attention_mask"] == 1] if gaps.ndim == 3 else gaps).max()
        if not gap <= _TOLERANCE * max(1, np.abs(expected).max()):
            raise ValueError(f"the export's answers differ from PyTorch's by {gap:.2g}")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


def _end_with_parent() -> None:
    os.read(0, 1)  # The parent writes nothing, so this returns when it has gone.
    os._exit(1)


def main(source: str, target: str, wanted: str, max_tokens: str) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        convert(Path(source), Path(target), wanted, int(max_tokens))
    except LoadError as error:
        sys.exit(str(error))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {_first_line(error)}")
