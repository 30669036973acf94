"""What is compared, and the run of one comparison."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from benchmarks.harness.h2load import load
from benchmarks.harness.protocols import MODEL_INFER, as_json
from benchmarks.harness.rounds import Contender, Rounds, Sample, fastest
from benchmarks.harness.servers import Server, carpool
from benchmarks.harness.workloads import Workload, image, minilm, mlp, tiny
from benchmarks.peers.clients import through_map, through_tritonclient
from benchmarks.peers.servers import PEERS, Peer, Setting

CARPOOL, TRITON, BARE = "Carpool", PEERS["triton"].title, "Bare model"


class Case(NamedTuple):
    title: str
    workload: Callable[[], Workload]
    callers: int | None
    """None is one Python process, with its own client for each server."""
    settings: Sequence[tuple[int, int]]
    """The batch sizes and waits, in milliseconds, among which a peer's best is sought."""
    chart_only: bool = False
    rest: bool = False
    """Whether requests are JSON over HTTP/1.1. Triton is then the only peer."""


class Outcome(NamedTuple):
    samples: dict[str, list[Sample]]
    settings: dict[str, str]
    carpool_peak_mb: float


CASES = {
    "tiny": Case("`tiny`, 64 callers", tiny, 64, [(1, 0), (16, 0), (32, 0), (64, 0), (64, 2)]),
    "mlp": Case("`mlp`, 64 callers", mlp, 64, [(1, 0), (16, 0), (32, 0), (64, 0), (64, 2)]),
    "mlp-1": Case("`mlp`, one caller", mlp, 1, [(1, 0)]),
    "mlp-8": Case("`mlp`, 8 callers", mlp, 8, [(1, 0), (4, 0), (8, 0), (8, 2)], chart_only=True),
    "mlp-256": Case("`mlp`, 256 callers", mlp, 256, [(64, 0), (128, 0), (256, 2)], chart_only=True),
    "image": Case("`image`, 64 callers", image, 64, [(1, 0), (4, 0), (16, 0)]),
    "minilm": Case("`minilm`, 64 callers", minilm, 64, [(1, 0), (4, 0), (8, 0), (16, 0)]),
    "tiny-rest": Case("`tiny` as JSON", tiny, 64, [(1, 0), (32, 0), (64, 0), (64, 2)], rest=True),
    "mlp-rest": Case("`mlp` as JSON", mlp, 64, [(16, 0), (32, 0), (64, 0), (64, 2)], rest=True),
    "map": Case("`mlp`, one Python client", mlp, None, [(32, 0), (64, 2), (128, 0)]),
}


def run_case(case: Case, peers: Sequence[Peer], rounds: Rounds) -> Outcome:
    workload = case.workload()
    rounds = rounds.longer(0.5 if case.chart_only else workload.slowness)
    with ExitStack() as stack:
        ours = stack.enter_context(carpool({"model": {"path": workload.path}}))
        if case.rest:
            default = load(ours.over_http(), as_json("model"), "model", workload, case.callers)
        elif case.callers:
            default = load(ours, MODEL_INFER, "model", workload, case.callers)
        else:
            default = partial(through_map, ours, "model", workload)
        how = {"rest": True} if case.rest else {}
        if case.rest or not case.callers:
            peers = [peer for peer in peers if peer.title == TRITON]
        finalists: dict[str, Mapping[str, Contender]] = {CARPOOL: {"default settings": default}}
        for peer in peers:
            server, settings = stack.enter_context(peer.serve(workload, case.settings, **how))
            # Most targets are against Triton, so one short round does not settle its best.
            keep = 2 if peer.title == TRITON else 1
            finalists[peer.title] = rounds.screen(_ways(case, peer, server, settings), keep)
        if case.callers == 1:
            finalists[BARE] = {"bare model, batch 1": partial(workload.bare, [workload.feeds])}
        elif not (case.chart_only or case.rest):
            finalists[BARE] = rounds.screen(workload.bare_by_size())
        results = rounds.alternate({k: v for ways in finalists.values() for k, v in ways.items()})
        best = {title: fastest(results, ways) for title, ways in finalists.items()}
        return Outcome({title: results[name] for title, name in best.items()}, best, ours.peak_mb())


def _ways(
    case: Case, peer: Peer, server: Server, settings: Sequence[Setting]
) -> dict[str, Contender]:
    workload, ways = case.workload(), {}
    for setting in settings:
        name = f"{peer.title}, batch {setting.batch_size}, wait {setting.wait_ms} ms"
        if case.callers:
            protocol = as_json(setting.name) if case.rest else peer.protocol(workload, setting)
            ways[name] = load(server, protocol, setting.name, workload, case.callers)
        else:
            send = partial(through_tritonclient, server, setting.name, workload)
            ways[f"{name}, stream"] = partial(send, True)
            ways[f"{name}, async_infer"] = partial(send, False)
    return ways
