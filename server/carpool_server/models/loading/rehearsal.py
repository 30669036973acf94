"""Every run that a version makes before it takes traffic."""

from collections.abc import Mapping
from contextlib import suppress

from carpool_batching import SessionError, Verdict, made_up_feeds
from carpool_batching.core.errors import raised_type
from carpool_batching.scheduling.trial import run_together
from carpool_server.backends import LoadError
from carpool_server.models.loading.blueprint import Blueprint
from carpool_server.models.loading.copies import Copies
from carpool_server.models.loading.modes import choose_mode
from carpool_server.models.loading.samples import samples_by_signature
from carpool_server.models.loading.warmup import warm_with_made_up_inputs, warm_with_samples
from carpool_server.settings import ModelSettings

# No input is to blame for these.
_FAULTS_OF_CODE = ("NameError", "ImportError", "ModuleNotFoundError", "SyntaxError")


def rehearse(
    copies: Copies,
    drafts: Mapping[str, Blueprint],
    settings: ModelSettings,
    seek_an_answer: bool,
    known: Mapping[str, Verdict],
) -> dict[str, Blueprint]:
    """Chooses each signature's mode, and warms it up. Raises `LoadError`.

    With `seek_an_answer`, an effect-free one that would not be run gets one made-up request.
    """
    warmup, run_seconds = settings.warmup, settings.execution.run_timeout_s
    made_up_seconds = min(warmup.timeout_s, run_seconds)
    specs = {key: draft.spec for key, draft in drafts.items()}
    if settings.batching.mode == "map":  # Samples are written as requests are, so with rows.
        for key, draft in drafts.items():
            specs[key] = draft.trial_queue(copies.session(key), "map").spec or draft.spec
    from_files = samples_by_signature(warmup.samples, specs)
    by_shape = samples_by_signature(warmup.requests, specs)

    blueprints = {}
    for key, draft in drafts.items():
        sessions = copies.trial_sessions(key, run_seconds if warmup.samples else made_up_seconds)
        samples = [sample.feeds for sample in from_files[key]] if warmup.samples else None
        blueprints[key] = choose_mode(draft, sessions[0], samples, known.get(key))
    to_warm = blueprints if warmup.enabled else {}
    for key, blueprint in to_warm.items():
        if warmup.samples or warmup.requests or copies.spoiled:
            break
        sessions = copies.trial_sessions(key, made_up_seconds)
        warm_with_made_up_inputs(blueprint, sessions)
        if seek_an_answer and blueprint.effect_free and not copies.answered:
            with suppress(SessionError):
                queue = blueprint.trial_queue(sessions[0], "off")
                run_together(queue, [made_up_feeds(blueprint.spec)])
    if copies.first_error and raised_type(copies.first_error) in _FAULTS_OF_CODE:
        raise LoadError(f"its first run failed: {copies.first_error.message}")
    copies.renew_if_spoiled()
    for key, blueprint in to_warm.items():
        sessions = copies.trial_sessions(key, run_seconds)
        warm_with_samples(blueprint, sessions, from_files[key] + by_shape[key])
    copies.renew_if_spoiled()
    return blueprints
