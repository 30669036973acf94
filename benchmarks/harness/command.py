"""The command line that every benchmark has."""

import argparse
import signal
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeAlias

from benchmarks.harness import BenchmarkError, machine
from benchmarks.harness.report import Row, targets_table
from benchmarks.harness.rounds import Rounds
from carpool_client import CarpoolError

Part: TypeAlias = Callable[[Rounds], Iterable[Row]]


def parser_for(about: str, parts: Collection[str], default: Rounds) -> argparse.ArgumentParser:
    def part(name: str) -> str:
        if name not in parts:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(parts)}")
        return name

    parser = argparse.ArgumentParser(description=about)
    if parts:
        parser.add_argument("parts", nargs="*", type=part, help=f"any of {', '.join(parts)}")
    parser.add_argument(
        "--rounds", type=within(int, 1, 100), default=default.count, help="default: %(default)s"
    )
    parser.add_argument(
        "--seconds",
        type=within(float, 0.05, 60),
        default=default.seconds,
        help="each contender's turn in a round; default: %(default)s",
    )
    return parser


def within(kind: type, least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= (value := kind(text)) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not from {least} to {most}")
        return value

    return number


@contextmanager
def measuring() -> Iterator[None]:
    """Keeps this process, and so all load, on the load's core. SIGTERM still ends the servers."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with machine.pinned(machine.LOAD_CORE):
            yield
    except (BenchmarkError, CarpoolError) as error:
        sys.exit(f"error: {error}")


def run_parts(parts: Mapping[str, Part], rounds: Rounds) -> None:
    rows: list[Row] = []
    try:
        with measuring():
            for name, part in parts.items():
                print(name, file=sys.stderr)
                rows += part(rounds)
    finally:
        if rows:
            method = f"{rounds.count} rounds of {rounds.seconds:g} s."
            print(f"{targets_table(rows)}\n\n{method} {machine.describe()}")


def main(about: str, parts: Mapping[str, Part], default: Rounds) -> None:
    options = parser_for(about, parts, default).parse_args()
    chosen = {name: parts[name] for name in options.parts or parts}
    run_parts(chosen, Rounds(options.rounds, options.seconds))
