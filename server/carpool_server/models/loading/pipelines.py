"""Serves a model whose settings have a `[graph]`: a pipeline of other served models."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import NamedTuple

from carpool_batching import (
    BatchingOptions,
    Code,
    RunOptions,
    Scheduler,
    SessionError,
    made_up_feeds,
)
from carpool_batching.core.task import Outcome
from carpool_batching.graph import (
    Argument,
    Callee,
    Graph,
    GraphError,
    GraphSession,
    Node,
    Output,
    Pin,
)
from carpool_server.backends import DEFAULT_SIGNATURE, LoadError
from carpool_server.models.loading.class_names import with_fitting_names
from carpool_server.serving.gateway import Header
from carpool_server.serving.joining import JoiningSession
from carpool_server.serving.meters import NODE_API, VersionMeters
from carpool_server.serving.registry import Registry, Share, Unopened
from carpool_server.serving.served import ServedSignature, ServedVersion
from carpool_server.settings import GraphSettings, ModelSettings, NodeSettings

GRAPH_BACKEND = "graph"


class WaitingForModels(LoadError):
    """A pipeline may load once the models in `names` have the versions that it calls."""

    def __init__(self, names: tuple[str, ...], message: str) -> None:
        super().__init__(message)
        self.names = names


class _Held(NamedTuple):
    version: ServedVersion
    share: Share | None = None


def load_pipeline(
    name: str, number: int, settings: ModelSettings, registry: Registry, scheduler: Scheduler
) -> ServedVersion:
    """Raises `LoadError`. It never blocks."""
    graph = settings.graph
    assert graph is not None, "only a pipeline is loaded as one"
    _check_settings(settings, graph)
    _refuse_cycles(name, graph, registry)
    _await_models(graph, registry)
    meters = VersionMeters()
    limits = BatchingOptions(
        max_queued_rows=settings.batching.max_queued_rows,
        max_queued_bytes=settings.batching.max_queued_bytes,
    )
    definition = _definition(graph, settings.attrs, registry)
    try:
        session = GraphSession(definition, limits, scheduler=scheduler, observer=meters)
    except GraphError as error:
        raise LoadError(str(error)) from None
    except SessionError as error:  # A model went away just now.
        raise WaitingForModels(called_models(graph), error.message) from None
    note = "It is a pipeline: requests are merged at each of its nodes."
    return ServedVersion(
        name=name,
        number=number,
        backend=GRAPH_BACKEND,
        settings=with_fitting_names(settings, [session.spec], name),
        signatures={DEFAULT_SIGNATURE: ServedSignature(session, session.spec, "off", note)},
        meters=meters,
        trouble=lambda: _trouble(registry, graph, session, {}),
    )


def seek_an_answer(pipeline: ServedVersion, registry: Registry) -> None:
    """Sends it one made-up request, if that can do no harm, so that it need not be tried out."""
    warmup, signature = pipeline.settings.warmup, pipeline.signature()
    if warmup.enabled and registry.is_effect_free(pipeline):
        options = RunOptions(deadline=monotonic() + warmup.timeout_s)
        with suppress(SessionError):
            signature.session.run(made_up_feeds(signature.spec), options=options)


def called_models(graph: GraphSettings) -> tuple[str, ...]:
    return tuple(dict.fromkeys(node.model or name for name, node in graph.nodes.items()))


def _check_settings(settings: ModelSettings, graph: GraphSettings) -> None:
    if settings.inputs or settings.outputs:
        raise LoadError(
            "a pipeline takes neither [inputs] nor [outputs]; declare types in [graph.arguments] "
            "and [graph.results], and bounds on the models that it calls"
        )
    if settings.batching.mode in ("prefer_batch", "batch", "map"):
        raise LoadError("a pipeline has no batching.mode; set it on the models that it calls")
    for result in settings.class_names:
        if result not in graph.results:
            raise LoadError(f"class_names: there is no result {result!r}")
    for name, node in graph.nodes.items():
        if node.version is not None and node.label:
            raise LoadError(f"node {name!r} has both a version and a label; give only one")


def _refuse_cycles(name: str, graph: GraphSettings, registry: Registry) -> None:
    """Goes by name, over every served version, since any of them may become a node's."""
    entries, seen = registry.entries, set()
    paths: list[tuple[str, ...]] = [(name, model) for model in called_models(graph)]
    for *path, model in paths:  # It grows as it is walked.
        if model == name:
            cycle = " -> ".join(map(repr, (*path, model)))
            raise LoadError(f"pipelines cannot call each other in a cycle: {cycle}")
        if model in entries and model not in seen:
            seen.add(model)
            for version in entries[model].versions.values():
                if inner := version.settings.graph:
                    paths += [(*path, model, called) for called in called_models(inner)]


