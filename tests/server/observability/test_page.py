"""The status page in headless Chromium."""

import contextlib
import re
import shutil
import socket
import subprocess
import sys

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from carpool_client import CarpoolError, Client
from carpool_server.serving import access
from carpool_server.serving.registry import ModelEntry
from carpool_server.serving.served import ServedVersion
from support import lasting
from support.kserve import python_model
from support.models import half_plus_two
from support.programs import needs
from support.scripted import HOLD, RAISE, refusal, request, scripted_server
from support.servers import serving

pytestmark = needs("chromium")

MARKUP = "<img src=x onerror=alert(1)></script>&amp;"
MARKED_UP = f"""
from carpool_server import TensorSpec

class Model:
    inputs = outputs = {{{MARKUP!r}: TensorSpec("float32", (3,))}}

    def run(self, **feeds):
        return feeds
"""
FLAWED = """
from carpool_server import TensorSpec

class Model:
    inputs = outputs = {{"x": TensorSpec("float32", (None,))}}

    def run(self, x):
        {body}
        return {{"x": x}}
"""

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    """Opens the page. A script error, a breach of the policy or an outside request fails it."""
    page, complaints = browser.new_page(), []
    # So that no test waits two seconds for a poll.
    page.add_init_script("const wait = setTimeout; setTimeout = (f, ms) => wait(f, ms / 10)")

    def note(message):
        # It goes on polling as its server stops, and a 401 is how it learns to ask for a token.
        if not re.search("ERR_CONNECTION|status of 40[01]", message.text):
            complaints.append(message.text)

    def visit(server, place="", width=1280):
        page.set_viewport_size({"width": width, "height": 800})
        root = f"http://{server.http_address}/"
        page.on("request", lambda sent: sent.url.startswith(root) or complaints.append(sent.url))
        page.goto(root + place)
        return page

    page.on("console", note)
    page.on("pageerror", lambda error: complaints.append(error))
    yield visit
    page.close()
    assert complaints == []


def test_it_shows_a_model_and_follows_it_until_the_server_goes(tmp_path, visit):
    with scripted_server(tmp_path) as scripted:
        for rows in [1] * 10 + [4] * 10:  # The policy learns from only some of these.
            scripted.stub.Run(request(*[1] * rows, id=f"of-{rows}"))
        page = visit(scripted.server)
        expect(page.get_by_role("status")).to_have_text("Ready")
        expect(page.locator(".tensors")).to_contain_text("uint8[?, ?] optional")
        expect(page.get_by_label("Runs by their number of rows").locator("title")).to_have_text(
            ["10 runs", "0 runs", "10 runs", *["0 runs"] * 4]
        )
        expect(page.get_by_label("Time for each row").locator("circle")).to_have_count(2)
        expect(page.locator(".slowest tbody tr").first).to_have_text(re.compile(r"of-(\d)Run\[\1]"))
        scripted.hold()
        waiting = scripted.stub.Run.future(request(1, 2, 3))
        expect(page.locator(".brief td").nth(7)).to_have_text("3")
        waiting.cancel()
    expect(page.get_by_role("status")).to_contain_text("No answer")


def test_it_asks_for_a_token_and_keeps_it_while_it_is_good(tmp_path, visit, monkeypatch):
    monkeypatch.setattr(access, "REREAD_SECONDS", 0.01)
    (tokens := tmp_path / "tokens").write_text("open+sesame+0123=")

    def give(token):
        expect(health).to_have_text("Needs a token")
        expect(field).to_be_focused()
        expect(page.locator("main")).to_be_hidden()
        field.fill(token)
        field.press("Enter")

    with scripted_server(tmp_path, auth={"tokens_file": tokens}) as scripted:
        page = visit(scripted.server)
        health, field = page.get_by_role("status"), page.get_by_label("needs a token")
        give("wrong")
        expect(page.get_by_role("alert")).to_be_visible()
        give(" open+sesame+0123= ")
        expect(page.locator(".tensors")).to_be_visible()
        assert "sesame" not in page.url + page.content()
        page.reload()
        expect(health).to_have_text("Ready")
        expect(page.locator("#notices")).to_contain_text(re.compile("^1 call turned away"))
        monkeypatch.setenv("TOKEN", "open+sesame+0123=")
        curl, python = (page.locator(".copyable code").nth(n).inner_text() for n in (0, 1))
        assert '"outputs"' in subprocess.check_output(["sh", "-c", curl], text=True)
        assert "array" in subprocess.check_output([sys.executable, "-c", python], text=True)
        tokens.write_text("rotated-0123456789")
        give("rotated-0123456789")
        expect(health).to_have_text("Ready")
        page.get_by_text("Forget the token").click()
        expect(health).to_have_text("Needs a token")
        expect(page.get_by_role("alert")).to_be_hidden()


