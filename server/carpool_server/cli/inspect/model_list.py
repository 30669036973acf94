"""TF Serving's list of models, for a dry run of the move."""

import os
from collections.abc import Sequence
from pathlib import Path

from carpool_server.cli.common.errors import UserError
from carpool_server.dropin.tf_serving.files import read_model_config
from carpool_server.dropin.tf_serving.model_config import with_settings
from carpool_server.models.sources import Source
from carpool_server.settings import ServerSettings


def with_listed_models(settings: ServerSettings, file: Path) -> ServerSettings:
    listed = with_settings(read_model_config(file), settings.models)
    return settings.model_copy(update={"models": settings.models | listed})


def unread_lists(sources: Sequence[Source]) -> list[str]:
    """A warning for each list that lies in a repository. One given as a model is a mistake."""
    paths = [Path(source.location) for source in sources if not source.is_remote]
    for path in paths:
        if path.suffix == ".config" and os.path.isfile(path):  # noqa: PTH113
            raise UserError(f"TF Serving's list is not a model; give --model_config_file={path}")
    lists = filter(os.path.isfile, (path / "models.config" for path in paths))
    return [f"TF Serving's list is read only with --model_config_file={file}" for file in lists]
