"""What `/metrics` says after known traffic."""

import shutil
import subprocess

import pytest
from grpc import StatusCode
from prometheus_client.parser import text_string_to_metric_families

from carpool_server.serving.histogram import Histogram
from support.scripted import RAISE, eventually, refusal, request, scripted_server
from support.servers import http_get

M = {"model": "m", "version": "1"}


@pytest.fixture(scope="module")
def used(tmp_path_factory):
    """Runs of 1, 3 (padded to 4), 1 and 2 rows. The last fails, and is run again as 1 and 1."""
    batching = {"batch_timeout_ms": 0, "allowed_batch_sizes": [1, 2, 4], "max_batch_size": 4}
    with scripted_server(tmp_path_factory.mktemp("used"), batching=batching) as scripted:
        run, calls = scripted.stub.Run, [scripted.hold()]
        for queued, rows in ((3, [1, 2, 3]), (5, [4, 5])):
            calls.append(run.future(request(*rows)))
            scripted.wait_until_queued(queued)
        calls.pop().cancel()
        eventually(lambda: scripted.metric("requests_total", status="CANCELLED"))
        scripted.while_held = {
            name: scripted.metric(name) for name in ("queued_rows", "pool_busy_threads")
        }
        scripted.script.release()
        scripted.replies = [call.result() for call in calls]
        scripted.script.close_gate()
        held, calls = scripted.hold(), []
        for queued, value in enumerate((6, RAISE), 1):
            calls.append(run.future(request(value)))
            scripted.wait_until_queued(queued)
        scripted.script.release()
        scripted.replies += [held.result(), calls[0].result()]
        assert calls[1].code() is StatusCode.INTERNAL
        refusal(run, request(1, fetches=["w"]))
        refusal(run, request(1, model='a caller\'s "text"\n'))
        yield scripted


@pytest.mark.parametrize(
    ("name", "labels", "value"),
    [
        ("requests_total", {}, 8),
        ("requests_total", {**M, "api": "Run", "status": "OK"}, 4),
        ("requests_total", {**M, "status": "INTERNAL"}, 1),
        ("requests_total", {**M, "status": "CANCELLED"}, 1),
        ("requests_total", {**M, "status": "INVALID_ARGUMENT"}, 1),
        ("requests_total", {"model": "", "status": "NOT_FOUND"}, 1),
        ("request_seconds_count", {**M, "api": "Run"}, 4),
        ("request_seconds_bucket", {**M, "le": "5e-05"}, 0),
        ("request_seconds_bucket", {**M, "le": "+Inf"}, 4),
        ("queue_seconds_count", M, 4),
        ("compute_seconds_count", M, 6),
        ("batch_size_count", M, 6),
        ("batch_size_sum", M, 9),
        ("batch_size_bucket", {**M, "le": "1.0"}, 4),
        ("batch_size_bucket", {**M, "le": "2.0"}, 5),
        ("batch_size_bucket", {**M, "le": "4.0"}, 6),
        ("batches_total", M, 4),
        ("input_elements_total", M, 9),
        ("padding_rows_total", M, 1),
        ("padding_elements_total", M, 1),
        ("failed_runs_total", M, 2),
        ("reruns_total", M, 2),
        ("worker_restarts_total", M, 0),
        ("dropped_total", {**M, "reason": "cancelled"}, 1),
        ("queued_rows", M, 0),
        ("pool_threads", {"pool": "default"}, 2),
        ("pool_busy_threads", {"pool": "default"}, 0),
        ("model_state", {**M, "state": "ready"}, 1),
    ],
)
def test_counts(used, name, labels, value):
    values = [
        sample.value
        for family in text_string_to_metric_families(http_get(used.server, "/metrics"))
        for sample in family.samples
        if sample.name == f"carpool_{name}" and labels.items() <= sample.labels.items()
    ]
    assert values
    assert sum(values) == value


def test_gauges_while_the_model_is_busy(used):
    assert used.while_held == {"queued_rows": 3, "pool_busy_threads": 1}


def test_times_agree_with_what_callers_were_told(used):
    waited = sum(reply.metadata.queue_seconds for reply in used.replies)
    computed = sum(reply.metadata.compute_seconds for reply in used.replies)
    assert used.metric("queue_seconds_sum") == pytest.approx(waited)
    assert 0 < computed <= used.metric("compute_seconds_sum")
    assert computed <= used.metric("pool_busy_seconds_total")
    assert waited + computed <= used.metric("request_seconds_sum")


def test_names_are_ours_and_no_callers_text_is_shown(used):
    page = http_get(used.server, "/metrics")
    assert all(f.name.startswith("carpool_") for f in text_string_to_metric_families(page))
    assert "a caller" not in page


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not on the PATH")
def test_promtool_finds_no_fault(used):
    page = http_get(used.server, "/metrics")
    check = subprocess.run(
        ["promtool", "check", "metrics"], input=page, text=True, capture_output=True
    )
    assert (check.returncode, check.stdout + check.stderr) == (0, "")


def test_a_histogram_counts_a_bound_in_its_own_bucket_and_loses_nothing_to_tidying():
    histogram = Histogram((1.0, 2.0))
    for _ in range(2000):
        for value in (1.0, 1.5, 2.0, 3.0):
            histogram.observe(value)
        histogram.tidy()
    assert histogram.snapshot() == ((1.0, 2.0), [2000, 4000, 2000], 15_000)
