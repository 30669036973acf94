"""Makes a version that is ready for requests out of a model's files and its settings."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from carpool_batching import Instances, Scheduler, Session, SessionError, Verdict
from carpool_server.backends import Backend, LoadError, backend_for
from carpool_server.models.loading.blueprint import Blueprint
from carpool_server.models.loading.class_names import with_fitting_names
from carpool_server.models.loading.copies import Copies
from carpool_server.models.loading.declared import check_names
from carpool_server.models.loading.modes import Choice, choice_for, choose_mode
from carpool_server.models.loading.rehearsal import Rehearsal
from carpool_server.serving.meters import VersionMeters
from carpool_server.serving.served import ServedSignature, ServedVersion
from carpool_server.settings import ModelSettings, SettingsError

logger = logging.getLogger(__name__)


def load_version(
    name: str,
    number: int,
    path: Path,
    settings: ModelSettings,
    scheduler: Scheduler,
    timeout_s: float | None = None,
    seek_an_answer: bool = False,
    owns_folder: bool = False,
) -> ServedVersion:
    """Loads, checks and warms it. If it raises `LoadError`, it leaves nothing behind.

    A worker process that takes `timeout_s` to load is killed. A thread cannot be.
    """
    backend, meters = backend_for(path), VersionMeters()
    with ExitStack() as on_failure:

        def load(settings: ModelSettings) -> tuple[Copies, dict[str, Blueprint]]:
            copies = Copies(name, path, backend, settings, pool.options, timeout_s, owns_folder)
            on_failure.callback(copies.close)
            copies.load()
            return copies, _blueprints(copies, settings, backend)

        try:
            pool = scheduler.pool(settings.execution.pool)
            copies, blueprints = load(settings)
            rehearsal = Rehearsal(copies, blueprints, settings)
            rehearsal.run(seek_an_answer)
            choices = rehearsal.choices
            may_keep_state = backend.name == "python" and settings.execution.stateful is None
            if rehearsal.unsteady and may_keep_state:
                copies.close()  # Its state has seen the rehearsal.
                execution = settings.execution.model_copy(update={"stateful": True})
                settings = settings.model_copy(update={"execution": execution})
                copies, blueprints = load(settings)
                choices = _as_stateful(copies, blueprints, min(rehearsal.unsteady))
                logger.info("Model %s version %d is taken to be stateful", name, number)
            instances = Instances(copies.runs_at_once)
            signatures = {
                key: _served(
                    f"Model {name} version {number}",
                    blueprints[key],
                    copies.session(key),
                    choice,
                    scheduler=scheduler,
                    pool=pool.name,
                    instances=instances,
                    observer=meters,
                )
                for key, choice in choices.items()
            }
        except (SessionError, SettingsError, ValueError) as error:
            raise LoadError(str(error)) from error
        on_failure.pop_all()
    meters.has_answered = rehearsal.answered
    workers = copies.workers
    return ServedVersion(
        name=name,
        number=number,
        backend=backend.name,
        settings=with_fitting_names(settings, (each.spec for each in signatures.values()), name),
        signatures=signatures,
        meters=meters,
        rehearsal_error=None if rehearsal.answered else rehearsal.first_error,
        instances=instances.limit,
        isolated=bool(workers),
        restarts=lambda: sum(worker.restarts for worker in workers),
        worker_pids=lambda: [pid for worker in workers if (pid := worker.pid)],
        trouble=copies.trouble,
        release=copies.close,
    )


def _blueprints(copies: Copies, settings: ModelSettings, backend: Backend) -> dict[str, Blueprint]:
    specs = copies.specs
    check_names(settings, list(specs.values()))
    return {
        key: Blueprint.of(spec, settings, len(specs) > 1, backend.is_graph)
        for key, spec in specs.items()
    }


def _as_stateful(
    copies: Copies, blueprints: Mapping[str, Blueprint], output: str
) -> dict[str, Choice]:
    """It runs nothing, since the blueprints are stateful."""
    why = (
        f"It is taken to be stateful, because output {output!r} differs between identical runs; "
        "if that is only chance, set stateful = false under [execution]."
    )
    choices = {
        key: choose_mode(each, copies.session(key), None) for key, each in blueprints.items()
    }
    return {key: each._replace(note=f"{each.note} {why}") for key, each in choices.items()}


def _served(
    title: str, blueprint: Blueprint, model: Session, choice: Choice, **queueing: Any
) -> ServedSignature:
    def tell(choice: Choice) -> None:
        if choice.verdict and choice.verdict.unsafe:
            logger.warning("%s: %s", title, choice.note)

    def revise(signature: ServedSignature, verdict: Verdict) -> None:
        was_merging, choice = signature.mode == "batch", choice_for(blueprint, verdict)
        if was_merging and verdict.unsafe:
            choice = choice._replace(
                note=f"A check on real requests stopped merging. {choice.note}"
            )
        elif not verdict.unsafe:
            logger.info("%s: %s", title, choice.note)
        tell(choice)
        signature.mode, signature.note, signature.verdict = choice

    tell(choice)
    if choice.verdict is None or not blueprint.is_checked_in_service(choice.verdict):
        queue = blueprint.queue(model, choice.mode, **queueing)
        assert queue.spec is not None
        return ServedSignature(queue, queue.spec, *choice, blueprint.effect_free)
    checked = blueprint.checked_queue(model, choice.verdict, **queueing)
    assert checked.spec is not None
    signature = ServedSignature(checked, checked.spec, *choice, effect_free=True)
    checked.on_verdict = partial(revise, signature)
    return signature
