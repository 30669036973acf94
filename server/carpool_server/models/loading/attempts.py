"""Turns a recipe into a version that is ready for requests, on the thread that calls it."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from carpool_batching import SessionError
from carpool_server.backends import LoadError
from carpool_server.models.discovery.scanner import look_again
from carpool_server.models.loading.context import LoadContext
from carpool_server.models.loading.loader import load_version
from carpool_server.models.loading.pipelines import WaitingForModels, load_pipeline, seek_an_answer
from carpool_server.models.recipes import Recipe
from carpool_server.serving.served import ServedVersion
from carpool_server.settings import ModelSettings, SettingsError

logger = logging.getLogger(__name__)

QUIET_SECONDS = 1.0
"""Files that stay the same for this long are taken to be no longer being copied."""


@dataclass(frozen=True)
class LoadHooks:
    """Both run on the loading thread, get the version's folder, and fail the load by raising."""

    version_settings: Callable[[ModelSettings, Path], ModelSettings] = lambda settings, _: settings
    """Gives the settings for one version, from those of its model."""
    before_publish: Callable[[ServedVersion, Path], object] = lambda version, _: None
    """Gets a version that is loaded and warm, before it takes requests."""


class FilesChanging(LoadError):
    """The next poll tries again, even if the files then look as they did."""


def attempt_load(
    recipe: Recipe, context: LoadContext, hooks: LoadHooks
) -> tuple[ServedVersion, Recipe] | LoadError:
    """Gives the version, and the recipe with the files as they were when it had loaded.

    It never raises. The error that it gives is a new one, without frames to keep a model alive.
    """
    load = partial(_load, recipe, context, hooks)
    try:
        return _from_still_files(load, recipe) if recipe.found.path else (load(), recipe)
    except WaitingForModels as error:
        return WaitingForModels(error.names, str(error))
    except (LoadError, SessionError, SettingsError) as error:
        message = str(error)
    except BaseException as error:  # A model's own code may even call sys.exit.
        logger.exception("Loading model %s raised an unexpected error", recipe.name)
        message = f"{type(error).__name__}: {error}"
    changed = recipe.found.path and look_again(recipe.found) != recipe.found
    return FilesChanging(message) if changed else LoadError(message)


def _from_still_files(
    load: Callable[[], ServedVersion], recipe: Recipe
) -> tuple[ServedVersion, Recipe]:
    """A copy whose files changed as it loaded may be half there, so it is loaded once more.

    If they change with that load too, but not after either, a Python model is writing them itself:
    by a path that leads past its private copy, such as one from the working directory.
    """
    for is_second in (False, True):
        served = load()
        if (found := look_again(recipe.found)) == recipe.found:
            return served, recipe
        recipe = replace(recipe, found=found)
        time.sleep(QUIET_SECONDS)
        are_still = found.path and look_again(found) == found
        if are_still and is_second and served.backend == "python":
            logger.warning("Model %s writes to its own folder, so it was loaded twice", served.name)
            return served, recipe
        served.close()
        if not are_still:
            break
    raise LoadError("its files changed while it loaded, as if they were still being copied")


def _load(recipe: Recipe, context: LoadContext, hooks: LoadHooks) -> ServedVersion:
    name, number, found, registry = recipe.name, recipe.number, recipe.found, context.registry
    settings = recipe.settings.model_copy(update={"class_names": recipe.class_names})
    settings = hooks.version_settings(settings, found.folder)
    replaces = any(version.name == name for version in registry.served_versions())
    is_as_it_slept = recipe.wakes and look_again(found) == found
    asleep = registry.entry(name).versions.get(number) if is_as_it_slept else None
    if found.path:
        served = load_version(
            name,
            number,
            found.path,
            settings,
            context,
            seek_an_answer=replaces and not asleep,
            owns_folder=found.owns_folder,
            asleep=asleep,
        )
    else:
        served = load_pipeline(name, number, settings, registry, context.scheduler)
        if replaces:
            seek_an_answer(served, registry)
    try:
        hooks.before_publish(served, found.folder)
    except BaseException:
        served.close()
        raise
    return served
