"""The sentence about what batching gains, from curves whose answer is known."""

import pytest

from carpool_batching.policy import CostPoint
from carpool_server.observability.gain import curves, gain
from carpool_server.observability.traffic import Recent

# Rows, milliseconds, runs.
PAYS = [(1, 2, 50), (8, 4, 50), (32, 8, 50)]
COMPARED = (
    "Batching gets {} times the rows a second from the model: a run of {} rows takes {} ms, and a "
    "run of 1 row 2 ms."
)
AT_32 = COMPARED.format("8.0", 32, 8)


def points(measured, width=64):
    return [CostPoint(rows, width, ms / 1000, runs) for rows, ms, runs in measured]


def traffic(rows_per_run, requests_per_run=None):
    return Recent(0, 0, None, None, rows_per_run, requests_per_run or rows_per_run)


@pytest.mark.parametrize(
    ("measured", "recent", "sentence", "factor"),
    [
        (PAYS, traffic(9), COMPARED.format("4.0", 8, 4), 4),
        (PAYS, traffic(200), AT_32, 8),
        ([(1, 2, 9), (8, 20, 9)], traffic(8), COMPARED.format("only 0.8", 8, 20), 0.8),
        (PAYS, traffic(None), f"No run has ended lately, so nothing is merged now. {AT_32}", None),
        (
            PAYS,
            traffic(32, 1),
            f"Requests come one at a time, so nothing is merged now. {AT_32}",
            None,
        ),
        (
            PAYS[:1],
            traffic(1),
            "Requests come one at a time, and only runs of about 1 row are measured, so no gain is "
            "known yet.",
            None,
        ),
        (
            [(1, 500, 1), (8, 4, 50)],
            traffic(8),
            "Only runs of about 8 rows are measured, so no gain is known yet.",
            None,
        ),
        (
            [(1, 50, 9), (8, 4, 50)],
            traffic(8),
            "Run times are too uneven to measure a gain; other work may be taking the CPU.",
            None,
        ),
        ([], traffic(None), "Too few requests have run to measure what batching gains.", None),
    ],
    ids=["near", "beyond", "loss", "idle", "lone", "one size", "cold run", "noise", "nothing"],
)
def test_sentences(measured, recent, sentence, factor):
    assert gain(curves({"s": points(measured)}), recent) == (sentence, pytest.approx(factor))


def test_one_long_row_is_not_taken_for_a_batch():
    learned = curves({"s": points(PAYS[:1]) + points(PAYS[:1], width=127) + points(PAYS[1:])})
    start = "Runs average 1.3 rows, so little is gained now. "
    assert gain(learned, traffic(1.3)) == (start + COMPARED.format("4.0", 8, 4), None)


def test_short_rows_are_not_compared_with_long_ones():
    learned = curves({"s": points([(1, 1, 5)], width=8) + points(PAYS)})
    assert [curve.width for curve in learned] == [64, 8]
    assert gain(learned, traffic(32)).factor == pytest.approx(8)


def test_wider_rows_of_one_curve_count_for_more():
    [curve] = curves({"s": points([(1, 2, 5)]) + points([(4, 4, 5)], width=96)})
    assert [point.rows for point in curve.points] == [1, 6]