def test_names_errors_and_ids_stay_text(tmp_path, visit):
    python_model(tmp_path / "broken", f"raise ValueError({MARKUP!r})")
    python_model(tmp_path / "odd", MARKED_UP)
    with scripted_server(tmp_path, tmp_path / "broken", tmp_path / "odd") as scripted:
        refusal(scripted.stub.Run, request(RAISE, id=MARKUP))
        page = visit(scripted.server)
        for place in (
            "pre",
            ".slowest",
            "tbody:has-text('odd') :is(.tensors)",
            ".summary >> nth=1",
        ):
            expect(page.locator(place)).to_contain_text(MARKUP)
        expect(page.locator("img")).to_have_count(0)


def test_500_models_can_be_filtered_sorted_and_opened(tmp_path, visit):
    with scripted_server(tmp_path, poll_interval_s=0) as scripted:
        registry = scripted.server.registry
        real = registry.resolve("m")
        # Loading is not under test, so they share one session.
        shared = {"number": 1, "backend": "", "settings": real.settings}
        copies = [
            ServedVersion(name=f"copy-{n:03}", signatures=real.signatures, **shared)
            for n in range(498)
        ]
        registry.publish(
            *(ModelEntry(name=v.name, versions={1: v}, default=1) for v in copies),
            ModelEntry(name="zebra", error="its settings are wrong"),
        )
        scripted.server.monitor.stop()  # So that nothing leaves the window.
        scripted.stub.Run(request(1, model="copy-321", id="needle"))
        page = visit(scripted.server)
        names = page.locator(".brief button")
        expect(names).to_have_count(500)
        expect(page.locator("#notices")).to_have_text("With errors: zebra")
        expect(page.locator(".panels")).to_have_count(0)
        scripted.stub.Run(request(1, model="copy-497"))
        last = page.locator(".brief", has_text="copy-497")
        last.scroll_into_view_if_needed()
        expect(last.locator("td").nth(5)).to_contain_text("s")
        page.locator("[data-key=p99_seconds]").click()
        assert set(names.all_inner_texts()[:2]) == {"copy-321", "copy-497"}
        page.locator("#filter").fill("COPY-32")
        expect(page.locator("#count")).to_have_text("10 of 500 models")
        names.first.press("Enter")
        expect(page.locator(".slowest")).to_contain_text("needle")
        expect(names.first).to_be_focused()
        page.reload()
        expect(page.locator(".slowest")).to_contain_text("needle")
        expect(page.locator("#count")).to_have_text("10 of 500 models")
        expect(page.locator("th[aria-sort=descending]")).to_have_text("Server p99")
        page.evaluate("location.hash = 'model=copy-400'")
        expect(page.locator("tbody:has-text('copy-400') .tensors")).to_be_in_viewport()


@pytest.mark.parametrize("hold", ["header", "text", "pause"])
def test_held_figures_show_their_age_and_lost_contact_is_noticed(tmp_path, visit, hold):
    with scripted_server(tmp_path) as scripted:
        page = visit(scripted.server)
        expect(page.locator(".tensors")).to_be_visible()
        if hold == "header":
            page.locator("header").dblclick(position={"x": 800, "y": 15})
            refusal(scripted.stub.Run, request(1, model="other"))
            expect(page.locator("#notices")).to_contain_text("NOT_FOUND")
        elif hold == "text":
            page.get_by_text("Garbage collection").dblclick(position={"x": 10, "y": 8})
            expect(page.locator("#age")).to_have_text(
                "Updated 1 s ago, held while text is selected"
            )
            assert page.evaluate("getSelection().toString()").strip() == "Garbage"
        else:
            page.get_by_label("Pause").check()
            expect(page.locator("#age")).to_have_text(re.compile("Updated [1-9].* ago, paused"))
    expect(page.get_by_role("status")).to_contain_text("No answer")


