"""Reads a found model's settings, less what a downloaded file has no right to ask for."""

import os
from collections.abc import Mapping
from typing import Any

from carpool_server.models.discovery.found import FoundModel
from carpool_server.models.discovery.permit import Power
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
    if permit.most >= Power.IMPORTS or settings.execution.imports == own.execution.imports:
        return settings, ""
    execution = settings.execution.model_copy(update={"imports": own.execution.imports})
    note = "a downloaded `execution.imports` is ignored, since " + permit.refusal("it", model.name)
    return settings.model_copy(update={"execution": execution}), note
