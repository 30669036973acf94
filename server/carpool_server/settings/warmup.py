"""The `[warmup]` table."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, StrictBool

from carpool_server.settings.fields import ONE_OR_MANY, Count, Duration, LocalPath, Table

_SAMPLE_SUFFIXES = (".npz", ".npy", ".json", ".jsonl", ".csv", ".parquet")


def _sample_file(path: Path) -> Path:
    if path.suffix.lower() not in _SAMPLE_SUFFIXES:
        raise ValueError(f"expected a {', '.join(_SAMPLE_SUFFIXES)} file, got {path.name!r}")
    return path


class WarmupInput(Table):
    shape: tuple[Count, ...] = Field(default=(), description="The size of each dimension.")
    data: Literal["zeros", "random"] = Field(
        default="zeros", description="`zeros`, or `random` for made-up values."
    )
    file: LocalPath | None = Field(
        default=None,
        description="In place of `data`: raw little-endian values, cut or repeated to fill the "
        "shape. Each string follows its length in four bytes.",
    )


class WarmupRequest(Table):
    count: Count = Field(default=1, description="How many times to run it.")
    rows: Count | None = Field(
        default=None,
        description="If given, an input's `shape` is that of one row, where the model has rows.",
    )
    inputs: dict[str, WarmupInput] = Field(default={}, description="One input of that request.")


class WarmupSettings(Table):
    enabled: StrictBool = Field(default=True, description="Whether to warm the model up.")
    timeout_s: Annotated[Duration, Field(gt=0)] = Field(
        default=15.0,
        description="If a run on made-up inputs takes longer than this, or than `run_timeout_s`, "
        "the model is loaded afresh and served without them.",
    )
    requests: tuple[WarmupRequest, ...] = Field(
        default=(),
        description="Warm-up requests given by their shapes, each under a `[[warmup.requests]]`.",
    )
    samples: Annotated[
        tuple[Annotated[LocalPath, AfterValidator(_sample_file)], ...], ONE_OR_MANY
    ] = Field(
        default=(),
        description="`.npz`, `.npy` or `.json` files of requests to use in place of made-up "
        "ones, or `.jsonl`, `.csv` or `.parquet` files of rows, relative to the settings file.",
    )

    @property
    def files(self) -> list[Path]:
        """Every file that warming up reads."""
        given = (given.file for request in self.requests for given in request.inputs.values())
        return [*self.samples, *filter(None, given)]
