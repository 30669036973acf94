"""The status page in headless Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from carpool_server.serving import access
from carpool_server.serving.registry import ModelEntry
from carpool_server.serving.served import ServedVersion
from support.kserve import python_model
from support.programs import needs
from support.scripted import RAISE, refusal, request, scripted_server

pytestmark = needs("chromium")

MARKUP = "<img src=x onerror=alert(1)></script>&amp;"
MARKED_UP = f"""
from carpool_server import TensorSpec

class Model:
    inputs = outputs = {{{MARKUP!r}: TensorSpec("float32", (3,))}}

    def run(self, **feeds):
        return feeds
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
        if not re.search("ERR_CONNECTION|status of 401", message.text):
            complaints.append(message.text)

    def visit(server):
        root = f"http://{server.http_address}/"
        page.on("request", lambda sent: sent.url.startswith(root) or complaints.append(sent.url))
        page.goto(root)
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
        expect(names.first).to_have_text("zebra")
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
