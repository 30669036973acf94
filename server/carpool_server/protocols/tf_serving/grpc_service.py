"""`PredictionService` and `ModelService`. No inference method holds a thread while it waits."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from carpool_batching import CancellationToken, Result, SessionError
from carpool_batching.core.layout import Buffer
from carpool_batching.core.task import CallbackTask, Outcome, Plan, Task
from carpool_server.protocols.common import wire
from carpool_server.protocols.common.question import answer_with
from carpool_server.protocols.tf_serving import apis, describe, messages
from carpool_server.protocols.tf_serving.apis import header_for, model_spec, unnamed
from carpool_server.protocols.tf_serving.examples import (
    CLASSIFICATION,
    REGRESSION,
    Examples,
    Method,
    read_examples,
)
from carpool_server.protocols.tf_serving.multi_inference import (
    InferenceTask,
    read_tasks,
    submit_together,
)
from carpool_server.protocols.tf_serving.predict import PredictDecoder
from carpool_server.protocols.tf_serving.shared import Shared, TfQuestion
from carpool_server.serving.gateway import Header
from carpool_server.serving.registry import NotLoaded, UnknownVersion, Unopened
from carpool_server.serving.served import ServedVersion
from carpool_server.transports.calls import Call, Endpoints, UnaryHandler
from carpool_server.transports.errors import for_the_caller


def grpc_endpoints(shared: Shared, reload_config: Callable[[bytes], bytes]) -> Endpoints:
    inference = _Inference(shared)
    prediction = f"/{messages.PREDICTION_SERVICE.full_name}/"
    model = f"/{messages.MODEL_SERVICE.full_name}/"
    reload = model + "HandleReloadConfigRequest"
    methods: dict[str, UnaryHandler] = {
        apis.CLASSIFY: partial(inference.on_examples, CLASSIFICATION),
        apis.REGRESS: partial(inference.on_examples, REGRESSION),
        apis.MULTI_INFERENCE: inference.multi_inference,
    }
    predict: UnaryHandler = partial(answer_with, PredictDecoder(shared).decode)
    if shared.options.check_method_names:
        predict = partial(_once_open, shared, predict)
    return Endpoints(
        hot={
            prediction + apis.PREDICT: predict,
            **{prediction + api: partial(_once_open, shared, h) for api, h in methods.items()},
        },
        cold={
            prediction + apis.METADATA: partial(_metadata, shared),
            model + apis.STATUS: partial(_status, shared),
            reload: reload_config,
        },
        services=[messages.PREDICTION_SERVICE, messages.MODEL_SERVICE],
        management={reload},
    )


def _once_open(
    shared: Shared, handler: UnaryHandler, call: Call, payload: bytes
) -> CancellationToken | None:
    """For a method that needs the model's signatures to read its request."""

    def fail(outcome: Outcome) -> None:
        assert isinstance(outcome, SessionError)
        call.fail(outcome)

    def resume(task: Task) -> None:
        if work := handler(call, payload):
            task.on_cancel(work.cancel)
        shared.gateway.wake()

    try:
        return handler(call, payload)
    except Unopened as error:
        room = error.version.room
    task = CallbackTask(Plan(layout=(), fetches=(), nbytes=len(payload)), (), fail, call.deadline)
    room.enter(task, resume)
    return task


