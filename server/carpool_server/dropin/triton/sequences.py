"""Turns `sequence_batching` into `[sequence]`, and the tensors and batching that go with it."""

from collections.abc import Callable
from typing import Any

_Table = dict[str, Any]

_DEFAULT_IDLE_MICROSECONDS = 1_000_000
_KINDS = ("start", "ready", "end", "id")
_FLAG_TYPES = {"int32": "int32", "fp32": "float32", "bool": "bool"}


def with_sequences(config: Any, tables: _Table, dtype_of: Callable[[Any], str]) -> _Table:
    """Raises `ValueError`."""
    batching, most = config.sequence_batching, config.max_batch_size
    backend = tables["execution"].get("backend")
    rows = [-1] if most > 0 else []
    inputs, outputs = dict(tables["inputs"]), dict(tables["outputs"])
    idle = batching.max_sequence_idle_microseconds or _DEFAULT_IDLE_MICROSECONDS
    sequence: _Table = {"idle_timeout_s": min(idle / 1e6, 1e9), "one_row": most > 0}
    hidden = []
    for state in batching.state:
        sequence.setdefault("state", {})[state.input_name] = state.output_name
        declared: _Table = {"dtype": dtype_of(state)}
        if backend not in ("onnx", None):  # An ONNX file declares its own.
            declared["shape"] = [*rows, *state.dims]
            if state.output_name not in outputs:
                outputs[state.output_name] = declared
                hidden.append(state.output_name)
        inputs[state.input_name] = declared
        for initial in state.initial_state[:1]:
            first: _Table = {"shape": [1] * len(rows) + [*initial.dims]}
            if initial.data_file:
                first["file"] = f"initial_state/{initial.data_file}"
            sequence.setdefault("initial", {})[state.input_name] = first
    for given in batching.control_input:
        if len(given.control) != 1:
            raise ValueError(f"control input {given.name!r} needs exactly one control")
        control, dtype = _control(given.name, given.control[0], dtype_of)
        sequence.setdefault("controls", {})[given.name] = control
        inputs[given.name] = {"dtype": dtype}
        if backend not in ("onnx", None):
            inputs[given.name]["shape"] = [*rows, 1]
    changed = {"sequence": sequence, "inputs": inputs, "outputs": outputs}
    if hidden:
        changed["triton"] = tables["triton"] | {"state_outputs": hidden}
    strategy = getattr(batching, batching.WhichOneof("strategy_choice") or "direct")
    merging = tables["batching"] | ({"mode": "prefer_batch"} if most > 0 else {})
    if strategy.max_queue_delay_microseconds:
        merging["batch_timeout_ms"] = strategy.max_queue_delay_microseconds / 1000
    if backend == "python" and not batching.state:
        is_oldest = batching.HasField("oldest")
        sequence["slots"] = max(
            1, batching.oldest.max_candidate_sequences if is_oldest else 0, most
        )
    elif backend in ("pytorch", "tensorflow") and not batching.state:
        # It keeps the state itself, by id under `oldest`, and otherwise by the row that it is in.
        changed["execution"] = tables["execution"] | {"stateful": True}
        sequence["slots"] = max(1, batching.oldest.max_candidate_sequences)
    return tables | changed | {"batching": merging}


def _control(name: str, control: Any, dtype_of: Callable[[Any], str]) -> tuple[_Table, str]:
    if control.kind not in range(len(_KINDS)):
        raise ValueError(f"there is no kind {control.kind} of control")
    if (kind := _KINDS[control.kind]) == "id":
        if not control.data_type:
            raise ValueError(f"control input {name!r} needs a data_type")
        return {"kind": kind}, dtype_of(control)
    given = [(getattr(control, f"{key}_false_true"), dtype) for key, dtype in _FLAG_TYPES.items()]
    given = [(values, dtype) for values, dtype in given if values]
    if len(given) != 1 or len(given[0][0]) != 2:
        raise ValueError(
            f"control input {name!r} needs two values in one of int32_false_true, "
            "fp32_false_true and bool_false_true"
        )
    return {"kind": kind, "values": [*map(float, given[0][0])]}, given[0][1]
