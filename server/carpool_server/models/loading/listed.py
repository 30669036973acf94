"""Makes a version out of a model for Triton's Python backend. Nothing is made up to run it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from carpool_batching import (
    BatchingOptions,
    PoolOptions,
    ScheduledSession,
    Scheduler,
    Session,
    SessionError,
)
from carpool_batching.core.options import DEFAULT_POOL
from carpool_batching.wrappers.sequences import Home
from carpool_server.backends import DEFAULT_SIGNATURE, LoadError
from carpool_server.backends.python.triton import messages
from carpool_server.models.loading.copies import Copies
from carpool_server.models.loading.lasting import sequences_on
from carpool_server.models.loading.samples import samples_by_signature
from carpool_server.serving.listed.decoupled import DecoupledSession
from carpool_server.serving.listed.queue import ListQueue
from carpool_server.serving.meters import VersionMeters
from carpool_server.serving.served import ServedSignature
from carpool_server.settings import ModelSettings


def listed_signature(
    copies: Copies, settings: ModelSettings, meters: VersionMeters
) -> ServedSignature:
    links = copies.links
    spec, batching = copies.specs[DEFAULT_SIGNATURE], settings.batching
    meters.answers_after_runs = spec.streams
    if settings.execution.stateful:
        spec = replace(spec, stateful=True)
    if settings.sequence:
        spec = replace(spec, takes_sequence_id=True)
    for copy in (each := copies.each(DEFAULT_SIGNATURE)):
        copy.spec = spec
        meters.has_answered |= _warm(copy, settings)
    merges = spec.lists_several and not spec.stateful
    options = BatchingOptions(
        batch_timeout_ms=batching.batch_timeout_ms,
        max_batch_bytes=batching.max_batch_bytes,
        max_queued_rows=batching.max_queued_rows,
        max_queued_bytes=batching.max_queued_bytes,
        queue_timeout_ms=batching.queue_timeout_ms,
    )
    scheduler = Scheduler({DEFAULT_POOL: PoolOptions(len(each))})
    queue = partial(ListQueue, options=options, merges=merges, scheduler=scheduler, observer=meters)

    def cancel(number: int) -> None:
        for link in links:
            link.cancel(number)

    def on(places: Sequence[int]) -> ScheduledSession:
        queues = [queue(each[place], cancel=links[place].cancel) for place in places]
        if not spec.streams:
            return queues[0]
        own = [links[place] for place in places]
        return DecoupledSession(queues, own, settings.execution.max_streams, meters)

    if settings.sequence:
        homes = [Home(on([place]), losses) for place, losses in enumerate(copies.losses())]
        session: ScheduledSession = sequences_on(homes, settings)
    elif spec.streams:
        session = on(range(len(each)))
    else:
        session = queue(copies.session(DEFAULT_SIGNATURE), cancel=cancel, instances=len(each))
    assert session.spec is not None
    served = partial(ServedSignature, session, session.spec, has_sequences=bool(settings.sequence))
    if merges:
        note = "The model gets the requests that wait together as a list, and merges them itself."
        return served("batch", note)
    why = "it is stateful" if spec.lists_several else "its configuration has no dynamic_batching"
    return served("off", f"Requests run alone, because {why}.")


def _warm(copy: Session, settings: ModelSettings) -> bool:
    """Says whether it was run."""
    assert copy.spec is not None
    warmup, specs = settings.warmup, {DEFAULT_SIGNATURE: copy.spec}
    given = (warmup.samples, warmup.requests) if warmup.enabled else ()
    samples = [s for each in given for s in samples_by_signature(each, specs)[DEFAULT_SIGNATURE]]
    for sample in samples:
        try:
            for _ in range(sample.times):
                if (notes := copy.run(sample.feeds).get(messages.NOTES)) is not None:
                    answer = messages.answer_from(messages.from_tensor(notes)[0], {})
                    if isinstance(answer, SessionError):
                        raise answer
        except SessionError as error:
            raise LoadError(f"the warm-up with {sample.origin} failed: {error}") from None
    return bool(samples)
