"""`ListModels` and `DescribeModel`."""

from collections.abc import Mapping, Sequence

from carpool_batching import SessionSpec, TensorSpec, made_up_feeds
from carpool_protos.tensors import DTYPE_NUMBERS, to_tensor
from carpool_protos.v1 import inference_pb2 as pb
from carpool_server.protocols.common import wire
from carpool_server.serving.registry import Registry


def list_models(registry: Registry, payload: bytes) -> bytes:
    response = pb.ListModelsResponse()
    for name, entry in sorted(registry.entries.items()):
        model = response.models.add(name=name, labels=entry.labels, error=entry.error)
        for number, status in sorted(entry.statuses_now().items()):
            state = f"VERSION_STATE_{status.state.name}"
            model.versions.add(version=number, state=state, error=status.error)
    return response.SerializeToString()


def describe_model(registry: Registry, max_request_bytes: int, payload: bytes) -> bytes:
    request = wire.parse(pb.DescribeModelRequest, payload)
    number = request.version if request.HasField("version") else None
    registry.open(request.model)
    resolve = registry.resolve if request.even_if_unready else registry.resolve_ready
    version = resolve(request.model, number, request.label)
    response = pb.DescribeModelResponse(
        name=version.name,
        version=version.number,
        backend=version.backend,
        default_signature=version.default_signature or "",
        max_request_bytes=max_request_bytes,
        revision=registry.revision(version),
        server_id=registry.id,
    )
    for name, signature in version.signatures.items():
        response.signatures.add(
            name=name,
            inputs=_described(signature.spec.inputs, {}),
            outputs=_described(signature.spec.outputs, version.settings.class_names),
            batching_mode=signature.mode,
            batching_note=signature.note,
            stateful=registry.is_stateful(version, name),
            loose_shapes=not signature.spec.strict_shapes,
            streams=signature.spec.streams,
            sequences=signature.has_sequences,
            is_table=signature.spec.is_table,
            examples=_examples(signature.spec),
        )
    return response.SerializeToString()


def _examples(spec: SessionSpec) -> list[pb.Tensor]:
    rows = max(map(len, spec.examples.values()), default=0)
    return [to_tensor(*named) for named in made_up_feeds(spec, rows).items()] if rows else []


def _described(
    tensors: Mapping[str, TensorSpec], class_names: Mapping[str, Sequence[str]]
) -> list[pb.TensorDescription]:
    return [
        pb.TensorDescription(
            name=name,
            dtype=DTYPE_NUMBERS[spec.dtype],
            shape=[-1 if size is None else size for size in spec.shape or ()],
            any_rank=spec.shape is None,
            optional=spec.optional,
            class_names=class_names.get(name),
        )
        for name, spec in tensors.items()
    ]
