"""Loaded and failed models in words, for `serve` and `inspect`."""

from typing import NamedTuple

from carpool_batching import TensorSpec
from carpool_server.cli.common.terminal import table
from carpool_server.serving.registry import Registry
from carpool_server.serving.served import ServedSignature, ServedVersion


class LoadFailure(NamedTuple):
    model: str
    version: int | None
    """`None` for a fault of the model as a whole."""
    reason: str
    is_served: bool
    """Whether some version of the model answers all the same."""

    def __str__(self) -> str:
        if not self.is_served:
            version = "" if self.version in (None, 1) else f"version {self.version}: "
            is_waiting = self.reason.endswith("which is not loaded")
            fix = "; give the paths of the models that it calls too" if is_waiting else ""
            return f"{self.model} is not served: {version}{self.reason}{fix}"
        if self.version is None:
            return f"{self.model} has a fault: {self.reason}"
        return f"{self.model} version {self.version} did not load: {self.reason}"


def faults(registry: Registry) -> list[LoadFailure]:
    found = []
    for name, entry in sorted(registry.entries.items()):
        reasons = {None: entry.error} | {n: status.error for n, status in entry.statuses.items()}
        found += [
            LoadFailure(name, n, why, entry.takes_requests) for n, why in reasons.items() if why
        ]
    return found


def served_versions(registry: Registry) -> list[ServedVersion]:
    return sorted(registry.served_versions(), key=lambda version: (version.name, version.number))


def heading(version: ServedVersion, signature: str) -> str:
    which = f", signature {signature}" if len(version.signatures) > 1 else ""
    return f"{version.name} version {version.number} ({version.backend}){which}"


def signature_lines(signature: ServedSignature) -> list[str]:
    sides = {"in": signature.spec.inputs, "out": signature.spec.outputs}
    tensors = [(side, name, _tensor(x)) for side in sides for name, x in sides[side].items()]
    return [
        *table(tensors),
        f"Mode {signature.mode}. {signature.note}",
        *filter(None, [signature.spec.note]),
    ]


def _tensor(spec: TensorSpec) -> str:
    return f"{spec}, optional" if spec.optional else str(spec)