class _Inference:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._options = shared.options
        self._submit = shared.gateway.submit

    def on_examples(self, method: Method, call: Call, payload: bytes) -> CancellationToken:
        header = unnamed(method.api)
        with self._shared.arrival(header) as arrival:
            request: Any = wire.parse(method.request, payload)
            arrival.header = header = header_for(method.api, request)
            fetches = self._shared.fetches(self._shared.resolve(header), header.signature, method)
            examples = read_examples(request.input, self._options.max_request_bytes)
        header = header._replace(layout=examples.layout, fetches=fetches)
        question = _ExamplesQuestion(self._shared, header, method, examples.rows)
        return question.submit(call, examples.buffers, b"")

    def multi_inference(self, call: Call, payload: bytes) -> CancellationToken:
        header = unnamed(apis.MULTI_INFERENCE)
        with self._shared.arrival(header) as arrival:
            request: Any = wire.parse(messages.MultiInferenceRequest, payload)
            tasks = read_tasks(request)
            arrival.header = header = header_for(header.api, request.tasks[0])
            examples = read_examples(request.input, self._options.max_request_bytes)
        submit = partial(self._submit, buffers=examples.buffers, deadline=call.deadline)
        answer = partial(self._answer_tasks, call, header, tasks, examples.rows)
        while True:
            headers = self._pinned(header, tasks, examples)
            try:
                return submit_together(submit, headers, answer)
            except (NotLoaded, UnknownVersion):
                continue  # It was replaced after it was looked up, so look again.
            except SessionError as error:
                raise self._shared.failed(header, error, submitted=False) from None

    def _pinned(
        self, header: Header, tasks: Sequence[InferenceTask], examples: Examples
    ) -> list[Header]:
        """A header for each task. They name one version, so a swap cannot come between them.

        A lone task has none to agree with, so it is left free for a version that is on trial.
        """
        headers, registry = [], self._shared.gateway.registry
        with self._shared.arrival(header) as arrival:
            share = registry.pick(header.model, header.version, header.label)
            version = share.served if share else self._shared.resolve(header)
            tryout = registry.tryout(version, header.version, header.label)
            is_free = len(tasks) == 1 and (share.tryout if share else tryout)
            for signature, method in tasks:
                arrival.header = header = header._replace(signature=signature)
                fetches = self._shared.fetches(version, signature, method)
                free = header._replace(layout=examples.layout, fetches=fetches)
                pinned = free._replace(version=version.number, label="", picked=free.is_shared_out)
                headers.append(free if is_free else pinned)
        return headers

    def _answer_tasks(
        self,
        call: Call,
        header: Header,
        tasks: Sequence[InferenceTask],
        rows: int,
        outcomes: Sequence[Outcome],
        version: ServedVersion,
    ) -> None:
        response = messages.MultiInferenceResponse()
        for (signature, method), outcome in zip(tasks, outcomes, strict=True):
            try:
                if isinstance(outcome, Result):
                    result = {method.result_field: method.result(outcome, rows)}
                    response.results.add(model_spec=_spec(version, signature), **result)
                    continue
            except Exception as error:
                outcome = for_the_caller(error)
            call.fail(self._shared.failed(header, outcome, submitted=False))
            return
        if self._options.metrics:
            self._options.metrics.count_examples(version.name, rows)
        call.reply(response.SerializeToString())


class _ExamplesQuestion(TfQuestion):
    def __init__(self, shared: Shared, header: Header, method: Method, rows: int) -> None:
        super().__init__(shared, header)
        self._method, self._rows = method, rows

    def parts(self, result: Result, version: ServedVersion) -> None:
        return None

    def built(self, result: Result, version: ServedVersion) -> Sequence[Buffer]:
        method, spec = self._method, _spec(version, self.header.signature)
        response = method.response(model_spec=spec, result=method.result(result, self._rows))
        return [response.SerializeToString()]


def _spec(version: ServedVersion, signature: str) -> dict[str, Any]:
    return model_spec(version.name, version.number, signature or version.default_signature)


def _metadata(shared: Shared, payload: bytes) -> bytes:
    header = unnamed(apis.METADATA)
    try:
        request: Any = wire.parse(messages.GetModelMetadataRequest, payload)
        header = header_for(header.api, request)
        shared.gateway.registry.open(header.model)
        response = describe.model_metadata(shared.resolve(header), list(request.metadata_field))
    except SessionError as error:
        raise shared.failed(header, error, submitted=False) from None
    return bytes(response.SerializeToString())


def _status(shared: Shared, payload: bytes) -> bytes:
    header = unnamed(apis.STATUS)
    try:
        header = header_for(header.api, wire.parse(messages.GetModelStatusRequest, payload))
        response = describe.model_status(shared.gateway.registry, header.model, header.version)
    except SessionError as error:
        raise shared.failed(header, error, submitted=False) from None
    return bytes(response.SerializeToString())
