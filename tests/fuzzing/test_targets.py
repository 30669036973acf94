"""The checks of `make fuzz`, on their seeds and on seeded damage to them."""

import importlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzz.targets import NAMES

TARGETS = [importlib.import_module(f"fuzz.targets.{name}") for name in NAMES]
each_target = pytest.mark.parametrize("target", TARGETS, ids=NAMES)
# Where, how many bytes go, and what takes their place.
edits = st.tuples(st.integers(0, 400), st.integers(0, 2), st.binary(max_size=2))


@each_target
def test_every_seed_is_valid(target):
    assert [target.check(seed) for seed in target.SEEDS] == [True] * len(target.SEEDS)


@each_target
@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.integers(0, 9), st.lists(edits, min_size=1, max_size=2))
def test_any_damage_is_decoded_or_refused(target, seed, changes):
    data = bytearray(target.SEEDS[seed % len(target.SEEDS)])
    for place, removed, inserted in changes:
        start = place % len(data)
        data[start : start + removed] = inserted
    assert target.check(bytes(data)) in (True, False)
