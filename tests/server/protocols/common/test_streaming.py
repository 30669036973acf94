"""`RequestStream` alone, on one thread: the test is both the transport and the model."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from carpool_batching import CancellationToken, Code, InvalidInput
from carpool_server.protocols.common import streaming
from carpool_server.protocols.common.streaming import RequestStream, StreamFormat, Unpacked
from carpool_server.transports.budgets import StreamBudgets
from carpool_server.transports.calls import Stream


class Rig(Stream):
    """Holds the listener to the rules of `Stream`. A message is requests with spaces between."""

    deadline = math.inf

    def header(self, name):
        return ""

    def __init__(self, size=4, ordered=True, packs=True):
        self.reading, self.writing = True, False
        self.budgets = StreamBudgets(2**30)
        self.written, self.statuses, self.running = [], [], []
        form = StreamFormat(
            unpack=lambda message: Unpacked(message.split(), math.inf, size, ordered),
            success=lambda index, reply: b"%d=%s " % (index, reply),
            failure=lambda index, request, error: b"%d!%s " % (index, error.code.name.encode()),
            packs=packs,
        )
        self.listener = RequestStream(self._handle, form, self)

    def _handle(self, call, payload):
        if payload == b"bad":
            raise InvalidInput("bad")
        if payload == b"bug":
            raise KeyError
        self.running.append((call, payload, token := CancellationToken()))
        return token

    def read(self):
        assert not self.reading
        self.reading = True

    def write(self, payload):
        assert not self.writing
        assert not self.statuses
        self.writing = True
        self.written.append(payload)

    def finish(self, error=None):
        self.statuses.append(error and error.code)

    def deliver(self, message):
        assert self.reading
        self.reading = False
        self.listener.on_message(message)

    def answer(self, place=0, reply=None):
        call, payload, _ = self.running.pop(place)
        call.reply(reply or payload)

    def flush(self):
        self.writing = False
        self.listener.on_written()


def test_answers_that_gather_behind_a_write_go_as_one_message():
    rig = Rig()
    rig.deliver(b"a b c")
    for _ in range(3):
        rig.answer()
    rig.flush()
    assert rig.written == [b"0=a ", b"1=b 2=c "]


def test_nothing_is_read_or_started_while_answers_wait_to_be_written():
    rig = Rig(size=2)
    rig.deliver(b"a b c d")
    rig.answer()
    rig.answer()
    assert (rig.running, rig.reading) == ([], False)
    rig.flush()
    assert (len(rig.running), rig.reading) == (2, True)


def test_bytes_in_progress_are_bounded_both_ways(monkeypatch):
    monkeypatch.setattr(streaming, "MAX_HELD_BYTES", 10)
    rig = Rig(size=100)
    rig.deliver(b"a b 0123456789 c")
    assert len(rig.running) == 3
    rig.answer(2, b"-")
    rig.answer(1, b"0123456789")
    rig.listener.on_end()
    assert len(rig.running) == 1
    rig.answer()
    rig.flush()
    assert [payload for _, payload, _ in rig.running] == [b"c"]


def test_a_message_is_packed_only_up_to_its_size(monkeypatch):
    monkeypatch.setattr(streaming, "MAX_PACKED_BYTES", 8)
    rig = Rig()
    rig.deliver(b"a b c 0123456789")
    rig.listener.on_end()
    for place in (3, 2, 1, 0):
        rig.answer(place)
    while rig.writing:
        rig.flush()
    assert (rig.written, rig.statuses[0]) == ([b"0=a 1=b ", b"2=c ", b"3=0123456789 "], None)


def test_a_fault_in_the_handler_fails_that_request_alone():
    rig = Rig()
    rig.deliver(b"bug a")
    rig.answer()
    rig.flush()
    assert rig.written == [b"0!INTERNAL ", b"1=a "]


def test_closing_cancels_what_runs_and_starts_no_more():
    rig = Rig(size=2)
    rig.deliver(b"a b c")
    rig.listener.on_closed()
    assert [token.cancelled for _, _, token in rig.running] == [True, True]
    rig.answer()
    assert (rig.written, len(rig.running)) == ([], 1)


def test_a_message_that_arrives_after_the_drain_does_not_run():
    rig = Rig()
    rig.deliver(b"a")
    rig.listener.on_drain()
    rig.deliver(b"b")
    rig.listener.on_end()
    rig.answer()
    rig.flush()
    assert (rig.written, rig.running, rig.statuses[0]) == ([b"0=a "], [], Code.UNAVAILABLE)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.lists(st.lists(st.sampled_from([b"a", b"b", b"bad"]), max_size=5), max_size=5),
    st.tuples(st.integers(1, 4), st.booleans(), st.booleans()),
    st.randoms(use_true_random=False),
)
def test_in_any_interleaving_each_request_is_answered_once(messages, options, random):
    size, ordered, packs = options
    rig, unsent = Rig(*options), [b" ".join(message) for message in messages]

    def read():
        if unsent:
            rig.deliver(unsent.pop(0))
        else:
            rig.reading = False
            rig.listener.on_end()

    def answer():
        rig.answer(random.randrange(len(rig.running)))

    while not rig.statuses:
        moves = {read: rig.reading, answer: rig.running, rig.flush: rig.writing}
        random.choice([move for move, possible in moves.items() if possible])()
        assert len(rig.running) <= size
    requests = [request for message in messages for request in message]
    expected = [
        b"%d!INVALID_ARGUMENT" % index if request == b"bad" else b"%d=%s" % (index, request)
        for index, request in enumerate(requests)
    ]
    answers = b"".join(rig.written).split()
    assert answers == expected if ordered else sorted(answers) == sorted(expected)
    assert packs or len(rig.written) == len(expected)
    assert set(rig.statuses) == {None}
