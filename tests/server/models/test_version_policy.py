import pytest
from hypothesis import given
from hypothesis import strategies as st

from carpool_server.models.version_policy import Selection, select_versions
from carpool_server.settings import VersionSettings


def plan(on_disk, loaded=(), broken=(), previous=None, **policy):
    return select_versions(
        VersionSettings(**policy),
        on_disk=set(on_disk),
        loaded=set(loaded),
        broken=set(broken),
        previous=previous,
    )


@pytest.mark.parametrize(
    ("policy", "broken", "wanted"),
    [
        ({}, (), {10}),
        ({}, (10,), {3}),
        ({}, (1, 2, 3, 10), set()),
        ({"latest": 2}, (3,), {2, 10}),
        ({"latest": 9}, (), {1, 2, 3, 10}),
        ({"all": True}, (2,), {1, 3, 10}),
        ({"specific": [2, 3, 7]}, (3,), {2}),
        ({"labels": {"stable": 1, "next": 11}}, (), {1, 10}),
    ],
)
def test_a_cold_start(policy, broken, wanted):
    assert plan({1, 2, 3, 10}, broken=broken, **policy) == Selection(wanted=wanted)


def test_the_old_version_goes_only_once_the_new_one_is_loaded():
    assert plan({1, 2}, loaded={1}) == Selection({2}, set(), default=1)
    assert plan({1, 2}, loaded={1, 2}) == Selection({2}, {1}, default=2)
    assert plan({1, 2, 3}, loaded={1, 2}, latest=2) == Selection({2, 3}, set(), default=2)


@pytest.mark.parametrize("on_disk", [{1, 2}, {2}])
@pytest.mark.parametrize("policy", [{}, {"all": True}, {"specific": [2]}, {"specific": [9]}])
def test_a_broken_version_displaces_nothing(on_disk, policy):
    result = plan(on_disk, loaded={1}, broken={2}, **policy)
    assert (result.unload, result.default) == (set(), 1)


def test_a_loaded_version_whose_files_are_spoilt_goes_on_serving():
    assert plan({1, 2}, loaded={2}, broken={2}) == Selection({2}, set(), default=2)


def test_deleting_the_newest_version_rolls_back():
    assert plan({1}, loaded={2}) == Selection({1}, set(), default=2)
    assert plan({1}, loaded={1, 2}) == Selection({1}, {2}, default=1)


def test_a_model_with_no_versions_left_is_unloaded():
    assert plan((), loaded={1, 2}, labels={"stable": 1}) == Selection(unload={1, 2})


def test_a_label_moves_only_once_its_new_version_is_loaded():
    before = plan({1, 2, 3}, {1, 3}, labels={"stable": 1})
    during = plan({1, 2, 3}, {1, 3}, previous=before, labels={"stable": 2})
    assert during == Selection({2, 3}, set(), 3, {"stable": 1})
    after = plan({1, 2, 3}, {1, 2, 3}, previous=during, labels={"stable": 2})
    assert after == Selection({2, 3}, {1}, 3, {"stable": 2})


def test_a_canary_never_becomes_the_default():
    labels = {"canary": 5}
    assert plan({3, 5}, {5}, specific=[3], labels=labels).default is None
    assert plan({3, 4, 5}, {3, 5}, specific=[4], labels=labels).default == 3


def test_a_labelled_default_stays_the_default_while_its_successor_loads():
    before = plan({1}, {1}, labels={"stable": 1})
    assert plan({1, 2}, {1}, previous=before, labels={"stable": 1}).default == 1


versions = st.integers(1, 5)
policies = st.one_of(
    st.fixed_dictionaries({"latest": st.integers(1, 3)}),
    st.just({"all": True}),
    st.fixed_dictionaries({"specific": st.lists(versions, min_size=1)}),
)
labels = st.dictionaries(st.sampled_from("ab"), versions)


@given(st.lists(st.tuples(st.sets(versions, min_size=1), st.sets(versions), policies, labels)))
def test_following_the_plans_settles_and_never_drops_a_route(changes):
    loaded, last = set(), Selection()
    for on_disk, spoilt, policy, labels in changes:
        broken = set()
        for _ in range(7):
            step = plan(on_disk, loaded, broken, last, labels=labels, **policy)
            loaded -= step.unload
            assert {step.default, *step.labels.values()} - {None} <= loaded
            assert last.default is None or step.default is not None
            assert last.labels.keys() & labels.keys() <= step.labels.keys()
            last = step
            if missing := step.wanted - loaded:
                (broken if min(missing) in spoilt else loaded).add(min(missing))
        assert last.wanted <= loaded
        assert not last.unload
