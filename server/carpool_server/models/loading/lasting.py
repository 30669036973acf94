"""Queues for models whose work outlasts a run: the state of sequences, and streamed replies."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from carpool_batching import Instances, ScheduledSession, SessionSpec, TensorSpec
from carpool_batching.core.dtypes import NUMPY_DTYPES, STRING_DTYPES, Array
from carpool_batching.wrappers.sequence_state import Control, SequenceOptions
from carpool_batching.wrappers.sequences import Home, SequenceSession
from carpool_batching.wrappers.streams import GeneratorSession
from carpool_batching.wrappers.turns import TurnQueue
from carpool_server.backends import LoadError
from carpool_server.common.raw_strings import unpack_strings
from carpool_server.models.loading.blueprint import Blueprint
from carpool_server.models.loading.copies import Copies
from carpool_server.serving.served import ServedSignature
from carpool_server.settings import ModelSettings
from carpool_server.settings.sequence import InitialState, SequenceSettings

# Above any caller's, so that a sequence is forgotten before another of its id starts.
_FORGETTING_PRIORITY = 2**31


def by_instance(
    blueprint: Blueprint, copies: Copies, signature: str, **queueing: Any
) -> ServedSignature:
    """For a Python model that yields, or takes a sequence's id. Each instance has a queue."""
    settings, spec = blueprint.settings, blueprint.spec
    queueing.pop("instances")
    queues = [
        TurnQueue(
            blueprint.adapt(copy, "off"), blueprint.options, instances=Instances(1), **queueing
        )
        for copy in copies.each(signature)
    ]

    def streamed(some: Sequence[TurnQueue]) -> ScheduledSession:
        return GeneratorSession(some, settings.execution.max_streams) if spec.streams else some[0]

    if not (spec.takes_sequence_id or settings.sequence):
        return ServedSignature(streamed(queues), spec, "off", blueprint.note)
    homes = [
        Home(
            streamed([queue]), losses, partial(_forget, queue) if spec.takes_sequence_id else _keep
        )
        for queue, losses in zip(queues, copies.losses(), strict=True)
    ]
    session = sequences_on(homes, settings)
    return ServedSignature(session, session.spec, "off", blueprint.note, has_sequences=True)


def with_sequences(
    signature: ServedSignature, settings: ModelSettings, copies: Copies, among_many: bool
) -> ServedSignature:
    """Changes it in place, since a check on real requests may yet revise it."""
    sequence, inputs = settings.sequence, signature.spec.inputs
    if sequence is None or (among_many and not sequence.state.keys() <= inputs.keys()):
        return signature
    home = Home(signature.session)
    if signature.spec.stateful:
        home = home._replace(losses=copies.losses()[0])
    signature.session = session = sequences_on([home], settings)
    signature.spec, signature.effect_free, signature.has_sequences = session.spec, False, True
    return signature


def sequences_on(homes: Sequence[Home], settings: ModelSettings) -> SequenceSession:
    sequence, spec = settings.sequence or SequenceSettings(), homes[0].queue.spec
    assert spec is not None
    if spec.streams and sequence.state:
        raise LoadError("sequence.state: a model that streams its replies must keep its own state")
    if strays := sequence.initial.keys() - sequence.state.keys():
        raise LoadError(f"sequence.initial: {min(strays)!r} is not in [sequence.state]")
    options = SequenceOptions(
        state=sequence.state,
        initial=_initial_states(sequence, spec),
        controls={name: Control(c.kind, c.values) for name, c in sequence.controls.items()},
        shown=[name for name in settings.outputs if name not in settings.triton.state_outputs],
        one_row=sequence.one_row,
        slots=sequence.slots,
        idle_timeout_s=sequence.idle_timeout_s,
        max_sequences=sequence.max_sequences,
        max_state_bytes=sequence.max_state_bytes,
    )
    return SequenceSession(homes, options)


def _forget(queue: TurnQueue, sequence_id: int | str) -> None:
    queue.turn({"sequence_id": sequence_id, "turn": "forget"}, priority=_FORGETTING_PRIORITY)


def _keep(sequence_id: int | str) -> None:
    """The model knows nothing of sequences."""


def _initial_states(sequence: SequenceSettings, spec: SessionSpec) -> dict[str, Array]:
    read: Callable[..., Array] = partial(_initial, most_bytes=sequence.max_state_bytes)
    return {
        name: read(name, given, spec.inputs[name])
        for name, given in sequence.initial.items()
        if name in spec.inputs
    }


def _initial(name: str, given: InitialState, spec: TensorSpec, most_bytes: int) -> Array:
    dtype, is_text = NUMPY_DTYPES[spec.dtype], spec.dtype in STRING_DTYPES
    size = math.prod(given.shape) * dtype.itemsize
    if size > most_bytes:
        raise LoadError(f"sequence.initial.{name} is larger than sequence.max_state_bytes")
    if given.file is None:
        return np.full(given.shape, "" if is_text else 0, dtype)
    try:
        data = given.file.read_bytes()
    except OSError as error:
        raise LoadError(f"sequence.initial.{name}: {given.file}: {error.strerror}") from None
    if is_text:
        strings, end = unpack_strings(data)
        if end != len(data) or len(strings) != math.prod(given.shape):
            raise LoadError(
                f"sequence.initial.{name}: {given.file} is not the strings of shape "
                f"{list(given.shape)}, each after its length in four bytes"
            )
        return np.array(strings, object).reshape(given.shape)
    if len(data) != size:
        raise LoadError(
            f"sequence.initial.{name}: {given.file} has {len(data)} bytes, and "
            f"{spec.dtype}{list(given.shape)} takes {size}"
        )
    return np.frombuffer(data, dtype).reshape(given.shape)
