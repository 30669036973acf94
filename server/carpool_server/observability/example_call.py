"""A call to a served model, for a newcomer to paste from the banner or the status page."""

import contextlib
import json
import math
import shlex
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from carpool_batching import Finding, InvalidInput, SessionSpec, made_up_feeds
from carpool_batching.core.dtypes import STRING_DTYPES
from carpool_server.backends.text.spec import TextSpec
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


class _Example(NamedTuple):
    path: str
    fields: Mapping[str, object]
    filled: Mapping[str, tuple[object, Sequence[int]]]
    """The body's `inputs`, if it has any: for each, one value and the shape that it fills."""
    most_shown: int
    """Characters of the reply, or 0 for all."""


def example_call(versions: Sequence[ServedVersion], url: str) -> list[str]:
    """Prefers a signature that is known to take made-up inputs. Empty if JSON suits none."""
    newest = {version.name: version for version in versions}.values()
    for version in newest:
        if name := _text_signature(version):
            return ["Try it:", f"  {_curl(_example(version, name), url)}"]
    choices = [
        (_takes_made_up_inputs(version, signature), version, name)
        for version in newest
        for name, signature in version.signatures.items()
    ]
    for is_sure, version, name in sorted(choices, key=lambda choice: not choice[0]):
        try:
            command = f"  {_curl(_example(version, name), url)}"
        except InvalidInput:
            continue
        return ["Try it:" if is_sure else "Try it, with values that the model takes:", command]
    return []


def example_for_the_page(version: ServedVersion, is_default: bool) -> dict[str, Any] | None:
    """The page knows how it reached the server, and puts that for `{root}` and `{address}`."""
    number = None if is_default else version.number
    first = _text_signature(version) or version.default_signature
    for name in sorted(version.signatures, key=lambda name: name != first):
        with contextlib.suppress(InvalidInput):
            example = _example(version, name, number)
            code = {"curl": _curl(example, "{root}"), "python": _python(version, name, number)}
            return {"path": example.path, "fields": example.fields, "filled": example.filled} | code
    return None


def _text_signature(version: ServedVersion) -> str | None:
    specs = ((name, signature.spec) for name, signature in version.signatures.items())
    return next((name for name, spec in specs if isinstance(spec, TextSpec)), None)


def _takes_made_up_inputs(version: ServedVersion, signature: ServedSignature) -> bool:
    has_run = signature.verdict is not None and signature.verdict.finding is not Finding.UNVERIFIED
    return has_run and not version.settings.warmup.samples


def _example(version: ServedVersion, signature: str, number: int | None = None) -> _Example:
    spec = version.signatures[signature].spec
    if isinstance(spec, TextSpec) and number is None:  # Those routes cannot name a version.
        path, fields = _TEXT_CALLS[spec.task]
        return _Example(path, {"model": version.name, **fields}, {}, 300 * (spec.task == "embed"))
    if any(x.dtype.startswith("complex") for x in (*spec.inputs.values(), *spec.outputs.values())):
        raise InvalidInput("JSON has no complex numbers")
    path = f"/v1/models/{version.name}{'' if number is None else f'/versions/{number}'}:predict"
    fields = {} if signature == version.default_signature else {"signature_name": signature}
    cut = 0 if _has_a_short_reply(spec) else 500
    if spec.streams or _has_sequences(version, spec):
        return _generating(version, spec, number, cut)
    if spec.examples:
        record = {name: rows[0] for name, rows in spec.examples.items()}
        return _Example(path, {**fields, "instances": [record]}, {}, cut)
    filled = _filled(spec)
    return _Example(path, fields if filled else {**fields, "inputs": {}}, filled, cut)


def _has_sequences(version: ServedVersion, spec: SessionSpec) -> bool:
    return spec.takes_sequence_id or version.settings.sequence is not None


def _generating(
    version: ServedVersion, spec: SessionSpec, number: int | None, cut: int
) -> _Example:
    """`predict` takes no step and gives one reply. A sequence here has a single step."""
    fields = {
        name: np.full(shape, value).tolist() for name, (value, shape) in _filled(spec).items()
    }
    if _has_sequences(version, spec):
        fields["parameters"] = {"sequence_id": "try", "sequence_start": True, "sequence_end": True}
    model = version.name if number is None else f"{version.name}/versions/{number}"
    return _Example(f"/v2/models/{model}/generate{'_stream' * spec.streams}", fields, {}, cut)


def _filled(spec: SessionSpec) -> dict[str, tuple[object, Sequence[int]]]:
    return {
        name: ("hello" if spec.inputs[name].dtype in STRING_DTYPES else 1, array.shape)
        for name, array in made_up_feeds(spec).items()
    }


def _curl(example: _Example, url: str) -> str:
    path, fields, filled, most_shown = example
    curl = f"curl -sS {shlex.quote(url + path)} -w '\\n'"
    cut = f" | cut -c -{most_shown}" if most_shown else ""
    if not filled:
        return f"{curl} -d {shlex.quote(json.dumps(fields))}{cut}"
    if sum(math.prod(shape) for _, shape in filled.values()) <= _MOST_SPELLED_OUT:
        values = {name: np.full(shape, value).tolist() for name, (value, shape) in filled.items()}
        body = json.dumps({**fields, "inputs": values}, separators=(",", ":"))
        return f"{curl} -d {shlex.quote(body)}{cut}"
    start = "".join(f"{key}={json.dumps(value)}, " for key, value in fields.items())
    program = f"import json; print(json.dumps(dict({start}inputs={_as_python(filled)})))"
    return f"python3 -c {shlex.quote(program)} | {curl} -d @-{cut}"


def _python(version: ServedVersion, signature: str, number: int | None) -> str:
    spec = version.signatures[signature].spec
    rows = {name: list(rows[:1]) for name, rows in spec.examples.items()}
    arguments = [json.dumps(version.name), repr(rows) if rows else _as_python(_filled(spec))]
    if signature != version.default_signature:
        arguments.append(f"signature={json.dumps(signature)}")
    if number is not None:
        arguments.append(f"version={number}")
    start, (model, feeds, *options) = "with Client({address}) as client", arguments
    if _has_sequences(version, spec):
        start += f", client.sequence({', '.join([model, *options])}) as call"
        call = f"call.{'stream' if spec.streams else 'run'}({feeds})"
    else:
        call = f"client.{'stream' if spec.streams else 'run'}({', '.join(arguments)})"
    return f"{start}:\n    print({'*' * spec.streams}{call})"


def _as_python(filled: Mapping[str, tuple[object, Sequence[int]]]) -> str:
    pairs = (f"{json.dumps(name)}: {_nested(*each)}" for name, each in filled.items())
    return f"{{{', '.join(pairs)}}}"


def _nested(value: object, shape: Sequence[int]) -> str:
    """Python for lists of that shape."""
    return f"[{_nested(value, shape[1:])}]*{shape[0]}" if shape else json.dumps(value)


def _has_a_short_reply(spec: SessionSpec) -> bool:
    rows = [(None,) if x.shape is None else x.shape[x.has_rows :] for x in spec.outputs.values()]
    sizes = (math.prod(size or _MOST_SPELLED_OUT for size in row) for row in rows)
    return sum(sizes) < _MOST_SPELLED_OUT
