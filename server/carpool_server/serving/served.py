"""A loaded version of a model: its signatures, each a session that is ready for requests."""

import secrets
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from carpool_batching import (
    InvalidInput,
    QueuedSession,
    ScheduledSession,
    SessionError,
    SessionSpec,
    Verdict,
)
from carpool_batching.core.tables import MATRIX_INPUT, MATRIX_SIGNATURE
from carpool_batching.core.task import Outcome
from carpool_batching.wrappers.sequences import SequenceSession
from carpool_batching.wrappers.streams import StreamingSession
from carpool_server.backends import DEFAULT_SIGNATURE
from carpool_server.serving.holds import Holds
from carpool_server.serving.meters import RequestMeter, VersionMeters
from carpool_server.settings import ModelSettings

Mode: TypeAlias = Literal["batch", "map", "off"]

STUCK_SECONDS = 1.0


class UnknownSignature(InvalidInput):
    pass


@dataclass
class ServedSignature:
    """A check on real requests may change its mode, note and verdict while it serves."""

    session: ScheduledSession
    spec: SessionSpec
    mode: Mode
    note: str
    """Why it has that mode, in a sentence for people."""
    verdict: Verdict | None = None
    """That of the batch-safety check. `None` where merging was never in question."""
    effect_free: bool = False
    """Whether its graph shows that a run changes nothing."""
    has_sequences: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class ServedVersion:
    name: str
    number: int
    backend: str
    settings: ModelSettings
    signatures: Mapping[str, ServedSignature]
    meters: VersionMeters = field(default_factory=VersionMeters)
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    """The latest on each signature. They outlast a sleep, even one reached as that begins."""
    rehearsal_error: SessionError | None = None
    """If it was run before it took traffic and never answered, the first error."""
    instances: int = 1
    """The most runs at once, over all devices."""
    isolated: bool = False
    """Whether it runs in worker processes."""
    calls_models: bool = False
    """Whether a run can call other models, as in Triton's Python backend."""
    restarts: Callable[[], int] = lambda: 0
    """How many of its worker processes have been replaced."""
    worker_pids: Callable[[], list[int]] = list
    trouble: Callable[[], str] = lambda: ""
    """Why it cannot answer just now, or nothing. It never blocks."""
    release: Callable[[], None] = lambda: None
    """Frees what closing the signatures does not."""
    holds: Holds = field(default_factory=Holds)
    load_id: int = field(default_factory=lambda: secrets.randbits(64))
    """Tells it from other loads of the same number."""

    @property
    def default_signature(self) -> str | None:
        if len(self.signatures) == 1:
            return next(iter(self.signatures))
        return DEFAULT_SIGNATURE if DEFAULT_SIGNATURE in self.signatures else None

    @property
    def works(self) -> bool:
        """Whether it has answered, and still can."""
        return self.meters.has_answered and not self.trouble()

    def signature(self, name: str = "") -> ServedSignature:
        found = self.signatures.get(name or self.default_signature or "")
        if found is None:
            problem = f"has no signature {name!r}" if name else "has no default signature"
            choices = ", ".join(map(repr, self.signatures))
            raise UnknownSignature(f"model {self.name!r} {problem}; choose from {choices}")
        return found

    def meter(self, api: str, signature: str) -> RequestMeter:
        """A signature is named only among others, and never by a caller's own text."""
        name = signature or self.default_signature
        is_named = len(self.signatures) > 1 and name in self.signatures
        return self.meters.requests[f"{api}/{name}" if is_named else api]

    def count_call(self, api: str, signature: str, outcome: Outcome, seconds: float) -> None:
        """For a call that another model made."""
        meter = self.meter(api, signature)
        if isinstance(outcome, SessionError):
            meter.failed(outcome.code, seconds)
        else:
            meter.latency.observe(seconds)
            self.meters.queue_seconds.observe(outcome.metadata.queue_seconds)

    def signature_for(self, name: str, inputs: Collection[str]) -> str:
        """`name`, unless a table comes as one matrix, or text to a model that also takes ids."""
        if len(inputs) == 1 and MATRIX_INPUT in inputs and MATRIX_SIGNATURE in self.signatures:
            spec = self.signature(name).spec
            return MATRIX_SIGNATURE if spec.is_table and MATRIX_INPUT not in spec.inputs else name
        specs = ((key, signature.spec) for key, signature in self.signatures.items())
        texts = (key for key, spec in specs if spec.measure and set(inputs) <= spec.inputs.keys())
        return name or (next(texts, "") if inputs else "")

    def live_sequences(self) -> int:
        """Closing waits for them, and for `live_streams`."""
        return sum(s.live_sequences() for s in self.sessions if isinstance(s, SequenceSession))

    def live_streams(self) -> int:
        return sum(s.live_streams() for s in self.sessions if isinstance(s, StreamingSession))

    def sequence_state_bytes(self) -> int:
        return sum(s.state_bytes for s in self.sessions if isinstance(s, SequenceSession))

    @property
    def sessions(self) -> list[ScheduledSession]:
        """Those of its signatures, and those inside them."""
        sessions = [signature.session for signature in self.signatures.values()]
        for session in sessions:  # It grows as it is walked.
            sessions += session.inner()
        return sessions

    def queued_rows(self) -> int:
        return sum(queue.queued_rows() for queue in self._queues)

    def longest_run_seconds(self) -> float:
        return max((queue.longest_run_seconds() for queue in self._queues), default=0.0)

    @property
    def is_busy(self) -> bool:
        """Whether it has work in flight."""
        if self.live_sequences() or self.live_streams():
            return True
        return bool(self.longest_run_seconds() or self.queued_rows() or self.holds.any_out)

    @property
    def may_await_others(self) -> bool:
        """Whether its work may be unable to end until another model has loaded."""
        return self.holds.any_out or self.calls_models

    def hand_over_if_stuck(self) -> None:
        """Lets the requests that wait behind a long run go to the version that replaces it."""
        if self.longest_run_seconds() > STUCK_SECONDS:
            for queue in self._queues:
                queue.hand_back()

    def abort(self) -> None:
        """Fails the requests that have not started to run."""
        for signature in self.signatures.values():
            signature.session.abort()

    def close(self) -> None:
        """Answers every request that it has accepted, then frees the model."""
        self.holds.close()
        for signature in self.signatures.values():
            signature.session.close()
        self.release()
        self.meters.on_first_answer = None

    @property
    def _queues(self) -> list[QueuedSession]:
        return [session for session in self.sessions if isinstance(session, QueuedSession)]
