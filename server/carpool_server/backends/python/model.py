"""Python models: a file with a `class Model`."""

import copy
import difflib
import inspect
import logging
import threading
import traceback
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from carpool_batching import (
    DEFAULT_OPTIONS,
    RunOptions,
    Session,
    SessionClosed,
    SessionSpec,
    Tensors,
    TensorSpec,
)
from carpool_batching.core.session import refuse_targets
from carpool_server.backends.options import DEFAULT_SIGNATURE, LoadError, LoadOptions
from carpool_server.backends.outputs import conform_output, model_fault
from carpool_server.backends.python.generators import Generators
from carpool_server.backends.python.imports import ModelPackage, active_package

logger = logging.getLogger(__name__)

# No caller's sequence has this id.
_WARM_UP_STEP: dict[str, Any] = {"sequence_id": 0, "sequence_start": True, "sequence_end": True}


class PythonSession(Session):
    spec: SessionSpec

    def __init__(self, model: Any, spec: SessionSpec, package: ModelPackage) -> None:
        self.spec = spec
        self._model = model
        self._package = package
        self._entered = threading.Lock()
        self._generators = Generators(partial(self._conform, fetches=None))
        self._told = _sequence_arguments(model, spec.inputs)
        if spec.streams or spec.takes_sequence_id:
            self._call = self._call_or_take_turn  # type: ignore[method-assign]

    def run(
        self,
        feeds: Tensors,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Tensors:
        refuse_targets(targets)
        # `x *= 2` is ordinary numpy, so the model gets arrays that it can write to.
        writable = {name: x if x.flags.behaved else x.copy() for name, x in feeds.items()}
        with self._entered:
            if self._model is None:
                raise SessionClosed
            token = active_package.set(self._package)
            try:
                return self._call(writable, fetches, options.parameters)
            except SystemExit as error:
                raise model_fault(f"the model called exit({error.code!r})") from error
            finally:
                active_package.reset(token)

    def _call(
        self, feeds: Tensors, fetches: Sequence[str] | None, parameters: Mapping[str, Any]
    ) -> Tensors:
        return self._conform(self._model.run(**feeds), fetches)

    def _call_or_take_turn(
        self, feeds: Tensors, fetches: Sequence[str] | None, parameters: Mapping[str, Any]
    ) -> Tensors:
        if parameters.get("turn") == "forget":
            self._forget(parameters["sequence_id"])
            return {}
        if "turn" in parameters:
            return self._generators.turn(parameters)
        step = _WARM_UP_STEP | {key: parameters[key] for key in _WARM_UP_STEP if key in parameters}
        is_kept = False
        try:
            returned = self._model.run(**feeds, **{name: step[name] for name in self._told})
            if self.spec.streams:
                outputs = self._generators.start(returned, parameters)
            else:
                outputs = self._conform(returned, fetches)
            is_kept = "sequence_id" in parameters
            return outputs
        finally:
            if self._told and step["sequence_start"] and not is_kept:
                self._forget(step["sequence_id"])

    def _forget(self, sequence_id: object) -> None:
        try:
            if end_sequence := getattr(self._model, "end_sequence", None):
                end_sequence(sequence_id)
        except Exception:
            logger.exception("Model.end_sequence failed in %s", self._package.folder)

    def close(self) -> None:
        with self._entered:
            model, self._model = self._model, None
            if model is not None:
                self._generators.close()
                _close(model, self._package)

    def _conform(self, returned: object, fetches: Sequence[str] | None) -> Tensors:
        declared = self.spec.outputs
        if not isinstance(returned, Mapping):
            raise model_fault(
                f"Model.run returned {type(returned).__name__}, "
                f"expected a dict with the keys {list(declared)}"
            )
        if returned.keys() != declared.keys():
            raise model_fault(
                f"Model.run returned the outputs {list(returned)}, but declares {list(declared)}"
            )
        return {
            name: conform_output(name, returned[name], declared[name])
            for name in fetches or declared
        }


def load(path: Path, options: LoadOptions) -> dict[str, Session]:
    # The file itself may be a link into a cache, where it has no siblings.
    package = ModelPackage(path.parent.resolve(), options.frozen)
    token = active_package.set(package)
    model = None
    try:
        model_class = getattr(package.import_file(path.name), "Model", None)
        if not isinstance(model_class, type):
            raise LoadError(
                f"{path.name} must define `class Model`, with inputs, outputs and run"
                + _if_for_a_pickle(path)
            )
        model = model_class(**_constructor_arguments(model_class, options))
        inputs, outputs = _declared(model, "inputs"), _declared(model, "outputs")
        spec = SessionSpec(
            inputs,
            outputs,
            stateful=_is_stateful(model),
            streams=inspect.isgeneratorfunction(inspect.unwrap(getattr(model, "run", len))),
            takes_sequence_id=bool(_sequence_arguments(model, inputs)),
        )
        _check_run(model, spec)
    except (Exception, SystemExit) as error:
        _close(model, package)
        if isinstance(error, LoadError):
            raise
        raise LoadError(_explain(error, package)) from error
    finally:
        active_package.reset(token)
    return {DEFAULT_SIGNATURE: PythonSession(model, spec, package)}


def _if_for_a_pickle(script: Path) -> str:
    pickles = sorted(file for kind in ("joblib", "pkl") for file in script.parent.glob(f"*.{kind}"))
    if not pickles or script.name == "model.py":
        return ""
    return f"; if {pickles[0].name} is the model, call it model{pickles[0].suffix}"


def _close(model: object, package: ModelPackage) -> None:
    token = active_package.set(package)
    try:
        if close := getattr(model, "close", None):
            close()
    except Exception:
        logger.exception("Model.close failed in %s", package.folder)
    finally:
        active_package.reset(token)
        package.close()


def _constructor_arguments(model_class: type, options: LoadOptions) -> dict[str, Any]:
    parameters = inspect.signature(model_class).parameters.values()
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    required = [name for name, p in named.items() if p.default is p.empty]
    arguments = copy.deepcopy(dict(options.attrs))
    if options.cuda_index() is not None or "device" in required:
        if "device" not in named:
            raise options.missing_device("Model.__init__ has no `device` argument to receive it")
        arguments.setdefault("device", options.device)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    for name in arguments:
        if name not in named and not takes_any:
            nearest = difflib.get_close_matches(name, named, n=1)
            hint = f"did you mean {nearest[0]!r}?" if nearest else f"it takes {list(named)}"
            raise LoadError(f"[attrs] has {name!r}, which Model.__init__ does not take; {hint}")
    for name in required:
        if name not in arguments:
            raise LoadError(f"Model.__init__ needs {name!r}; set it under [attrs]")
    return arguments


def _declared(model: object, attribute: str) -> dict[str, TensorSpec]:
    tensors = getattr(model, attribute, None)
    example = "such as {'x': TensorSpec('float32', (None, 16))}"
    if not isinstance(tensors, Mapping) or (attribute == "outputs" and not tensors):
        raise LoadError(f"Model.{attribute} must be a dict {example}, not {tensors!r}")
    for name, spec in tensors.items():
        if not isinstance(name, str) or not isinstance(spec, TensorSpec):
            raise LoadError(
                f"Model.{attribute} must map names to specs, {example}, not {name!r} to {spec!r}"
            )
    return dict(tensors)


def _is_stateful(model: object) -> bool:
    stateful = getattr(model, "stateful", False)
    if not isinstance(stateful, bool):
        raise LoadError(f"Model.stateful must be True or False, not {stateful!r}")
    return stateful


def _sequence_arguments(model: object, inputs: Mapping[str, TensorSpec]) -> list[str]:
    """The parameters of `run` that are told of its sequence."""
    run = getattr(model, "run", None)
    taken = inspect.signature(run).parameters if callable(run) else ()
    return [name for name in _WARM_UP_STEP if name in taken and name not in inputs]


def _check_run(model: object, spec: SessionSpec) -> None:
    run = getattr(model, "run", None)
    if not callable(run):
        raise LoadError("Model needs a method `run`, which takes the inputs by name")
    if inspect.iscoroutinefunction(run) or inspect.isasyncgenfunction(run):
        raise LoadError("Model.run must be an ordinary method, not `async def`")
    told = _sequence_arguments(model, spec.inputs)
    for names in (list(spec.inputs), list(spec.required)):
        try:
            inspect.signature(run).bind(**dict.fromkeys([*names, *told]))
        except TypeError as error:
            raise LoadError(
                f"Model.run cannot be called with the inputs {names}: {error}"
            ) from None


def _explain(error: BaseException, package: ModelPackage) -> str:
    """One line, with the innermost place in the model's own files."""
    places = [(f.filename, f.lineno) for f in traceback.extract_tb(error.__traceback__)]
    text = str(error).replace(f"{package.name}.", "")
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
        text = error.msg
    elif isinstance(error, FileNotFoundError) and (package.folder / str(error.filename)).exists():
        text += "; to open a file next to the model, start from Path(__file__).parent"
    as_original = package.frozen.as_original if package.frozen else str
    folder = as_original(f"{package.folder}/")
    own = [
        f"{file.relative_to(folder)}, line {line}: "
        for name, line in places
        if (file := Path(as_original(name))).is_relative_to(folder) and "site-packages" not in name
    ]
    return f"{''.join(own[-1:])}{type(error).__name__}: {text}"
