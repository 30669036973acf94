"""A shell command that calls one of the served models, for a newcomer to paste."""

import json
import math
import shlex
from collections.abc import Sequence

import numpy as np

from carpool_batching import Finding, InvalidInput, SessionSpec, made_up_feeds
from carpool_batching.core.dtypes import STRING_DTYPES
from carpool_server.protocols.text.catalog import TextModel
from carpool_server.serving.served import ServedSignature, ServedVersion

# Past this many values, a request is generated and not spelled out, and a reply is cut short.
_MOST_SPELLED_OUT = 128
_TEXT_CALLS: dict[str, tuple[str, dict[str, object]]] = {
    "embed": ("/v1/embeddings", {"input": "How do I share a ride to work?"}),
    "rerank": (
        "/v1/rerank",
        {"query": "How do I get to work?", "documents": ["Add more salt.", "Take the bus."]},
    ),
    "classify": ("/predict", {"inputs": "I enjoyed the ride."}),
}


def example_call(versions: Sequence[ServedVersion], url: str) -> list[str]:
    """Prefers a signature that is known to take made-up inputs. Empty if JSON suits none."""
    newest = {version.name: version for version in versions}.values()
    for version in newest:
        if model := TextModel.of(version):
            return ["Try it:", _text_command(model, url)]
    choices = [
        (_takes_made_up_inputs(version, signature), version, name)
        for version in newest
        for name, signature in version.signatures.items()
    ]
    for is_sure, version, name in sorted(choices, key=lambda choice: not choice[0]):
        try:
            command = _command(version, name, url)
        except InvalidInput:
            continue
        return ["Try it:" if is_sure else "Try it, with values that the model takes:", command]
    return []


def _text_command(model: TextModel, url: str) -> str:
    path, fields = _TEXT_CALLS[model.spec.task]
    body = json.dumps({"model": model.version.name, **fields})
    cut = " | cut -c -300" if model.spec.task == "embed" else ""
    return f"  curl -sS {shlex.quote(url + path)} -w '\\n' -d {shlex.quote(body)}{cut}"


def _takes_made_up_inputs(version: ServedVersion, signature: ServedSignature) -> bool:
    has_run = signature.verdict is not None and signature.verdict.finding is not Finding.UNVERIFIED
    return has_run and not version.settings.warmup.samples


def _command(version: ServedVersion, signature: str, url: str) -> str:
    spec = version.signatures[signature].spec
    if any(x.dtype.startswith("complex") for x in (*spec.inputs.values(), *spec.outputs.values())):
        raise InvalidInput("JSON has no complex numbers")
    inputs = {
        name: ("hello" if spec.inputs[name].dtype in STRING_DTYPES else 1, array.shape)
        for name, array in made_up_feeds(spec).items()
    }
    start = {} if signature == version.default_signature else {"signature_name": signature}
    curl = f"curl -sS {shlex.quote(f'{url}/v1/models/{version.name}:predict')} -w '\\n'"
    cut = "" if _has_a_short_reply(spec) else " | cut -c -500"
    if spec.examples:
        record = {name: rows[0] for name, rows in spec.examples.items()}
        return f"  {curl} -d {shlex.quote(json.dumps({**start, 'instances': [record]}))}{cut}"
    if sum(math.prod(shape) for _, shape in inputs.values()) <= _MOST_SPELLED_OUT:
        values = {name: np.full(shape, value).tolist() for name, (value, shape) in inputs.items()}
        body = json.dumps({**start, "inputs": values}, separators=(",", ":"))
        return f"  {curl} -d {shlex.quote(body)}{cut}"
    fields = "".join(f"{key}={json.dumps(value)}, " for key, value in start.items())
    pairs = ", ".join(f"{json.dumps(name)}: {_nested(*filled)}" for name, filled in inputs.items())
    program = f"import json; print(json.dumps(dict({fields}inputs={{{pairs}}})))"
    return f"  python3 -c {shlex.quote(program)} | {curl} -d @-{cut}"


def _nested(value: object, shape: Sequence[int]) -> str:
    """Python for lists of that shape."""
    return f"[{_nested(value, shape[1:])}]*{shape[0]}" if shape else json.dumps(value)


def _has_a_short_reply(spec: SessionSpec) -> bool:
    rows = [(None,) if x.shape is None else x.shape[x.has_rows :] for x in spec.outputs.values()]
    sizes = (math.prod(size or _MOST_SPELLED_OUT for size in row) for row in rows)
    return sum(sizes) < _MOST_SPELLED_OUT
