"""Every run that a version makes before it takes traffic, and what those runs show."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from carpool_batching import (
    DEFAULT_OPTIONS,
    RunOptions,
    Session,
    SessionError,
    Tensors,
    made_up_feeds,
)
from carpool_batching.core.errors import as_session_error, raised_type
from carpool_batching.scheduling.trial import run_together
from carpool_server.backends import LoadError
from carpool_server.models.loading.blueprint import Blueprint
from carpool_server.models.loading.copies import Copies
from carpool_server.models.loading.modes import Choice, choose_mode
from carpool_server.models.loading.samples import Sample, samples_by_signature
from carpool_server.models.loading.warmup import warm_with_made_up_inputs, warm_with_samples
from carpool_server.settings import ModelSettings

# No input is to blame for these.
_FAULTS_OF_CODE = ("NameError", "ImportError", "ModuleNotFoundError", "SyntaxError")


class Rehearsal:
    def __init__(
        self, copies: Copies, blueprints: Mapping[str, Blueprint], settings: ModelSettings
    ) -> None:
        self.choices: dict[str, Choice] = {}
        self.answered = False
        """Whether any run succeeded."""
        self.first_error: SessionError | None = None
        self.unsteady: set[str] = set()
        """The outputs that differed between identical runs."""
        self._copies = copies
        self._blueprints = blueprints
        self._settings = settings
        self._run_seconds = settings.execution.run_timeout_s
        self._made_up_seconds = min(settings.warmup.timeout_s, self._run_seconds)

    def run(self, seek_an_answer: bool) -> None:
        """Chooses each signature's mode, and warms it up. Raises `LoadError`.

        With `seek_an_answer`, a graph that would not otherwise be run gets one made-up request.
        """
        warmup, copies = self._settings.warmup, self._copies
        from_files, by_shape = self._read_samples()
        for key, blueprint in self._blueprints.items():
            seconds = self._run_seconds if warmup.samples else self._made_up_seconds
            samples = [sample.feeds for sample in from_files[key]] if warmup.samples else None
            choice = choose_mode(blueprint, self._sessions(key, seconds)[0], samples)
            self.choices[key] = choice
            self.unsteady |= choice.verdict.unsteady if choice.verdict else set()
        if warmup.enabled and not (warmup.samples or warmup.requests):
            for key, blueprint in self._blueprints.items():
                if not copies.spoiled:
                    self._run_made_up(key, blueprint, seek_an_answer)
        self._refuse_faulty_code()
        self._renew_if_spoiled()
        for key, blueprint in self._blueprints.items() if warmup.enabled else ():
            sessions, mode = self._sessions(key, self._run_seconds), self.choices[key].mode
            warm_with_samples(blueprint, mode, sessions, from_files[key] + by_shape[key])
        self._renew_if_spoiled()

    def _run_made_up(self, key: str, blueprint: Blueprint, seek_an_answer: bool) -> None:
        sessions, mode = self._sessions(key, self._made_up_seconds), self.choices[key].mode
        warm_with_made_up_inputs(blueprint, mode, sessions)
        if seek_an_answer and blueprint.effect_free and not self.answered:
            with suppress(SessionError):
                queue = blueprint.trial_queue(sessions[0], "off")
                run_together(queue, [made_up_feeds(blueprint.spec)])

    def _refuse_faulty_code(self) -> None:
        error = self.first_error
        if error and not self.answered and raised_type(error) in _FAULTS_OF_CODE:
            raise LoadError(f"its first run failed: {error.message}")

    def _sessions(self, key: str, seconds: float) -> list[Session]:
        return [_Witnessed(each, self) for each in self._copies.trial_sessions(key, seconds)]

    def _read_samples(self) -> Sequence[dict[str, list[Sample]]]:
        """Samples are written as callers write requests, so a mapped model's have rows."""
        specs = {key: blueprint.spec for key, blueprint in self._blueprints.items()}
        if self._settings.batching.mode == "map":
            for key, blueprint in self._blueprints.items():
                mapped = blueprint.trial_queue(self._copies.session(key), "map")
                specs[key] = mapped.spec or specs[key]
        warmup = self._settings.warmup
        return [samples_by_signature(given, specs) for given in (warmup.samples, warmup.requests)]

    def _renew_if_spoiled(self) -> None:
        if self._copies.spoiled:
            self._copies.close()
            self._copies.load()


class _Witnessed(Session):
    def __init__(self, session: Session, rehearsal: Rehearsal) -> None:
        self.spec = session.spec
        self.shares_memory = session.shares_memory
        self._session = session
        self._rehearsal = rehearsal

    def run(
        self,
        feeds: Tensors,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Tensors:
        rehearsal = self._rehearsal
        try:
            outputs = self._session.run(feeds, fetches, targets, options)
        except BaseException as raised:
            error = as_session_error(raised)
            # A copy, since the frames of the original would keep the model alive.
            rehearsal.first_error = rehearsal.first_error or SessionError(error.code, error.message)
            raise
        rehearsal.answered = True
        return outputs
