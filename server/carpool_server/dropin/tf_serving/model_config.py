"""`ModelServerConfig`: TF Serving's list of models, from a file or from a client."""

import os
import re
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from carpool_batching import Code, InvalidInput, SessionError
from carpool_server.models.manager import ModelManager
from carpool_server.models.sources import Source, SourceError
from carpool_server.protocols.common import wire
from carpool_server.protocols.tf_serving import messages
from carpool_server.serving.registry import Registry
from carpool_server.settings import ConfiguredModel, Layer, ServerSettings, SettingsError

_PLATFORM = "tensorflow"
_TENSORFLOW_MODEL_TYPE = 1
# What a client may add to a root that is a URL: no query, no escape, no way up and no second URL.
_PLAIN_SEGMENTS = re.compile(r"(/\w[\w.=+-]*)*/?", re.ASCII)


def configured_models(config: Any) -> dict[str, ConfiguredModel]:
    """Raises `InvalidInput` for a list that cannot be served."""
    if not config.HasField("model_config_list"):
        raise InvalidInput("the ModelServerConfig has no model_config_list")
    models: dict[str, dict[str, Any]] = {}
    for model in config.model_config_list.config:
        if model.name in models:
            raise InvalidInput(f"model {model.name!r} is listed multiple times")
        if problem := _problem(model):
            raise InvalidInput(f"model {model.name!r} {problem}")
        models[model.name] = {"path": model.base_path, "versions": _versions(model)}
    try:
        return Layer("model_config_list", {"models": models}).check(ServerSettings).models
    except SettingsError as error:
        raise InvalidInput(str(error)) from None


def with_settings(
    listed: Mapping[str, ConfiguredModel], by_name: Mapping[str, ConfiguredModel]
) -> dict[str, ConfiguredModel]:
    """The list gives each model's path and versions, and `by_name` any other settings."""
    return {
        name: by_name[name].model_copy(update={"path": model.path, "versions": model.versions})
        if name in by_name
        else model
        for name, model in listed.items()
    }


def why_unavailable(registry: Registry, name: str) -> str | None:
    entry = registry.entries.get(name)
    if entry is None:
        return "it has not been found"
    if entry.takes_requests:
        return None
    errors = [status.error for _, status in sorted(entry.statuses.items(), reverse=True)]
    return next(filter(None, [entry.error, *errors]), "no version of it has loaded")


class Reloader:
    """Replaces the server's models with those of a list.

    A model may be code, so a client may name only paths at or under `roots`; with none, clients
    cannot reload at all. `by_name` are settings that a model keeps whatever the list says.
    """

    def __init__(
        self,
        manager: ModelManager,
        registry: Registry,
        roots: Sequence[Source],
        by_name: Mapping[str, ConfiguredModel],
        *,
        allow_unavailable_labels: bool = False,
    ) -> None:
        self._manager = manager
        self._registry = registry
        self._roots = roots
        self._by_name = by_name
        self._allow_unavailable_labels = allow_unavailable_labels
        self._lock = threading.Lock()
        self.applied: Mapping[str, ConfiguredModel] | None = None
        """The last list that the manager took, whether or not its models loaded."""

    def handle_request(self, payload: bytes) -> bytes:
        if not self._roots:
            raise SessionError(
                Code.PERMISSION_DENIED,
                "reloading the config is off; the operator turns it on with "
                "--reload_config_roots, or with model_management for `carpool serve`",
            )
        request: Any = wire.parse(messages.ReloadConfigRequest, payload)
        models = configured_models(request.config)
        for name, model in models.items():
            if not any(_is_under(model.path or "", root) for root in self._roots):
                raise SessionError(
                    Code.PERMISSION_DENIED,
                    f"the base_path of model {name!r} is not under a folder that the operator "
                    "allows",
                )
        self.apply(models)
        return bytes(messages.ReloadConfigResponse(status={}).SerializeToString())

    def apply(self, models: Mapping[str, ConfiguredModel]) -> None:
        """Returns once loading has settled. What has loaded stays even if it then raises."""
        with self._lock:
            try:
                self._manager.reconfigure([], with_settings(models, self._by_name))
            except SourceError as error:
                raise InvalidInput(str(error)) from None
            self.applied = models
            self.check_available(models)

    def check_available(self, models: Mapping[str, ConfiguredModel]) -> None:
        for name, model in models.items():
            if reason := why_unavailable(self._registry, name):
                raise SessionError(
                    Code.UNKNOWN, f"model {name!r} did not become available: {reason}"
                )
            for label, number in model.versions.labels.items():
                is_served = number in self._registry.entries[name].versions
                if not is_served and not self._allow_unavailable_labels:
                    raise SessionError(
                        Code.FAILED_PRECONDITION,
                        f"label {label!r} names version {number} of model {name!r}, which is not "
                        "currently available for inference",
                    )


def _problem(model: Any) -> str | None:
    if model.model_type and model.model_platform:
        return "has both model_type and model_platform; give only model_platform"
    if model.model_platform != _PLATFORM and model.model_type != _TENSORFLOW_MODEL_TYPE:
        return (
            f"has model_platform {model.model_platform!r}; "
            f"use {_PLATFORM!r}, whatever the format of its files"
        )
    if not model.base_path.startswith("/") and not Source(model.base_path).is_remote:
        return f"has base_path {model.base_path!r}; expected an absolute path or a URL"
    if model.HasField("logging_config"):
        return (
            "has a logging_config: No request-logger-creator provided; remove that block, since "
            "Carpool does not record the contents of requests"
        )
    return None


def _versions(model: Any) -> dict[str, Any]:
    """Only what the list gives, so that the rest can come from the model's own settings file."""
    policy = model.model_version_policy
    versions: dict[str, Any] = {"labels": dict(model.version_labels)}
    match policy.WhichOneof("policy_choice"):
        case "latest":
            versions["latest"] = policy.latest.num_versions or 1
        case "all":
            versions["all"] = True
        case "specific":
            versions["specific"] = list(policy.specific.versions)
    return versions


def _is_under(path: str, root: Source) -> bool:
    base = root.location.rstrip("/")
    if root.is_remote:
        return path.startswith(base) and bool(_PLAIN_SEGMENTS.fullmatch(path, len(base)))
    # The same tidying as a source gets, so that what is checked is what is read.
    return path.startswith("/") and f"{os.path.normpath(path)}/".startswith(f"{base}/")