def _await_models(graph: GraphSettings, registry: Registry) -> None:
    missing: dict[str, str] = {}
    for name, node in graph.nodes.items():
        model = node.model or name
        try:
            version = registry.resolve(model, node.version, node.label or "")
        except SessionError as error:
            if isinstance(error, Unopened):  # Only a load tells its types.
                error.version.room.ask()
            missing.setdefault(model, f"node {name!r} needs {_wanted(model, node)}")
            continue
        try:
            spec = version.signature(_signature(version, node)).spec
        except SessionError as error:
            raise LoadError(f"node {name!r}: {error.message}") from None
        if spec.streams:
            raise LoadError(
                f"node {name!r}: model {model!r} streams its replies (it is decoupled), which a "
                "pipeline or ensemble cannot pass on; call it from a decoupled Python model"
            )
    if missing:
        reasons = "; ".join(f"{needs}, which is not loaded" for needs in missing.values())
        raise WaitingForModels(tuple(missing), reasons)


def _trouble(
    registry: Registry, graph: GraphSettings, session: GraphSession, seen: dict[GraphSession, str]
) -> str:
    """`seen` has the answers so far, so that a pipeline that many nodes call is looked at once."""
    if session not in seen:
        seen[session] = "pipelines call each other in a cycle"  # If it is reached from itself.
        seen[session] = _node_trouble(registry, graph, seen) or _misfit(session)
    return seen[session]


def _node_trouble(registry: Registry, graph: GraphSettings, seen: dict[GraphSession, str]) -> str:
    for name, node in graph.nodes.items():
        try:
            version = registry.resolve(node.model or name, node.version, node.label or "")
            session = version.signature(_signature(version, node)).session
        except SessionError as error:
            return f"node {name!r}: {error.message}"
        if version.settings.graph and isinstance(session, GraphSession):
            trouble = _trouble(registry, version.settings.graph, session, seen)
        else:
            trouble = version.trouble()
        if trouble:
            return f"node {name!r}: model {version.name!r} cannot answer: {trouble}"
    return ""


def _misfit(session: GraphSession) -> str:
    try:
        session.check()
    except SessionError as error:
        return error.message
    return ""


def _signature(version: ServedVersion, node: NodeSettings) -> str:
    return version.signature_for(node.signature or "", node.inputs)


def _wanted(model: str, node: NodeSettings) -> str:
    if node.label:
        return f"the version of model {model!r} labelled {node.label!r}"
    return f"model {model!r}" + ("" if node.version is None else f" version {node.version}")


def _definition(graph: GraphSettings, attrs: Mapping[str, object], registry: Registry) -> Graph:
    return Graph(
        arguments={n: Argument(a.dtype, a.shape, a.optional) for n, a in graph.arguments.items()},
        nodes={name: _node(registry, n.model or name, n) for name, n in graph.nodes.items()},
        results={n: Output(r.source or "", r.dtype, r.shape) for n, r in graph.results.items()},
        attrs=attrs,
    )


def _node(registry: Registry, model: str, node: NodeSettings) -> Node:
    pin = Pin(
        key=(model, node.version, node.label or ""),
        hold=partial(_hold, registry, model, node),
        callee=partial(_callee, registry, node),
        release=lambda held: held.version.holds.release(),
    )
    return Node(
        lambda: _callee(registry, node, _Held(_resolve(registry, model, node))), node.inputs, pin
    )


def _hold(registry: Registry, model: str, node: NodeSettings, repeatable: bool) -> _Held:
    closing = None
    while True:
        share = None if repeatable else registry.pick(model, node.version, node.label or "")
        version = share.served if share else _resolve(registry, model, node)
        if version.holds.take():
            return _Held(version, share)
        if version is closing:
            raise SessionError(Code.UNAVAILABLE, f"model {model!r} is being unloaded")
        closing = version  # It was replaced between the look-up and now.


def _resolve(registry: Registry, model: str, node: NodeSettings) -> ServedVersion:
    """It goes past the gateway, so that a request that was accepted ends while that drains."""
    try:
        return registry.resolve(model, node.version, node.label or "")
    except SessionError as error:
        # NOT_FOUND would tell the caller that the pipeline is unknown.
        raise SessionError(Code.UNAVAILABLE, error.message) from None


def _callee(registry: Registry, node: NodeSettings, held: _Held) -> Callee:
    version, share = held
    signature = _signature(version, node)
    try:
        session = version.signature(signature).session
    except SessionError as error:
        raise SessionError(Code.FAILED_PRECONDITION, error.message) from None
    if version.signature(signature).has_sequences:
        to = Header(
            NODE_API, version.name, (), node.version, node.label or "", node.signature or ""
        )
        return Callee(JoiningSession(registry, version, to))
    rival = None
    tryout = share.tryout if share else registry.tryout(version, node.version, node.label or "")
    if tryout:
        rival = partial(tryout.session, version, signature, registry.is_stateful)
    return Callee(session, partial(_count, held, signature), rival)


def _count(held: _Held, signature: str, outcome: Outcome, seconds: float) -> None:
    version, share = held
    if share:
        share.rollout.count(share.number, outcome, seconds)
    version.count_call(NODE_API, signature, outcome, seconds)
