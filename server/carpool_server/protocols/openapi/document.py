"""The OpenAPI document. The general routes are read from what is served, so none is left out."""

import re
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version as release_of

from carpool_batching import SessionError, SessionSpec
from carpool_server.protocols.common.uploads import upload_input
from carpool_server.protocols.openapi.schemas import (
    Json,
    example_columns,
    inputs_schema,
    listing,
    outputs_schema,
    record,
)
from carpool_server.serving.registry import Registry
from carpool_server.serving.served import ServedVersion
from carpool_server.transports.calls import Endpoints

# By the last part of a path.
_SUMMARIES = {
    "": "The status page",
    "status.json": "What the status page shows",
    "metrics": "Prometheus metrics",
    "live": "Whether the server is alive",
    "ready": "Whether it can take requests",
    "ping": "Whether the server can take requests",
    "v2": "The server's name, release and extensions",
    "infer": "Run a request of KServe's v2 protocol",
    "invocations": "Run a request as MLflow's scoring server takes it",
    "generate": "Run a request of flat JSON",
    "generate_stream": "Run a request of flat JSON, and stream the replies",
    "stats": "Triton's statistics",
    "config": "The model's Triton configuration",
    "{model}": "Describe a model",
    "{version}": "Describe a version",
    "models": "List the models",
    "metadata": "The model's signatures",
    "index": "List the models and their states",
    "load": "Load a model",
    "unload": "Unload a model",
    "predict": "Run a request",
    "classify": "Classify examples",
    "regress": "Regress examples",
    "embeddings": "Embed texts, as OpenAI's API does",
    "embed": "Embed texts, as TEI does",
    "rerank": "Order documents by how well they answer a query",
}
# One route serves all of these.
_TF_SERVING = [
    ("GET", "/v1/models"),
    *(
        (method, f"/v1/models/{{model}}{which}{ending}")
        for which in ("", "/versions/{version}", "/labels/{label}")
        for method, ending in (
            ("GET", ""),
            ("GET", "/metadata"),
            *(("POST", f":{verb}") for verb in ("predict", "classify", "regress")),
        )
    ),
]
_FAILURE = {"description": "The request failed. The body says why."}
_FILE = {"type": "string", "format": "binary"}


def document(registry: Registry, served: Endpoints, has_tokens: bool) -> Json:
    paths: dict[str, Json] = {}
    for name, entry in sorted(registry.entries.items()):
        if entry.unopened:
            paths |= _of_unopened(name)
        with suppress(SessionError):  # It is not loaded, or has no default signature.
            paths |= _of_model(registry.resolve(name, None, ""))
    routes = [(r.method, r.path) for r in served.http if r.method != "*" and ":" not in r.path]
    for method, path in routes + _TF_SERVING:
        if (method, path) == ("GET", "/") or not path.endswith("/"):
            operation = _general(method, path)
            if path in served.probes:
                operation["security"] = []
            paths.setdefault(path, {})[method.lower()] = operation
    tokens = {
        "security": [{"token": []}],
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }
    info = {"title": "Carpool", "version": release_of("carpool-serving")}
    return {"openapi": "3.1.0", "info": info, "paths": paths, **(tokens if has_tokens else {})}


def _general(method: str, path: str) -> Json:
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"\{(\w+)\}", path)
    ]
    ending = re.split("[/:]", path)[-1].replace("{label}", "{version}")
    body = {"content": {"application/json": {"schema": {"type": "object"}}}}
    return {
        "tags": ["server"],
        "summary": _SUMMARIES.get(ending, ending.capitalize()),
        "parameters": parameters,
        **({"requestBody": body} if method == "POST" else {}),
        "responses": {"200": {"description": "OK"}, "default": _FAILURE},
    }


def _of_unopened(name: str) -> dict[str, Json]:
    path = f"/v1/models/{name}:predict"
    why = f"Its tensors are not known until its first request, or GET /v2/models/{name}, loads it."
    own = {"tags": [name], "summary": f"Run {name}", "description": why}
    return {path: {"post": _general("POST", path) | own}}


