"""The `[sequence]` table."""

from typing import Annotated, Literal

from pydantic import Field, StrictBool

from carpool_batching.wrappers.sequence_state import SequenceOptions
from carpool_server.settings.fields import Bytes, Count, Duration, LocalPath, Table, Text

_DEFAULTS = SequenceOptions()


class InitialState(Table):
    shape: tuple[Annotated[int, Field(strict=True, ge=0, lt=2**31)], ...] = Field(
        default=(), description="The size of each dimension, that of rows included."
    )
    file: LocalPath | None = Field(
        default=None, description="Raw little-endian values, in place of zeros."
    )


class ControlSettings(Table):
    kind: Literal["start", "end", "ready", "id"] = Field(
        default="start",
        description="`start` and `end` are true at a sequence's first and last step, and `ready` "
        "at every step. `id` is the sequence's id.",
    )
    values: tuple[float, float] = Field(
        default=(0, 1), description="What stands for false and for true."
    )


class SequenceSettings(Table):
    state: dict[str, Text] = Field(
        default={},
        description='Inputs, each with the output that feeds it at the next step: `h = "h_next"`. '
        "It starts as zeros. Callers get such an output only if `[outputs]` lists it.",
    )
    idle_timeout_s: Annotated[Duration, Field(gt=0)] = Field(
        default=_DEFAULTS.idle_timeout_s,
        description="A sequence that has had no step for this long expires.",
    )
    max_sequences: Count = Field(
        default=_DEFAULTS.max_sequences,
        description="Past this many live sequences, new ones are refused as UNAVAILABLE.",
    )
    max_state_bytes: Bytes = Field(
        default=_DEFAULTS.max_state_bytes,
        description="The most state over all of a version's sequences. A step that would add to "
        "it is refused as UNAVAILABLE.",
    )
    slots: Count | None = Field(
        default=None,
        description="The most sequences on one instance of a model that keeps their state itself. "
        "Further ones wait for a slot.",
    )
    one_row: StrictBool = Field(
        default=False,
        description="Refuse a step of several rows, even if no state or control has rows.",
    )
    initial: dict[str, InitialState] = Field(
        default={}, description="The first state of an input, if not zeros with free sizes of 1."
    )
    controls: dict[str, ControlSettings] = Field(
        default={}, description="An input that the server fills at each step."
    )