def test_long_runs_count_while_they_run(tmp_path, visit):
    with scripted_server(tmp_path, instances=2) as scripted:
        calls = []
        for _ in range(2):
            calls.append(scripted.stub.Run.future(request(HOLD)))
            scripted.script.wait_until_held()
        page = visit(scripted.server)
        expect(page.locator("#vitals")).to_contain_text(re.compile(r"[1-9]\d+%2 of 2 running"))
        expect(page.locator(".brief")).to_contain_text("in a run for")


def test_failures_of_every_kind_are_shown_with_their_reasons(tmp_path, visit):
    python_model(tmp_path / "broken", "raise ValueError('no weights')")
    (tokens := tmp_path / "tokens").write_text("open+sesame+0123=")
    let_in = {"metadata": [("authorization", "Bearer open+sesame+0123=")]}
    with scripted_server(tmp_path, tmp_path / "broken", auth={"tokens_file": tokens}) as scripted:
        scripted.server.monitor.stop()  # So that nothing leaves the window.
        for _ in range(3):
            refusal(scripted.stub.Run, request([1, 2]), **let_in)
            refusal(scripted.stub.Run, request(1, model="broken"), **let_in)
        refusal(scripted.stub.Run, request(RAISE), **let_in)
        refusal(scripted.stub.Run, request(1))
        page = visit(scripted.server)
        page.get_by_label("needs a token").fill("open+sesame+0123=")
        page.get_by_text("Show the status").click()
        expect(page.locator("#notices")).to_contain_text("turned away for a missing or wrong token")
        broken, m = (page.locator("#models > tbody").nth(place) for place in (0, 1))
        expect(m).to_contain_text(re.compile(r"3 failed as INVALID_ARGUMENT.*float32\[\?]"))
        expect(m).to_contain_text("1 failed as INTERNAL")
        expect(m).not_to_contain_text("out of order")
        expect(broken).to_contain_text("3 failed as UNAVAILABLE")
        expect(broken.locator("[data-title='Failed/s']")).to_have_text(re.compile("[1-9]"))
        m.get_by_text("Send").click()
        expect(m.locator(".answer")).to_contain_text("outputs")


def test_a_url_that_cannot_be_fetched_is_named(tmp_path, visit):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/far.onnx"
        with scripted_server(tmp_path, url, cache_dir=tmp_path / "cache") as scripted:
            page = visit(scripted.server)
            expect(page.locator("#notices")).to_contain_text(url)
            expect(page.get_by_role("status")).to_contain_text("has an error")


@needs("curl")
@pytest.mark.parametrize("size", [2, 500])
def test_its_requests_can_be_pasted_and_tried(tmp_path, visit, size):
    with serving(half_plus_two(tmp_path / "half.onnx", width=size)) as server:
        page = visit(server)
        expect(page.locator(".addresses")).to_contain_text(server.grpc_address)
        curl, python = page.locator(".copyable code").all_inner_texts()
        assert "2.5" in subprocess.check_output(curl, shell=True, text=True)
        assert "2.5" in subprocess.check_output([sys.executable, "-c", python], text=True)
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.get_by_label("Copy the curl request").click()
        assert page.evaluate("navigator.clipboard.readText()") == curl
        page.get_by_text("Send").click()
        expect(page.locator(".answer")).to_contain_text("2.5")
        (box := page.get_by_label("Request to try")).fill('{"inputs": {"w": 1}}')
        with page.expect_response(re.compile("status.json")):
            pass
        expect(box).to_be_focused()
        page.get_by_text("Send").click()
        expect(page.locator(".try .bad")).to_contain_text("400")


@pytest.fixture
def assorted(tmp_path):
    for name in ("Zebra/1", "apple/1", "model-19/1", "model-2/1", "model-2/2"):
        (tmp_path / name).mkdir(parents=True)
        half_plus_two(tmp_path / name / "model.onnx")
    (tmp_path / "model-2" / "carpool.toml").write_text("versions.labels = { old = 1, new = 2 }")
    with serving(tmp_path, poll_interval_s=0.02) as server:
        yield server


def test_sorting_is_natural_and_keeps_versions_and_focus(assorted, visit):
    def call(model, version):
        body = {"instances": [[1] * 4]}
        httpx.post(
            f"http://{assorted.http_address}/v1/models/{model}/versions/{version}:predict",
            json=body,
        )

    assorted.monitor.stop()
    page = visit(assorted)
    names, in_order = (
        page.locator(".brief button"),
        ["apple", *["model-2"] * 2, "model-19", "Zebra"],
    )
    expect(names).to_have_text(in_order)
    page.locator("[data-key=name]").click()
    expect(names).to_have_text(in_order[::-1])
    page.locator("[data-key=requests_per_second]").click()
    names.nth(1).focus()
    for _ in range(5):
        call("model-2", 1)
    call("Zebra", 1)
    expect(names).to_have_text(["model-2", "model-2", "Zebra", "apple", "model-19"])
    expect(names.first).to_be_focused()


