"""Makes a version that is ready for requests out of a model's files and its settings."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from carpool_batching import Instances, Scheduler, SessionError
from carpool_server.backends import LoadError, backend_for
from carpool_server.models.loading.blueprint import Blueprint
from carpool_server.models.loading.copies import Copies
from carpool_server.models.loading.declared import check_names
from carpool_server.models.loading.modes import Choice, choose_mode
from carpool_server.models.loading.samples import Sample, samples_by_signature
from carpool_server.models.loading.warmup import warm_with_made_up_inputs, warm_with_samples
from carpool_server.models.served import ServedSignature, ServedVersion
from carpool_server.observability.meters import VersionMeters
from carpool_server.settings import ModelSettings, SettingsError

logger = logging.getLogger(__name__)


def load_version(
    name: str,
    number: int,
    path: Path,
    settings: ModelSettings,
    scheduler: Scheduler,
    timeout_s: float | None = None,
) -> ServedVersion:
    """Loads, checks and warms it. If it raises `LoadError`, it leaves nothing behind.

    A worker process that takes `timeout_s` to load is killed. A thread cannot be.
    """
    backend, meters = backend_for(path), VersionMeters()
    with ExitStack() as on_failure:
        try:
            pool = scheduler.pool(settings.execution.pool)
            copies = Copies(name, path, backend, settings, pool.options, timeout_s)
            on_failure.callback(copies.close)
            copies.load()
            blueprints = _blueprints(copies, settings)
            choices = _rehearse(copies, blueprints, settings)
            instances, signatures = Instances(copies.runs_at_once), {}
            for key, (mode, note, verdict) in choices.items():
                queue = blueprints[key].queue(
                    copies.session(key),
                    mode,
                    scheduler=scheduler,
                    pool=pool.name,
                    instances=instances,
                    observer=meters,
                )
                assert queue.spec is not None
                signatures[key] = ServedSignature(queue, queue.spec, mode, note, verdict)
        except (SessionError, SettingsError, ValueError) as error:
            raise LoadError(str(error)) from error
        on_failure.pop_all()
    for choice in choices.values():
        if choice.verdict and choice.verdict.unsafe:
            logger.warning("Model %s version %d: %s", name, number, choice.note)
    workers = copies.workers
    return ServedVersion(
        name=name,
        number=number,
        backend=backend.name,
        settings=settings,
        signatures=signatures,
        meters=meters,
        instances=instances.limit,
        isolated=bool(workers),
        restarts=lambda: sum(worker.restarts for worker in workers),
        worker_pids=lambda: [pid for worker in workers if (pid := worker.pid)],
        trouble=copies.trouble,
        release=copies.close,
    )


def _blueprints(copies: Copies, settings: ModelSettings) -> dict[str, Blueprint]:
    specs = copies.specs
    check_names(settings, list(specs.values()))
    return {key: Blueprint.of(spec, settings, len(specs) > 1) for key, spec in specs.items()}


def _rehearse(
    copies: Copies, blueprints: Mapping[str, Blueprint], settings: ModelSettings
) -> dict[str, Choice]:
    """Chooses each signature's mode, and warms it up."""
    warmup, run_seconds = settings.warmup, settings.execution.run_timeout_s
    made_up_seconds = min(warmup.timeout_s, run_seconds)
    from_files, by_shape = _read_samples(copies, blueprints, settings)
    choices = {}
    for key, blueprint in blueprints.items():
        first = copies.trial_sessions(key, run_seconds if warmup.samples else made_up_seconds)[0]
        samples = [sample.feeds for sample in from_files[key]] if warmup.samples else None
        choices[key] = choose_mode(blueprint, first, samples)
    for key, blueprint in blueprints.items():
        if warmup.enabled and not (warmup.samples or warmup.requests or copies.spoiled):
            sessions = copies.trial_sessions(key, made_up_seconds)
            warm_with_made_up_inputs(blueprint, choices[key].mode, sessions)
    _renew_if_spoiled(copies)
    for key, blueprint in blueprints.items() if warmup.enabled else ():
        sessions = copies.trial_sessions(key, run_seconds)
        warm_with_samples(blueprint, choices[key].mode, sessions, from_files[key] + by_shape[key])
    _renew_if_spoiled(copies)
    return choices


def _read_samples(
    copies: Copies, blueprints: Mapping[str, Blueprint], settings: ModelSettings
) -> Sequence[dict[str, list[Sample]]]:
    """Samples are written as callers write requests, so a mapped model's have rows."""
    specs = {key: blueprint.spec for key, blueprint in blueprints.items()}
    if settings.batching.mode == "map":
        for key, blueprint in blueprints.items():
            specs[key] = blueprint.trial_queue(copies.session(key), "map").spec or specs[key]
    warmup = settings.warmup
    return [samples_by_signature(given, specs) for given in (warmup.samples, warmup.requests)]


def _renew_if_spoiled(copies: Copies) -> None:
    if copies.spoiled:
        copies.close()
        copies.load()
