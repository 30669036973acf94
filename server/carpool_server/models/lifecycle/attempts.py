"""Carries out one attempt to load a version, on the thread that calls it."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from carpool_batching import Scheduler, SessionError
from carpool_server.backends import LoadError
from carpool_server.models.discovery.found import FoundVersion
from carpool_server.models.discovery.scanner import look_again
from carpool_server.models.lifecycle.recipes import Recipe
from carpool_server.models.lifecycle.version_state import Attempt, Failure
from carpool_server.models.loading.loader import load_version
from carpool_server.models.loading.pipelines import WaitingForModels, load_graph, seek_an_answer
from carpool_server.serving.registry import ModelEntry, Registry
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


class Loaded(NamedTuple):
    served: ServedVersion
    recipe: Recipe


@dataclass(frozen=True)
class Loading:
    registry: Registry
    scheduler: Scheduler
    hooks: LoadHooks
    timeout_s: float

    def run(self, attempt: Attempt) -> Loaded | Failure:
        """Never raises. A `Failure` holds no exception, whose frames would keep a model alive."""
        recipe = attempt.recipe
        try:
            if recipe.found.path is None:
                return Loaded(self._load(attempt), recipe)
            return self._load_whole(attempt)
        except WaitingForModels as error:
            return Failure(str(error), waiting_for=frozenset(error.names))
        except (LoadError, SessionError, SettingsError) as error:
            message = str(error)
        except BaseException as error:  # A model's own code may even call sys.exit.
            logger.exception("Loading model %s raised an unexpected error", attempt.name)
            message = " ".join(f"{type(error).__name__}: {error}".split())
        in_flux = recipe.found.path is not None and look_again(recipe.found) != recipe.found
        return Failure(message, passing=in_flux)

    def _load_whole(self, attempt: Attempt) -> Loaded:
        """Keeps only a copy whose files stood still while it loaded, as others may be half there.

        The exception is a Python model that writes to its folder: its files change during two
        loads in a row, and in neither of the pauses after them.
        """
        found = attempt.recipe.found
        for is_second in (False, True):
            with ExitStack() as unless_kept:
                served = self._load(attempt)
                unless_kept.callback(served.close)
                before, found = found, look_again(attempt.recipe.found)
                if found != before and not _is_quiet(found):
                    break
                if found != before and not (is_second and served.backend == "python"):
                    continue
                if found != before:
                    logger.warning(
                        "Model %s writes to its own folder, so it was loaded twice", attempt.name
                    )
                unless_kept.pop_all()
                return Loaded(served, replace(attempt.recipe, found=found))
        raise LoadError("its files changed while it loaded, as if they were still being copied")

    def _load(self, attempt: Attempt) -> ServedVersion:
        name, number, found = attempt.name, attempt.number, attempt.recipe.found
        settings = self.hooks.version_settings(attempt.recipe.settings, found.folder)
        replaces = bool(self.registry.entries.get(name, ModelEntry(name=name)).versions)
        if found.path is None:
            served = load_graph(name, number, settings, self.registry, self.scheduler)
            if replaces:
                seek_an_answer(served, self.registry)
        else:
            served = load_version(
                name,
                number,
                found.path,
                settings,
                self.scheduler,
                self.timeout_s,
                replaces,
                found.owns_folder,
            )
        try:
            self.hooks.before_publish(served, found.folder)
        except BaseException:
            served.close()
            raise
        return served


def _is_quiet(found: FoundVersion) -> bool:
    time.sleep(QUIET_SECONDS)
    return found.path is not None and look_again(found) == found
