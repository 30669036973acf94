"""A model's configuration as `TritonPythonModel` sees it: plain data, which it may complete."""

from collections.abc import Mapping
from typing import Any

from carpool_batching import SessionSpec, TensorSpec
from carpool_batching.core.dtypes import STRING_DTYPES
from carpool_server.backends.options import LoadError, LoadOptions

DTYPES = {
    "TYPE_BOOL": "bool",
    **{f"TYPE_{s}INT{n}": f"{s.lower()}int{n}" for s in ("U", "") for n in (8, 16, 32, 64)},
    **{f"TYPE_FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "TYPE_STRING": "bytes",
    "TYPE_BF16": "bfloat16",
}
_SCHEDULERS = ("sequence_batching", "ensemble_scheduling")


class ModelConfig:
    """What `auto_complete_config` is given. It raises `ValueError` at a contradiction."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config

    def as_dict(self) -> dict[str, Any]:
        return self._config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (given := self._config["max_batch_size"]) > max_batch_size:
            raise ValueError(
                f"the configuration has max_batch_size {given}, and auto_complete_config allows "
                f"only {max_batch_size}"
            )
        self._config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        if taken := [key for key in _SCHEDULERS if key in self._config]:
            raise ValueError(f"the configuration has {taken[0]}, so it cannot batch dynamically")
        self._config.setdefault("dynamic_batching", {})

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, bool]) -> None:
        if others := transaction_policy_dict.keys() - {"decoupled"}:
            raise ValueError(f"a transaction policy has no {min(others)!r}")
        policy = self._config.setdefault("model_transaction_policy", {})
        _agree("model_transaction_policy", policy, transaction_policy_dict)

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add("input", input, {"optional"})

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add("output", output, set())

    def _add(self, side: str, tensor: Mapping[str, Any], optional: set[str]) -> None:
        needed = {"name", "data_type", "dims"}
        if wrong := (tensor.keys() ^ needed) - optional:
            raise ValueError(
                f"an {side} has {sorted(needed)}; {min(wrong)!r} is missing or unknown"
            )
        for given in self._config[side]:
            if given["name"] == tensor["name"]:
                given["optional"] = tensor.get("optional", given.get("optional", False))
                _agree(f"{side} {tensor['name']!r}", given, tensor)
                return
        self._config[side].append(dict(tensor))


def _agree(what: str, given: dict[str, Any], added: Mapping[str, Any]) -> None:
    for key, value in added.items():
        if given.get(key) not in (None, [], "TYPE_INVALID", value):
            raise ValueError(
                f"{what} has {key} {given[key]} in the configuration, and {value} in "
                "auto_complete_config"
            )
        given[key] = value


def is_decoupled(config: Mapping[str, Any]) -> bool:
    return bool(config.get("model_transaction_policy", {}).get("decoupled"))


def spec_of(config: Mapping[str, Any], options: LoadOptions) -> SessionSpec:
    """The settings add the tensors that a sequence is fed."""
    rows = [-1] * (config["max_batch_size"] > 0)

    def tensors(side: str, others: Mapping[str, TensorSpec]) -> dict[str, TensorSpec]:
        specs = {}
        for tensor in config[side]:
            if (dtype := DTYPES.get(tensor["data_type"])) is None:
                raise LoadError(f"{side} {tensor['name']!r} has data_type {tensor['data_type']}")
            optional = side == "input" and tensor.get("optional", False)
            specs[tensor["name"]] = TensorSpec(dtype, [*rows, *tensor["dims"]], optional=optional)
        return specs | {
            name: TensorSpec("bytes" if x.dtype in STRING_DTYPES else x.dtype, x.dims)
            for name, x in others.items()
            if name not in specs
        }

    if not (config["input"] or config["output"]):
        raise LoadError(
            "a TritonPythonModel needs its inputs and outputs, from a config.pbtxt or from "
            "auto_complete_config"
        )
    merges = any(key in config for key in ("dynamic_batching", "sequence_batching"))
    return SessionSpec(
        tensors("input", options.inputs),
        tensors("output", options.outputs),
        streams=is_decoupled(config),
        takes_sequence_id="sequence_batching" in config,
        listed_rows=config["max_batch_size"],
        lists_several=merges and bool(rows),
    )
