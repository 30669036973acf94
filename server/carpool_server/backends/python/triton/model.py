"""Loads a `TritonPythonModel` in a worker, and gives it each batch as a list of requests."""

import asyncio
import importlib.util
import inspect
import json
import logging
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from carpool_batching import DEFAULT_OPTIONS, RunOptions, Session, SessionError, Tensors
from carpool_batching.core.dtypes import Array
from carpool_batching.core.errors import as_session_error
from carpool_batching.process.child import side_channel
from carpool_server.backends.options import DEFAULT_SIGNATURE, LoadError, LoadOptions
from carpool_server.backends.outputs import model_fault
from carpool_server.backends.python.triton import messages, utils
from carpool_server.backends.python.triton.config import ModelConfig, spec_of
from carpool_server.backends.python.triton.link import Link
from carpool_server.backends.python.triton.messages import NOTES, Entry
from carpool_server.backends.python.triton.requests import (
    FINAL,
    InferenceRequest,
    ResponseSender,
    received,
)
from carpool_server.backends.python.triton.values import (
    InferenceResponse,
    Tensor,
    TritonError,
    arrays_of,
)

_NOBODY = -1


class TritonSession(Session):
    def __init__(self, model: Any, config: Mapping[str, Any], options: LoadOptions) -> None:
        self.spec = self._spec = spec_of(config, options)
        self._model = model
        self._link = Link.current
        self._loop: asyncio.AbstractEventLoop | None = None
        self._sent: dict[int, Future[InferenceResponse | None]] = {}
        rows = [-1] * (config["max_batch_size"] > 0)
        self._reshapes = {
            side: {
                x["name"]: [[*rows, *x["dims"]], [*rows, *x["reshape"]["shape"]]][::way]
                for x in config[side]
                if "reshape" in x
            }
            for side, way in (("input", 1), ("output", -1))
        }
        batching = config.get("sequence_batching", {})
        self._keeps_rows = bool(rows) and "oldest" not in batching
        self._idle_controls = {
            given["name"]: next((v[0] for k, v in control.items() if "false" in k and v), 0)
            for given in batching.get("control_input", ())
            for control in given["control"]
        }
        self._link.shared_threads.add(threading.get_ident())

    def run(
        self,
        feeds: Tensors,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Tensors:
        requests = self._requests(dict(feeds))
        listed = self._in_slots(requests) if requests[0]._entry.slot is not None else requests
        try:
            if self._spec.streams:
                return self._start(requests, listed)
            responses = self._responses(listed)
        except Exception as error:
            raise self._told(error, len(requests)) from error
        finally:
            self._sent.clear()
            if self._link.cancelled:
                self._link.forget_cancellations(max(request._number for request in requests))
        if listed is not requests:
            responses = [responses[listed.index(request)] for request in requests]
        return _joined([self._answer(response) for response in responses])

    def close(self) -> None:
        model, self._model = self._model, None
        try:
            if finalize := getattr(model, "finalize", None):
                finalize()
        except Exception:
            self._link.send(["log", logging.ERROR, f"finalize failed: {traceback.format_exc()}"])

    def _requests(self, feeds: dict[str, Array]) -> list[InferenceRequest]:
        if NOTES in feeds:
            entries = [Entry(*each) for each in messages.from_tensor(feeds.pop(NOTES))]
        else:  # A warm-up.
            entries = [Entry(_NOBODY, [""], None, list(self._spec.outputs), "")]
        arrays = _reshaped(feeds, self._reshapes["input"])
        named = [(name, arrays[name]) for name in self._spec.inputs if name in arrays]
        requests, end, sender = [], 0, self._sender
        for entry in entries:
            for number, request_id in enumerate(entry.ids, entry.number):
                if entry.rows is None:
                    inputs = [Tensor(name, array) for name, array in named]
                else:
                    start, end = end, end + entry.rows
                    inputs = [Tensor(name, array[start:end]) for name, array in named]
                requests.append(received(entry, number, request_id, inputs, sender))
        return requests

    def _in_slots(self, requests: list[InferenceRequest]) -> list[InferenceRequest]:
        """Under `direct` a sequence keeps its place in the list, and the gaps are not ready."""
        if not self._keeps_rows:
            return requests
        by_slot = {request._entry.slot or 0: request for request in requests}

        def gap() -> InferenceRequest:
            inputs = [
                Tensor(x.name(), np.full_like(x.as_numpy(), self._idle_value(x)))
                for x in requests[0].inputs()
            ]
            return received(Entry(_NOBODY, (), 1, (), ""), _NOBODY, "", inputs, self._sender)

        return [by_slot.get(slot) or gap() for slot in range(max(by_slot) + 1)]

    def _idle_value(self, like: Tensor) -> object:
        return b"" if like.as_numpy().dtype.hasobject else self._idle_controls.get(like.name(), 0)

    def _responses(self, requests: list[InferenceRequest]) -> list[Any]:
        returned = self._model.execute(requests[:])
        if inspect.iscoroutine(returned):
            returned = self._on_loop(returned).result()
        if returned is None and any(request._sender for request in requests):
            returned = [None] * len(requests)
        if not isinstance(returned, list) or len(returned) != len(requests):
            found = f"{len(returned)}" if isinstance(returned, list) else type(returned).__name__
            raise model_fault(
                f"execute must return a list of {len(requests)} responses, not {found}"
            )
        if not self._sent:
            return returned
        numbers = [request._number for request in requests]
        for request in requests:  # So that a sender which the model has dropped is noticed.
            request._sender = None
        return [
            self._sent[number].result() if response is None and number in self._sent else response
            for number, response in zip(numbers, returned, strict=True)
        ]

    def _start(self, requests: list[InferenceRequest], listed: list[InferenceRequest]) -> Tensors:
        numbers = [request._number for request in requests if request._number != _NOBODY]
        senders = [request.get_response_sender() for request in requests]
        self._link.accept(numbers)

        def fail(error: BaseException | None) -> None:
            if error is None:
                return
            told = InferenceResponse(error=TritonError(self._told(error, len(senders)).message))
            for sender in senders:
                with suppress(utils.TritonModelException):  # It has had its last response.
                    sender.send(told, FINAL)

        try:
            returned = self._model.execute(listed[:])
            if inspect.iscoroutine(returned):  # The next batch need not wait for it.
                self._on_loop(returned).add_done_callback(lambda done: fail(done.exception()))
            elif returned is not None:
                raise model_fault("execute must return None, since the model is decoupled")
        except Exception as error:
            fail(error)
            if not numbers:  # A warm-up.
                raise
            return {NOTES: messages.as_tensor([None] * len(requests))}
        self._link.send(["returned", numbers])
        return {}

    def _on_loop(self, coroutine: Any) -> Future[Any]:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            thread = threading.Thread(target=self._loop.run_forever, name="execute", daemon=True)
            thread.start()
            self._link.shared_threads.add(thread.ident or 0)
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _sender(self, number: int) -> ResponseSender:
        if self._spec.streams:
            return ResponseSender(number, partial(self._reply, number))
        sent = self._sent[number] = Future()

        def deliver(response: InferenceResponse | None, is_last: bool) -> None:
            if not sent.done():
                sent.set_result(response)

        return ResponseSender(number, deliver)

    def _reply(self, number: int, response: InferenceResponse | None, is_last: bool) -> None:
        self._link.reply(number, None if response is None else self._answer(response), is_last)

    def _answer(self, response: object) -> Tensors | SessionError:
        if not isinstance(response, InferenceResponse):
            return model_fault(f"execute gave {type(response).__name__}, not an InferenceResponse")
        if error := response._error:
            return error.told()
        try:
            arrays = _reshaped(arrays_of(response._tensors), self._reshapes["output"])
            return messages.annotated(arrays, response._parameters)
        except (AttributeError, ValueError) as raised:
            return model_fault(f"the model gave a bad output: {raised}")

    def _told(self, error: BaseException, callers: int) -> SessionError:
        """Its text may quote any request of the batch."""
        if callers == 1:
            return as_session_error(error)
        trace = "".join(traceback.format_exception(error))
        self._link.send(["log", logging.WARNING, f"A batch of {callers} requests failed: {trace}"])
        return model_fault("the batch that held this request failed; the log has the cause")


def _reshaped(arrays: Tensors, changes: Mapping[str, Sequence[Sequence[int]]]) -> Tensors:
    """The free dimensions of the two shapes pair up in order."""
    if not changes:
        return arrays
    arrays = dict(arrays)
    for name in changes.keys() & arrays.keys():
        (before, after), shape = changes[name], arrays[name].shape
        free = [size for wanted, size in zip(before, shape, strict=True) if wanted == -1]
        arrays[name] = arrays[name].reshape([free.pop(0) if n == -1 else n for n in after])
    return arrays


def _joined(answers: Sequence[Tensors | SessionError]) -> Tensors:
    good = [each for each in answers if not isinstance(each, SessionError | messages.Annotated)]
    if len(good) == len(answers):
        if len(good) == 1:
            return good[0]
        forms = {tuple([(name, x.dtype, x.shape) for name, x in each.items()]) for each in good}
        rows = {x.shape[:1] for x in good[0].values()}
        if len(forms) == len(rows) == 1 and rows != {()}:
            return {name: np.concatenate([each[name] for each in good]) for name in good[0]}
    return {NOTES: messages.as_tensor([*map(messages.remark_on, answers)])} | {
        f"{place}/{name}": array
        for place, answer in enumerate(answers)
        for name, array in messages.tensors_of(answer).items()
    }


def load(path: Path, options: LoadOptions) -> dict[str, Session]:
    """The process is the model's own, so its files are imported as a script's would be."""
    Link.current = Link(side_channel())
    as_original = options.frozen.as_original if options.frozen else str
    folder = Path(as_original(str(path.parent)))
    utils.model_dir = str(folder)
    sys.modules["triton_python_backend_utils"] = utils
    sys.dont_write_bytecode = True
    top = path.parent.parent if folder.name.isdigit() else path.parent
    sys.path += [str(path.parent), str(top)]
    empty = {"name": options.name, "max_batch_size": 0, "input": [], "output": [], "parameters": {}}
    config = empty | json.loads(options.triton_config or "{}")
    try:
        model_class = _imported(path).TritonPythonModel
        if complete := getattr(model_class, "auto_complete_config", None):
            config = (complete(given := ModelConfig(config)) or given).as_dict()
        model = model_class()
        if not callable(getattr(model, "execute", None)):
            raise LoadError("TritonPythonModel needs a method `execute`")
        session = TritonSession(model, config, options)
        if initialize := getattr(model, "initialize", None):
            initialize(_arguments(config, folder, options))
    except LoadError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if Path(f.filename).is_relative_to(top)][-1:]
        place = "".join(f"{Path(f.filename).name}, line {f.lineno}: " for f in own)
        raise LoadError(f"{place}{type(error).__name__}: {error}") from error
    return {DEFAULT_SIGNATURE: session}


def _imported(path: Path) -> Any:
    """As a module of a package, so that relative imports work too."""
    package = ModuleType("_triton_model")
    package.__path__ = [str(path.parent)]
    sys.modules[package.__name__] = package
    spec = importlib.util.spec_from_file_location(f"{package.__name__}.model", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _arguments(config: Mapping[str, Any], folder: Path, options: LoadOptions) -> dict[str, str]:
    is_numbered, gpu = folder.name.isdigit(), options.cuda_index()
    places_itself = any(group["kind"] == "KIND_MODEL" for group in config.get("instance_group", ()))
    return {
        "model_config": json.dumps(config),
        "model_name": options.name,
        "model_version": folder.name if is_numbered else "1",
        "model_repository": str(folder.parent if is_numbered else folder),
        "model_instance_name": f"{options.name}_0_{options.instance}",
        "model_instance_kind": "GPU" if gpu is not None else "MODEL" if places_itself else "CPU",
        "model_instance_device_id": str(gpu or 0),
    }
