"""Reads a found model's settings, less what a downloaded file has no right to ask for."""

import os
from collections.abc import Mapping
from typing import Any

from carpool_server.models.discovery.found import FoundModel
from carpool_server.models.discovery.permit import KEYS_THAT_LOAD_CODE, Power
from carpool_server.models.discovery.references import TritonReader
from carpool_server.settings import (
    ModelSettings,
    ServerSettings,
    SettingsError,
    read_model_settings,
)


def read_settings(
    model: FoundModel, server: ServerSettings, flags: Mapping[str, Any], triton: TritonReader
) -> tuple[ModelSettings, str]:
    """Gives them, and a note on what was left out. Raises `SettingsError`."""
    config, permit = model.triton_config, model.permit
    settings = read_model_settings(
        model.name,
        server,
        file=model.settings_file,
        translated=triton.translate(config, model.name) if config else None,
        flags=flags,
    )
    own = read_model_settings(model.name, server, flags=flags)
    if permit.hub_copy:
        for file in {*model.label_files, *settings.warmup.files}.difference(own.warmup.files):
            if not os.path.normpath(file).startswith(f"{os.path.normpath(permit.hub_copy)}/"):
                raise SettingsError(
                    f"its settings come from a hub, and name {file.name!r} outside the repository"
                )
    kept = {
        key: getattr(own.execution, key)
        for key in KEYS_THAT_LOAD_CODE
        if getattr(settings.execution, key) != getattr(own.execution, key)
    }
    if permit.most >= Power.IMPORTS or not kept:
        return settings, ""
    keys = " or ".join(f"`execution.{key}`" for key in kept)
    note = f"a downloaded {keys} is ignored, since " + permit.refusal("it", model.name)
    execution = settings.execution.model_copy(update=kept)
    return settings.model_copy(update={"execution": execution}), note