@pytest.mark.parametrize("width", [390, 1280])
def test_an_old_copy_is_said_to_serve_and_all_fits_the_width(tmp_path, assorted, visit, width):
    httpx.post(f"http://{assorted.http_address}/v1/models/apple:predict", json={"instances": [[1]]})
    page = visit(assorted, "#model=apple", width)
    (tmp_path / "apple/1/model.onnx").write_bytes(b"not a model")
    apple = page.locator("#models > tbody").first
    expect(apple.locator("pre")).to_contain_text("the old copy still serves")
    expect(apple.locator(".brief .state")).to_have_text("old copy")
    expect(apple.locator("[data-title=p99]").first).to_be_in_viewport(ratio=1)
    edges = "[...document.querySelectorAll('body *')].map((e) => e.getBoundingClientRect().right)"
    assert max(page.evaluate(edges)) <= width


def test_a_rollout_shows_its_shares_and_why_a_version_was_withdrawn(tmp_path, visit):
    for number, body in ((1, "pass"), (2, "assert x.max() != 99")):
        (folder := tmp_path / "m" / str(number)).mkdir(parents=True)
        (folder / "model.py").write_text(FLAWED.format(body=body))
    (tmp_path / "m" / "carpool.toml").write_text(
        'execution.isolation = "thread"\nversions.labels = { stable = 1, canary = 2 }\n'
        "versions.traffic = { stable = 70, canary = 30 }"
    )
    with serving(tmp_path, poll_interval_s=0.02) as server, Client(server.grpc_address) as client:
        page = visit(server)
        canary = page.locator("#models > tbody").first
        expect(canary).to_contain_text("v2 · 30% of traffic · canary")
        for _ in range(100):
            with contextlib.suppress(CarpoolError):
                client.run("m", {"x": [99]})
        expect(canary.locator(".brief .state")).to_have_text("withdrawn")
        expect(canary.locator("pre")).to_contain_text("the other versions failed 0 of")
        expect(canary).to_contain_text("v2 · 0% of traffic")


def test_a_sleeping_model_is_not_woken_by_the_page(tmp_path, visit):
    flags = {"versions": {"load": "on_demand"}}
    model = half_plus_two(tmp_path / "half.onnx", width=1)
    with serving(model, flags=flags, memory_budget="64 GiB") as server:
        page = visit(server)
        expect(page.locator(".call")).to_contain_text("/v1/models/half:predict")
        expect(page.locator("#vitals")).to_contain_text("of 64 GiB")
        expect(page.locator(".brief .state")).to_have_text("sleeping")
        page.get_by_text("Load it now").click()
        expect(page.locator(".brief .state")).to_have_text("ready")
        page.get_by_text("Send").click()
        expect(page.locator(".try")).to_contain_text("from v1")


@pytest.mark.parametrize("kind", ["stream", "sequence"])
def test_streams_and_sequences_are_counted_and_can_be_tried(tmp_path, visit, kind):
    counting = f"attrs.notes = '{tmp_path}'"
    source = (lasting.COUNTING, counting) if kind == "stream" else (lasting.SUMMING, lasting.STATE)
    model = lasting.python_model(tmp_path / "m", *source)
    flags = {"execution": {"isolation": "thread"}}
    with serving(model, flags=flags) as server, Client(server.grpc_address) as client:
        page = visit(server)
        page.get_by_text("Send").click()
        expect(page.locator(".answer")).to_contain_text('"model_name"')
        python = page.locator(".copyable code").last.inner_text()
        assert "array" in subprocess.check_output([sys.executable, "-c", python], text=True)
        with contextlib.ExitStack() as live:
            if kind == "stream":
                replies = client.stream("m", {"n": [10**9], "size": [2**20]})
                next(live.enter_context(contextlib.closing(replies)))
            else:
                live.enter_context(client.sequence("m")).run(lasting.x(1))
            expect(page.locator(".brief")).to_contain_text(f"1 {kind}")
