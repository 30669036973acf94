"""One `carpool run`: from the input's rows to the output's, with an account of what failed."""

import sys
import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from carpool_batching import InvalidInput
from carpool_server.cli.common.connecting import Target
from carpool_server.cli.common.errors import UserError
from carpool_server.cli.common.reading import open_rows
from carpool_server.cli.common.terminal import counted, figure, plain
from carpool_server.cli.run.blocks import Pace, are_independent
from carpool_server.cli.run.revisions import any_changed, revisions
from carpool_server.cli.run.sending import Outcome, send_rows
from carpool_server.cli.run.writing import Writer, can_carry, open_writer
from carpool_server.feeds.form import JobForm, RowForm
from carpool_server.feeds.reading import place

MOST_FAILURES_SHOWN = 10
HOPELESS_AFTER = 1000
"""If this many rows fail before any is answered, the fault is the file's."""
_MOST_RANGES_SHOWN = 50


@dataclass
class Job:
    target: Target
    source: Path
    output: Path
    whole_requests: bool
    ignored: Sequence[str]
    kept: Sequence[str]
    in_flight: int | None
    timeout: float | None
    rows: int = 0
    failures: list[dict[str, Any]] = field(default_factory=list)
    versions: set[int] = field(default_factory=set)
    """Of the model, that have answered. It is empty until a row succeeds."""
    seconds: float = 0.0
    _shown: int = 0

    def run(self) -> None:
        target, started = self.target, time.monotonic()
        for flag, names in {"--ignore": self.ignored, "--keep": self.kept}.items():
            if inputs := [name for name in names if name in target.spec.required]:
                raise UserError(f"{flag} names {inputs[0]!r}, which the model needs")
        form = JobForm(
            target.spec,
            self.whole_requests,
            ignored=self.ignored,
            kept=self.kept,
            can_carry=can_carry(self.output),
            signature=target.signature,
        )
        pace = Pace(target, are_independent(target) and not self.whole_requests, self.in_flight)
        before = revisions(target)
        with (
            open_rows(self.source, form) as rows,
            open_writer(self.output, target.spec) as writer,
        ):
            if self.output.exists() and self.output.samefile(self.source):
                raise UserError(f"--output is the input, {self.source}; choose another")
            with (
                closing(send_rows(target, rows.each, pace, self.timeout)) as outcomes,
                # With `disable=None` there is a bar only on a terminal.
                tqdm(total=rows.total, unit=" rows", leave=False, disable=None) as bar,
            ):
                for outcome in outcomes:
                    self._record(outcome, form, writer)
                    bar.update(outcome.block.rows)
                    if self.rows == HOPELESS_AFTER and not self.versions:
                        break
            if any_changed(before, revisions(target)):
                raise UserError(
                    f"model {target.model!r} was replaced during the job, so its answers may be of "
                    "two models and nothing was written; run again"
                )
            self._close_the_account()
        self.seconds = time.monotonic() - started

    def as_json(self) -> dict[str, Any]:
        return {
            "output": str(self.output),
            "rows": self.rows,
            "failures": self.failures,
            "versions": sorted(self.versions),
            "seconds": self.seconds,
        }

    def __str__(self) -> str:
        marked = f", {len(self.failures):,} of them marked as failed," if self.failures else ""
        speed = f"{figure(self.seconds)} s ({figure(self.rows / self.seconds)} rows/s)"
        return f"Wrote {counted(self.rows, 'row')}{marked} to {self.output} in {speed}"

    def _record(self, outcome: Outcome, form: RowForm, writer: Writer) -> None:
        block, outputs = outcome
        try:
            if isinstance(outputs, str):
                raise InvalidInput(outputs)
            if block.rows == 1:
                writer.add({n: x[None] for n, x in form.answer(outputs).items()}, block.carried)
            elif all(x.shape[:1] == (block.rows,) for x in outputs.values()):
                writer.add(outputs, block.carried)
            else:
                raise UserError(
                    f"{block.rows} rows got another number of answers; give --retries 0"
                )
            self.versions.add(outputs.version)
        except InvalidInput as error:
            writer.add_failure(self.rows, error.message, block.carried)
            self.failures.append({"row": self.rows, "line": block.lines[0], "error": error.message})
        self.rows += block.rows
        # Failures are held back until a row succeeds, so that a file that is all wrong is one line.
        while self.versions and self._shown < min(len(self.failures), MOST_FAILURES_SHOWN):
            _tell(_described(self.failures[self._shown]))
            self._shown += 1

    def _close_the_account(self) -> None:
        if not self.rows:
            raise UserError(f"{self.source}: it has no rows")
        if not self.versions:
            which = f"the first {self.rows:,} rows" if self.rows == HOPELESS_AFTER else "every row"
            raise UserError(f"{which} of {self.source} failed; {_described(self.failures[0])}")
        if self.failures:
            numbers = _ranges(failure["row"] for failure in self.failures)
            _tell(
                f"{len(self.failures):,} of {self.rows:,} rows failed, counting from 0: {numbers}"
            )


def _described(failure: dict[str, Any]) -> str:
    return f"{place(failure['row'], failure['line'])}: {failure['error']}"


def _ranges(numbers: Iterable[int]) -> str:
    """Such as `3, 7-9`."""
    groups = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = ([number for _, number in group] for _, group in groups)
    texts = (f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    shown = ", ".join(islice(texts, _MOST_RANGES_SHOWN))
    return f"{shown}, ... (--json lists all)" if next(texts, None) else shown


def _tell(line: str) -> None:
    """Prints above the progress bar."""
    tqdm.write(plain(line), sys.stderr)
