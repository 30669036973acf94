"""Which class names each version of a model has. It is handed the time, and reads no files.

The versions share one list of names, and a release changes the list and adds a version, in either
order. So a change near a new version's arrival is that version's, and older ones keep their names.
Any other change is a correction, for the newest version and those that had the same names.
"""

import math
from collections.abc import Mapping, Set

from carpool_server.models.recipes import Names

RELEASE_SECONDS = 600.0
"""How far apart the two halves of one release may be."""


class NamesByVersion:
    def __init__(self) -> None:
        self._names: dict[int, Names] = {}
        self._listed: Names = {}
        # The lowest version of a release that has had no names of its own, and when it came.
        self._newcomer, self._arrived_at = 0, -math.inf
        # What the last correction replaced, and when. A release may yet claim it.
        self._corrected: dict[int, Names] = {}
        self._corrected_at = -math.inf

    def update(
        self, listed: Names, versions: Set[int], failed: Set[int], now: float
    ) -> Mapping[int, Names]:
        if not versions:
            return {}
        changed = bool(self._names) and listed != self._listed
        if arrived := [n for n in versions if n > max(self._names, default=math.inf)]:
            self._newcomer, self._arrived_at = min(arrived), now
            if not changed and now - self._corrected_at < RELEASE_SECONDS:
                self._names |= self._corrected
                self._arrived_at = -math.inf
            self._corrected_at = -math.inf
        self._names = {number: self._names.get(number, listed) for number in versions}
        if changed:
            self._change(listed, failed, now)
        self._listed = listed
        return self._names

    def _change(self, listed: Names, failed: Set[int], now: float) -> None:
        names, newest = self._names, max(self._names)
        if now - self._arrived_at < RELEASE_SECONDS and self._newcomer <= newest:
            takers = [number for number in names if number >= self._newcomer]
            self._arrived_at = -math.inf
        elif newest in failed:
            takers = [newest]
        else:
            takers = [number for number in names if names[number] == names[newest]]
            # Names that were given for the first time, or taken away, are no release's.
            if listed and names[newest]:
                self._corrected, self._corrected_at = {n: names[n] for n in takers}, now
        names |= {number: listed for number in names if number in takers or not names[number]}
