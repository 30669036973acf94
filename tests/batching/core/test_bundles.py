"""A member of a bundle gets what it would get as a task of its own."""

import math
from dataclasses import dataclass, field

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool_batching import Code, Drop, QueuedSession, Result
from carpool_batching.core.bundle import Bundle
from carpool_batching.core.layout import flatten
from support.sessions import Rig

POISON = -7


def model(x):
    if (x == POISON).any():
        raise ValueError(f"poison among {sorted(set(x[:, 0].tolist()))}")
    return {"y": x * 2}


@dataclass
class Member:
    x: np.ndarray
    deadline: float = math.inf
    is_gone: bool = False
    outcomes: list = field(default_factory=list)

    @property
    def code(self):
        (outcome,) = self.outcomes
        return getattr(outcome, "code", None)


class Members(Bundle):
    """`parts` comes to hold every bundle that is cut from it."""

    def __init__(self, session, members, parts):
        plan = session.prepare(flatten({"x": members[0].x})[0])
        data = b"".join(member.x.tobytes() for member in members)
        super().__init__(plan, [data], len(members), [member.deadline for member in members])
        self.members, self.parts = members, parts
        parts.append(self)

    def hand_over(self, count, head):
        head.members, self.members, head.parts = (
            self.members[:count],
            self.members[count:],
            self.parts,
        )
        self.parts.append(head)

    def any_gone(self):
        return any(member.is_gone for member in self.members)

    def complete(self, outcome):
        is_answer = isinstance(outcome, Result)
        shares = np.split(outcome["y"], self.count) if is_answer else [outcome] * self.count
        for member, share in zip(self.members, shares, strict=True):
            member.outcomes.append(share)


def send(session, values, deadlines=None, parts=None):
    deadlines = deadlines or [math.inf] * len(values)
    members = [Member(np.int64([[x]]), at) for x, at in zip(values, deadlines, strict=True)]
    session.enqueue_bundle(Members(session, members, [] if parts is None else parts))
    return members


def test_a_bundle_is_cut_at_the_size_of_a_batch():
    rig = Rig(model, max_batch_size=4)
    members = send(rig.session, range(3)) + send(rig.session, range(3, 10))
    rig.drain()
    assert rig.model.sizes == [4, 4, 2]
    assert [member.outcomes[0].item() for member in members] == list(range(0, 20, 2))


def test_a_poison_member_fails_alone():
    rig = Rig(model)
    members = send(rig.session, [1, POISON, 3, 4])
    rig.drain()
    assert [member.code for member in members] == [None, Code.INTERNAL, None, None]
    assert members[1].outcomes[0].message.endswith(f"among [{POISON}]")


def test_without_reruns_no_member_sees_the_text_of_the_error():
    rig = Rig(model, rerun_failed=False)
    members = send(rig.session, [1, POISON])
    rig.drain()
    assert not any("poison" in member.outcomes[0].message for member in members)


def test_a_full_queue_lets_in_as_many_as_fit():
    rig = Rig(model, max_queued_rows=5)
    members = send(rig.session, range(8))
    rig.drain()
    assert [member.code for member in members] == [None] * 5 + [Code.UNAVAILABLE] * 3
    assert rig.observer.drops == [Drop.QUEUE_FULL] * 3


def test_only_the_members_whose_deadline_has_passed_expire():
    rig = Rig(model)
    members = send(rig.session, range(4), [rig.clock() + seconds for seconds in (-1, 1, 3, 4)])
    rig.clock.advance(2)
    rig.drain()
    assert [member.code for member in members] == [Code.DEADLINE_EXCEEDED] * 2 + [None] * 2
    assert rig.model.calls[0].options.deadline == members[-1].deadline


def test_a_member_that_has_gone_leaves_the_queue_and_cannot_cancel_a_shared_run():
    rig, parts = Rig(model), []
    members = send(rig.session, range(3), parts=parts)
    members[1].is_gone = True
    parts[0].drop_departed()
    assert (members[1].code, rig.session.queued_rows()) == (Code.CANCELLED, 2)
    rig.drain()
    send(rig.session, range(2))
    rig.drain()
    assert rig.model.fed() == [[[0], [2]], [[0], [1]]]
    assert [call.options.cancellation for call in rig.model.calls] == [None, None]


def test_a_session_that_does_not_merge_runs_each_member_alone():
    rig = Rig(model)
    members = send(QueuedSession(rig.model, scheduler=rig.scheduler), range(3))
    rig.drain()
    assert (rig.model.sizes, [member.code for member in members]) == ([1] * 3, [None] * 3)


bundles = st.tuples(
    st.sampled_from([(1, 2), (1, 2), (2, 2), (1, 3), (9, 2), (0, 2)]),
    st.lists(
        st.tuples(st.sampled_from([math.inf] * 3 + [1, 3]), st.integers(0, 9)),
        min_size=1,
        max_size=12,
    ),
)
events = st.one_of(bundles, st.integers(0, 99), st.sampled_from(["step", "wait"]))
options = st.fixed_dictionaries(
    {
        "max_batch_size": st.sampled_from([1, 5, 8, 64]),
        "batch_timeout_ms": st.sampled_from([0, None, 1500]),
        "max_queued_rows": st.sampled_from([4096, 4096, 7]),
        "pad": st.sampled_from([{}, {"x": 0}]),
    }
).map(lambda given: given | {"trim": {"y": "x"} if given["pad"] else {}})


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(options, st.lists(events, min_size=3, max_size=12))
def test_any_mix_of_bundles(options, events):
    rig, sent, parts = Rig(model, **options), [], []
    for event in events:
        if event == "step":
            rig.step()
        elif event == "wait":
            rig.clock.advance(1)
        elif isinstance(event, tuple):
            members = []
            for seconds, luck in sorted(event[1]):
                x = np.full(event[0], len(sent) + len(members) + 1)
                x.flat[-1:] = x.flat[-1:] if luck else POISON
                members.append(Member(x, rig.clock() + seconds))
            sent += members
            rig.session.enqueue_bundle(Members(rig.session, members, parts))
        elif sent and not (member := sent[event % len(sent)]).outcomes:
            member.is_gone = True
            for part in parts[:]:
                part.drop_departed()
            assert member.code in (Code.CANCELLED, Code.DEADLINE_EXCEEDED)
    rig.session.close()
    for member in sent:
        excuses = {
            Code.CANCELLED: member.is_gone,
            Code.DEADLINE_EXCEEDED: member.deadline <= rig.clock(),
            Code.UNAVAILABLE: options["max_queued_rows"] == 7,
        }
        if excuses.get(member.code):
            continue
        if POISON in member.x:
            own = sorted(set(member.x[:, 0].tolist()))
            assert member.outcomes[0].message == f"the model raised ValueError: poison among {own}"
        else:
            np.testing.assert_array_equal(member.outcomes[0], member.x * 2, strict=True)
    assert max(rig.model.sizes, default=0) <= options["max_batch_size"]
    assert rig.session.queued_rows() == 0