def _of_model(version: ServedVersion) -> dict[str, Json]:
    spec = version.signature().spec
    tensors = [*spec.inputs.values(), *spec.outputs.values()]
    if any(tensor.dtype.startswith("complex") for tensor in tensors):
        return {}
    by_row = bool(spec.inputs) and all(tensor.has_rows for tensor in tensors)
    columns = example_columns(spec)
    if spec.streams or _has_sequences(version, spec):
        return _of_lasting(version, spec, columns)
    rows = columns and by_row and [{name: values[0] for name, values in columns.items()}]
    if by_row:
        reply = record({"predictions": listing(outputs_schema(spec, True))})
        predict = _operation(version, "instances", listing(inputs_schema(spec, True)), rows, reply)
    else:
        reply = record({"outputs": outputs_schema(spec, False)})
        predict = _operation(version, "inputs", inputs_schema(spec, False), columns, reply)
    if name := upload_input(spec):
        predict["requestBody"]["content"] |= {
            "application/octet-stream": {"schema": _FILE},
            "multipart/form-data": {"schema": record({name: _FILE})},
        }
    paths = {f"/v1/models/{version.name}:predict": {"post": predict}}
    if spec.is_table and by_row and "prediction" in spec.outputs:
        paths[f"/models/{version.name}/invocations"] = {"post": _invocations(version, spec, rows)}
    return paths


def _has_sequences(version: ServedVersion, spec: SessionSpec) -> bool:
    return spec.takes_sequence_id or version.settings.sequence is not None


def _of_lasting(version: ServedVersion, spec: SessionSpec, columns: Json | None) -> dict[str, Json]:
    """A model that streams or keeps sequences, which `predict` cannot do."""
    schema, example = inputs_schema(spec, False), columns
    if _has_sequences(version, spec):
        flags = {name: {"type": "boolean"} for name in ("sequence_start", "sequence_end")}
        step = record({"sequence_id": {"type": ["string", "integer"]}, **flags})
        schema["properties"]["parameters"] = step | {"required": ["sequence_id"]}
        schema["required"].append("parameters")
        whole = {"sequence_id": "example", **dict.fromkeys(flags, True)}
        example = None if columns is None else {**columns, "parameters": whole}
    reply = record({n: {"description": f"{x}, flattened"} for n, x in spec.outputs.items()}, False)
    operation = _described(version, schema, example, reply)
    if spec.streams:
        events = {"type": "string", "description": "An event for each reply, with its outputs"}
        operation["responses"]["200"]["content"] = {"text/event-stream": {"schema": events}}
    verb = "generate_stream" if spec.streams else "generate"
    return {f"/v2/models/{version.name}/{verb}": {"post": operation}}


def _invocations(version: ServedVersion, spec: SessionSpec, rows: object) -> Json:
    only = replace(spec, outputs={"prediction": spec.outputs["prediction"]})
    reply = record({"predictions": outputs_schema(only, False)})
    records = listing(inputs_schema(spec, True))
    operation = _operation(version, "dataframe_records", records, rows, reply)
    operation["requestBody"]["content"]["text/csv"] = {"schema": {"type": "string"}}
    return operation


def _operation(
    version: ServedVersion, key: str, schema: Json, example: object, reply: Json
) -> Json:
    return _described(version, record({key: schema}), example and {key: example}, reply)


def _described(version: ServedVersion, schema: Json, example: object, reply: Json) -> Json:
    content = {"schema": schema, **({"example": example} if example else {})}
    answer = {"description": "The answers", "content": {"application/json": {"schema": reply}}}
    return {
        "tags": [version.name],
        "summary": f"Run {version.name}",
        "requestBody": {"required": True, "content": {"application/json": content}},
        "responses": {"200": answer, "default": _FAILURE},
    }
