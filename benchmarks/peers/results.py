"""Raw results as JSON, and the table and chart that are made from them."""

import json
from collections.abc import Mapping
from pathlib import Path

from benchmarks.harness.rounds import Sample
from benchmarks.peers import chart, tables
from benchmarks.peers.cases import Outcome


def save(folder: Path, outcomes: Mapping[str, Outcome], about: str) -> None:
    cases = {
        case: outcome._asdict()
        | {"samples": {who: [s._asdict() for s in each] for who, each in outcome.samples.items()}}
        for case, outcome in outcomes.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "peers.json").write_text(json.dumps({"about": about, "cases": cases}, indent=1))


def render(folder: Path) -> str:
    """Writes `peers.md` and `peers.svg` from `peers.json`, and returns the Markdown."""
    raw = json.loads((folder / "peers.json").read_text())
    outcomes = {}
    for case, fields in raw["cases"].items():
        samples = {who: [Sample(**s) for s in each] for who, each in fields["samples"].items()}
        outcomes[case] = Outcome(**fields | {"samples": samples})
    (folder / "peers.md").write_text(text := tables.markdown(outcomes, raw["about"]))
    (folder / "peers.svg").unlink(missing_ok=True)
    if picture := chart.svg(outcomes, raw["about"]):
        (folder / "peers.svg").write_text(picture)
    return text
