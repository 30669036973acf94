"""From what a transformer gives to a signature's outputs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal, Self, TypeAlias

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from carpool_batching.core.dtypes import Array
from carpool_server.backends.options import LoadError
from carpool_server.backends.text import files
from carpool_server.backends.text.config import Config
from carpool_server.backends.text.maths import identity, sigmoid, softmax, unit_length

Activation: TypeAlias = Callable[[Array], Array]


_erf = np.vectorize(math.erf, otypes=[np.float32])
_ACTIVATIONS: dict[str, Activation] = {
    "Identity": identity,
    "Tanh": np.tanh,
    "Sigmoid": sigmoid,
    "ReLU": lambda x: np.maximum(x, 0),
    "SiLU": lambda x: x * sigmoid(x),
    "GELU": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
}


def activation(torch_class: str, origin: str) -> Activation:
    name = torch_class.split(".")[-1]
    if not torch_class.startswith("torch.") or name not in _ACTIVATIONS:
        known = ", ".join(_ACTIVATIONS)
        raise LoadError(f"{origin} has the activation {torch_class!r}; Carpool knows {known}")
    return _ACTIVATIONS[name]


class Normalize:
    def __call__(self, x: Array) -> Array:
        return unit_length(x)


@dataclass(frozen=True, eq=False)
class Dense:
    weight: Array
    bias: Array
    activation: Activation
    residual: Array | None

    @classmethod
    def read(cls, root: Path, folder: Path) -> Self:
        config = Config.read(root, folder / files.CONFIG)
        for key in ("module_input_name", "module_output_name"):
            if config.get(key, str, "sentence_embedding") != "sentence_embedding":
                raise LoadError(f"{config.name}: {key} can only be sentence_embedding")
        name = (folder / files.WEIGHTS).relative_to(root)
        if not (root / name).exists():
            raise LoadError(f"the Dense step has no {name}; {files.ABOUT_PICKLES}")
        try:
            saved = {k: x.astype(np.float32) for k, x in load_file(root / name).items()}
            weight = saved["linear.weight"]
            rows, columns = weight.shape
            has_bias = config.get("bias", bool, True)
            bias = saved["linear.bias"] if has_bias else np.zeros(rows, np.float32)
            residual = None
            if config.get("use_residual", bool, False):
                is_square = rows == columns
                residual = np.eye(rows, dtype=np.float32) if is_square else saved["residual.weight"]
        except KeyError as error:
            raise LoadError(f"{name} lacks the tensor {error}") from None
        except (OSError, ValueError, SafetensorError) as error:
            raise LoadError(f"cannot read the Dense step's {name}: {error}") from None
        declared = config.get("activation_function", str, "torch.nn.Tanh")
        return cls(weight, bias, activation(declared, config.name), residual)

    def __call__(self, x: Array) -> Array:
        y = self.activation(x @ self.weight.T + self.bias)
        return y if self.residual is None else np.asarray(y + x @ self.residual.T)


Step: TypeAlias = Dense | Normalize


@dataclass(frozen=True)
class Embedding:
    task: ClassVar[Literal["embed"]] = "embed"

    modes: Sequence[str]
    pools_prompt: bool
    steps: Sequence[Step]
    width: int | None
    """How many of the leading values to keep."""

    @property
    def normalizes(self) -> bool:
        return bool(self.steps) and isinstance(self.steps[-1], Normalize)

    def outputs(self, states: Array, pooled: Array, raw: bool) -> dict[str, Array]:
        """`pooled` marks the tokens that count. `raw` leaves out a closing Normalize."""
        x = np.hstack([_pool(mode, states, pooled) for mode in self.modes])
        for step in self.steps[:-1] if raw and self.normalizes else self.steps:
            x = step(x)
        return {"embedding": x[:, : self.width]}


def _pool(mode: str, states: Array, pooled: Array) -> Array:
    rows, length = pooled.shape
    if mode == "cls":
        return np.asarray(states[np.arange(rows), pooled.argmax(1)])
    if mode == "lasttoken":
        return np.asarray(states[np.arange(rows), length - 1 - pooled[:, ::-1].argmax(1)])
    if mode == "max":
        return np.asarray(states.max(1, where=pooled[..., None], initial=-np.inf))
    weights = pooled.astype(np.float32)
    if mode == "weightedmean":
        weights *= np.arange(1, length + 1, dtype=np.float32)
    total = np.maximum(weights.sum(1, keepdims=True), 1e-9)
    weights /= np.sqrt(total) if mode == "mean_sqrt_len_tokens" else total
    return np.asarray(np.einsum("rt,rtw->rw", weights, states))


@dataclass(frozen=True)
class Reranking:
    task: ClassVar[Literal["rerank"]] = "rerank"

    label: str
    activation: Activation

    def outputs(self, logits: Array, pooled: Array, raw: bool) -> dict[str, Array]:
        return {"score": logits[:, 0] if raw else self.activation(logits[:, 0])}


@dataclass(frozen=True)
class Classification:
    task: ClassVar[Literal["classify"]] = "classify"

    labels: Sequence[str]
    independent: bool
    """Whether a text may have several labels, so that their probabilities need not sum to 1."""

    def outputs(self, logits: Array, pooled: Array, raw: bool) -> dict[str, Array]:
        if logits.shape[1] != len(self.labels):
            raise ValueError(f"it gives {logits.shape[1]} scores for {len(self.labels)} labels")
        best = np.array([self.labels[index] for index in logits.argmax(1)], object)
        function = identity if raw else sigmoid if self.independent else softmax
        return {"label": best, "probabilities": function(logits)}


Head: TypeAlias = Embedding | Reranking | Classification
