"""Runs every copy of a version before it takes traffic, on queues that no metric watches."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import wait
from contextlib import suppress
from functools import partial

from carpool_batching import QueuedSession, Session, SessionError, Tensors, made_up_feeds
from carpool_batching.scheduling.trial import run_together
from carpool_server.backends import LoadError
from carpool_server.models.loading.background import in_background
from carpool_server.models.loading.blueprint import Blueprint
from carpool_server.models.loading.samples import Sample


def warm_with_made_up_inputs(blueprint: Blueprint, copies: Iterable[Session]) -> None:
    """Does nothing unless rows are declared independent, and never fails."""
    if blueprint.settings.batching.mode == "off" or blueprint.spec_of_rows.why_not_batchable():
        return

    def warm(queue: QueuedSession) -> None:
        with suppress(SessionError):
            row = made_up_feeds(blueprint.spec)
            _run_each_size(queue, row, _allowed_sizes(blueprint) or [1])

    _on_each(warm, [blueprint.trial_queue(copy, blueprint.mode) for copy in copies])


def warm_with_samples(
    blueprint: Blueprint, copies: Iterable[Session], samples: Sequence[Sample]
) -> None:
    """Raises `LoadError` if the model rejects one."""

    def warm(queue: QueuedSession) -> None:
        for sample in samples:
            try:
                for _ in range(sample.times):
                    run_together(queue, [sample.feeds])
            except SessionError as error:
                raise LoadError(f"the warm-up with {sample.origin} failed: {error}") from None
        if sizes := _allowed_sizes(blueprint):
            split, feeds = blueprint.spec_of_rows.inputs, samples[0].feeds
            row = {name: x[:1] if x.ndim and name in split else x for name, x in feeds.items()}
            with suppress(SessionError):
                _run_each_size(queue, row, sizes)

    if samples:
        _on_each(warm, [blueprint.trial_queue(copy, blueprint.mode) for copy in copies])


def _allowed_sizes(blueprint: Blueprint) -> Sequence[int]:
    """A model may compile itself anew for each."""
    is_merged = blueprint.mode == "batch" and not blueprint.spec.stateful
    return blueprint.options.allowed_batch_sizes if is_merged else ()


def _run_each_size(queue: QueuedSession, row: Tensors, sizes: Iterable[int]) -> None:
    for size in sizes:
        run_together(queue, [row] * size)


def _on_each(warm: Callable[[QueuedSession], None], queues: Sequence[QueuedSession]) -> None:
    others = [in_background(partial(warm, queue)) for queue in queues[1:]]
    try:
        warm(queues[0])
    finally:
        wait(others)
    for other in others:
        other.result()
