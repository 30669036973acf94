"""What one request's nodes call, chosen as it is admitted and kept open until it ends.

The admitting thread fills it before any node starts. Nested graphs only read it, so it has no lock.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from typing import Any

from carpool_batching.core.errors import SessionError, as_outcome
from carpool_batching.graph.definition import Callee, Node


class Pins:
    """`outer` is that of a request that has come to call a graph which it had not pinned."""

    def __init__(self, outer: "Pins | None", repeatable: bool) -> None:
        self._repeatable: bool = outer._repeatable if outer else repeatable
        self.callees: dict[object, Mapping[str, Callee | SessionError]] = {}
        """By graph, for each node that has a `Pin`: what it calls, or why there is nothing."""
        self._held: dict[Hashable, Any] = dict(outer._held) if outer else {}
        self._users = Counter(self._held.keys())
        self._releases: list[tuple[Callable[[Any], object], Any]] = []

    def take(self, graph: object, nodes: Mapping[str, Node]) -> list[Callee]:
        """Returns the callees that were found. Call it again if the graph is called again."""
        found: dict[str, Callee | SessionError] = {}
        self.callees[graph] = found
        for name, node in nodes.items():
            if (pin := node.pin) is None:
                continue
            self._users[pin.key] += 1
            try:
                if pin.key not in self._held:
                    self._held[pin.key] = held = pin.hold(self._repeatable)
                    self._releases.append((pin.release, held))
                found[name] = pin.callee(self._held[pin.key])
            except SessionError as error:  # It matters only if the request needs this node.
                found[name] = as_outcome(error)
        return [callee for callee in found.values() if isinstance(callee, Callee)]

    def is_shared(self, node: Node) -> bool:
        """Whether another node of the request must call the same thing."""
        return node.pin is not None and self._users[node.pin.key] > 1

    def release(self) -> None:
        self.callees.clear()
        self._held.clear()
        while self._releases:
            release, held = self._releases.pop()
            release(held)
