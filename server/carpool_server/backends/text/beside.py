"""An ONNX file in a text repository: it takes token ids, and text too if enough is known."""

import copy
from dataclasses import replace
from pathlib import Path

from carpool_batching import Session
from carpool_server.backends.onnx import model as onnx
from carpool_server.backends.options import DEFAULT_SIGNATURE, LoadError, LoadOptions


def load(path: Path, options: LoadOptions) -> dict[str, Session]:
    tokens = onnx.load_transformer(path, options)
    sessions = {DEFAULT_SIGNATURE: tokens}
    assert tokens.spec is not None
    if "input_ids" not in tokens.spec.inputs:
        return sessions
    try:
        from carpool_server.backends.text.model import load_beside

        # They share the weights, and each is closed by itself.
        return sessions | load_beside(path, options, copy.copy(tokens))
    except ImportError:
        why = "that needs an extra: pip install 'carpool-serving[text]'"
    except LoadError as error:
        why = str(error)
    tokens.spec = replace(tokens.spec, note=f"It takes token ids and not text, since {why}.")
    return sessions
