from hypothesis import given
from hypothesis import strategies as st

from carpool_batching import Window


@given(st.integers(1, 5), st.integers(0, 20), st.booleans(), st.randoms())
def test_any_schedule_gives_every_result_once_within_the_bound(size, count, ordered, random):
    window = Window(size, ordered=ordered)
    added, running, completed, taken = 0, [], [], []
    while not window.finished:
        possible = {"add": window.room, "complete": running, "take": window.ready}
        match random.choice([step for step, allowed in possible.items() if allowed]):
            case "add" if added == count:
                window.end()
            case "add":
                running.append(window.add(None))
                added += 1
            case "complete":
                completed.append(running.pop(random.randrange(len(running))))
                window.complete(completed[-1], completed[-1])
            case "take":
                taken.append(window.take())
        assert added - len(taken) <= size
        assert window.ready == (len(taken) in completed if ordered else taken != completed)
    assert sorted(taken) == list(range(count))
    assert taken == (sorted(completed) if ordered else completed)


def test_an_overfilled_window_has_no_room_until_it_drains():
    window = Window(2)
    for name in "abc":
        window.complete(window.add(name), name)
    assert window.room == 0
    assert [(window.take(), window.room) for _ in "abc"] == [("a", 0), ("b", 1), ("c", 2)]


def test_only_the_first_completion_counts():
    window = Window(2, ordered=False)
    ticket = window.add("call")
    window.complete(ticket, "first")
    window.complete(ticket, "second")
    assert (window.take(), window.ready) == ("first", False)


def test_closing_gives_the_running_calls_and_ignores_their_results():
    window = Window(4, ordered=False)
    first, second, _ = (window.add(name) for name in "abc")
    window.complete(second, "done")
    assert window.close() == ["c", "a"]
    window.complete(first, "late")
    assert (window.ready, window.room, window.finished, window.close()) == (False, 0, True, [])
