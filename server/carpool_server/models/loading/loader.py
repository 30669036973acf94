"""Makes a version that is ready for requests out of a model's files and its settings."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from carpool_batching import Instances, Session, SessionError, Verdict
from carpool_server.backends import DEFAULT_SIGNATURE, LoadError, backend_for
from carpool_server.models.loading.blueprint import Blueprint
from carpool_server.models.loading.class_names import with_fitting_names
from carpool_server.models.loading.context import LoadContext
from carpool_server.models.loading.copies import Copies
from carpool_server.models.loading.declared import check_names, with_room_for_tables
from carpool_server.models.loading.lasting import by_instance, with_sequences
from carpool_server.models.loading.listed import listed_signature
from carpool_server.models.loading.modes import choose_mode, mode_for
from carpool_server.models.loading.rehearsal import rehearse
from carpool_server.serving.meters import VersionMeters
from carpool_server.serving.served import ServedSignature, ServedVersion
from carpool_server.settings import ModelSettings, SettingsError

logger = logging.getLogger(__name__)


def load_version(
    name: str,
    number: int,
    path: Path,
    settings: ModelSettings,
    context: LoadContext,
    *,
    seek_an_answer: bool = False,
    owns_folder: bool = False,
    asleep: ServedVersion | None = None,
) -> ServedVersion:
    """Loads, checks and warms it. If it raises `LoadError`, it leaves nothing behind.

    What was counted and found of `asleep`, which had the same files and settings, carries over.
    """
    backend, scheduler = backend_for(path, settings), context.scheduler
    meters, known = (asleep.meters, asleep.verdicts) if asleep else (VersionMeters(), {})
    if backend.name == "tabular":
        settings = with_room_for_tables(settings)
    with ExitStack() as on_failure:

        def load(settings: ModelSettings) -> tuple[Copies, dict[str, Blueprint]]:
            copies = Copies(name, path, backend, settings, context, owns_folder)
            on_failure.callback(copies.close)
            copies.load()
            specs = copies.specs
            check_names(settings, list(specs.values()))
            return copies, {
                key: Blueprint.of(spec, settings, len(specs) > 1, backend.knows_state)
                for key, spec in specs.items()
                if not copies.links
            }

        try:
            copies, drafts = load(settings)
            blueprints = rehearse(copies, drafts, settings, seek_an_answer, known) if drafts else {}
            meters.has_answered |= copies.answered
            rehearsal_error = copies.first_error
            unsteady = [x for b in blueprints.values() if b.verdict for x in b.verdict.unsteady]
            if unsteady and backend.name == "python" and settings.execution.stateful is None:
                copies.close()  # Its state has seen the rehearsal.
                execution = settings.execution.model_copy(update={"stateful": True})
                settings = settings.model_copy(update={"execution": execution})
                copies, drafts = load(settings)
                for key, draft in drafts.items():
                    blueprints[key] = _as_stateful(draft, copies.session(key), min(unsteady))
                logger.info("Model %s version %d is taken to be stateful", name, number)
            title, instances = f"Model {name} version {number}", Instances(copies.runs_at_once)
            queueing = {"scheduler": scheduler, "pool": settings.execution.pool}
            queueing |= {"instances": instances, "observer": meters}
            signatures = {}
            verdicts = {key: each.verdict for key, each in blueprints.items() if each.verdict}
            if copies.links:
                signatures[DEFAULT_SIGNATURE] = listed_signature(copies, settings, meters)
            for key, blueprint in blueprints.items():
                if blueprint.spec.streams or blueprint.spec.takes_sequence_id:
                    signatures[key] = by_instance(blueprint, copies, key, **queueing)
                else:
                    keep = partial(verdicts.__setitem__, key)
                    plain = _served(title, blueprint, copies.session(key), keep, **queueing)
                    signatures[key] = with_sequences(plain, settings, copies, len(blueprints) > 1)
        except (SessionError, SettingsError, ValueError) as error:
            raise LoadError(str(error)) from error
        on_failure.pop_all()
    workers = copies.workers
    return ServedVersion(
        name=name,
        number=number,
        backend=backend.name,
        settings=with_fitting_names(settings, [each.spec for each in signatures.values()], name),
        signatures=signatures,
        meters=meters,
        verdicts=verdicts,
        rehearsal_error=rehearsal_error,
        instances=instances.limit,
        isolated=bool(workers),
        calls_models=bool(copies.links),
        restarts=lambda: sum(worker.restarts for worker in workers),
        worker_pids=lambda: [pid for worker in workers if (pid := worker.pid)],
        trouble=copies.trouble,
        release=copies.close,
    )


def _as_stateful(draft: Blueprint, model: Session, output: str) -> Blueprint:
    chosen = choose_mode(draft, model, None)  # It runs nothing, since the draft is stateful.
    why = (
        f"It is taken to be stateful, because output {output!r} differs between identical runs; "
        "if that is only chance, set stateful = false under [execution]."
    )
    return chosen.in_mode(chosen.mode, f"{chosen.note} {why}", chosen.verdict)


def _served(
    title: str,
    blueprint: Blueprint,
    model: Session,
    keep: Callable[[Verdict], object],
    **queueing: Any,
) -> ServedSignature:
    def revise(signature: ServedSignature, verdict: Verdict) -> None:
        keep(verdict)
        revised = mode_for(blueprint, verdict)
        note = revised.note
        if signature.mode == "batch" and verdict.unsafe:
            note = f"A check on real requests stopped merging. {note}"
        logger.log(logging.WARNING if verdict.unsafe else logging.INFO, "%s: %s", title, note)
        signature.mode, signature.note, signature.verdict = revised.mode, note, verdict

    mode, note, verdict = blueprint.mode, blueprint.note, blueprint.verdict
    if verdict and verdict.unsafe:
        logger.warning("%s: %s", title, note)
    if verdict is None or not blueprint.is_checked_in_service(verdict):
        queue = blueprint.queue(model, **queueing)
        assert queue.spec is not None
        return ServedSignature(queue, queue.spec, mode, note, verdict, blueprint.effect_free)
    checked = blueprint.checked_queue(model, verdict, **queueing)
    assert checked.spec is not None
    signature = ServedSignature(checked, checked.spec, mode, note, verdict, effect_free=True)
    checked.on_verdict = partial(revise, signature)
    return signature
