"""Carpool at its default settings, beside each peer at its best and the bare model."""

import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import command, machine
from benchmarks.harness.rounds import Rounds
from benchmarks.peers import results
from benchmarks.peers.cases import CASES, run_case
from benchmarks.peers.servers import PEERS, Peer

FULL_RUN = machine.ROOT / "build" / "bench"


def measure(cases: Sequence[str], peers: Sequence[Peer], rounds: Rounds, folder: Path) -> None:
    releases = "".join(f" {peer.title} {peer.release}." for peer in peers)
    about = f"{rounds.count} rounds of {rounds.seconds:g} s. {machine.describe()}{releases}"
    outcomes = {}
    with command.measuring():
        for peer in peers:
            peer.install()
        for case in cases:
            print(case, file=sys.stderr)
            outcomes[case] = run_case(CASES[case], peers, rounds)
            results.save(folder, outcomes, about)


def main() -> None:
    parser = command.parser_for(__doc__, CASES, Rounds(5, 1))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--render", type=Path, metavar="FOLDER", help="only redraw from its JSON")
    options = parser.parse_args()
    if folder := options.render:
        if not (folder / "peers.json").is_file():
            parser.error(f"{folder} has no peers.json")
    else:
        is_full = not options.parts and set(options.peers) == set(PEERS)
        folder = FULL_RUN if is_full else FULL_RUN / "partial"
        peers = [peer for name, peer in PEERS.items() if name in options.peers]
        measure(options.parts or CASES, peers, Rounds(options.rounds, options.seconds), folder)
    print(results.render(folder))
    print(f"The raw results, the table and the chart are in {folder}", file=sys.stderr)


if __name__ == "__main__":
    main()
