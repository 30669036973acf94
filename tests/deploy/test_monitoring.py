"""A real Prometheus scrapes a server, and evaluates every query that deploy/ holds."""

import gc
import json
import math
import re
import urllib.error
import urllib.request
from pathlib import Path
from urllib.parse import urlencode

import grpc
import pytest
import yaml

from carpool_server.observability.stalls import throttled_seconds
from support.programs import DEPLOY, Program, free_ports, needs, run
from support.scripted import RAISE, refusal, request, scripted_server

pytestmark = needs("prometheus", "promtool")

ALERTS_FILE = DEPLOY / "prometheus" / "alerts.yml"
ALERT_TESTS_FILE = Path(__file__).with_name("alerts_test.yml")
ALERTS = {
    rule["alert"]: rule["expr"]
    for group in yaml.safe_load(ALERTS_FILE.read_text())["groups"]
    for rule in group["rules"]
}
DASHBOARD = json.loads((DEPLOY / "grafana" / "dashboard.json").read_text())
TARGETS = {
    f"{panel['id']}{target['refId']} {panel['title']}": target
    for panel in DASHBOARD["panels"]
    for target in panel.get("targets", ())
}
ADAPTER = yaml.safe_load((DEPLOY / "prometheus" / "adapter-values.yaml").read_text())


class Prometheus:
    def __init__(self, port):
        self.address = f"127.0.0.1:{port}"

    def get(self, path, **parameters):
        url = f"http://{self.address}/api/v1/{path}?{urlencode(parameters)}"
        try:
            with urllib.request.urlopen(url, timeout=30) as response:
                return json.load(response)["data"]
        except urllib.error.HTTPError as error:
            raise OSError(error.read().decode()) from None

    def query(self, expression):
        """Each series as its labels and its value."""
        result = self.get("query", query=expression)["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]

    def rules(self):
        return {r["name"]: r for group in self.get("rules")["groups"] for r in group["rules"]}


def write_config(folder, target):
    """The file that Compose uses, but quick, and with the labels that Kubernetes would add."""
    config = yaml.safe_load((DEPLOY / "prometheus" / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "200ms", "evaluation_interval": "200ms"}
    config["rule_files"] = [str(DEPLOY / "prometheus" / name) for name in config["rule_files"]]
    labels = {"namespace": "ml", "pod": "carpool-0"}
    config["scrape_configs"][0]["static_configs"] = [{"targets": [target], "labels": labels}]
    (file := folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    return file


def overflow_the_queue(scripted):
    held, queued = scripted.hold(), scripted.stub.Run.future(request(1))
    scripted.wait_until_queued(1)
    assert refusal(scripted.stub.Run, request(2))[0] == grpc.StatusCode.UNAVAILABLE
    scripted.script.release()
    held.result()
    queued.result()


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """It has seen a server answer, fail, shed load and fail to load a model."""
    folder = tmp_path_factory.mktemp("monitoring")
    (broken := folder / "broken.onnx").write_text("not a model")
    api = Prometheus(*free_ports(1))
    with (
        scripted_server(folder, broken, batching={"max_queued_rows": 1}) as scripted,
        Program(
            "prometheus",
            f"--config.file={write_config(folder, scripted.server.http_address)}",
            f"--storage.tsdb.path={folder / 'data'}",
            f"--web.listen-address={api.address}",
            f"--web.external-url=http://{api.address}",
        ) as program,
    ):
        overflow_the_queue(scripted)

        def has_seen_traffic():
            scripted.stub.Run(request(1))
            refusal(scripted.stub.Run, request(RAISE))
            gc.collect(0)
            rules = api.rules()
            return rules and all(
                rules[name]["state"] == "pending"
                for name in ("CarpoolModelErrors", "CarpoolModelFailedToLoad")
            )

        program.wait_for(has_seen_traffic)
        program.wait_for(lambda: api.query('rate(carpool_requests_total{status="OK"}[1m]) > 0'))
        yield api


def skip_if_absent_here(query):
    if "cpu_throttled" in query and throttled_seconds() is None:
        pytest.skip("needs a cgroup with the CPU controller")


def fill_variables(query):
    """As Grafana does with every variable at All."""
    names = "|".join(variable["name"] for variable in DASHBOARD["templating"]["list"])
    return re.sub(rf"\$({names})\b", ".*", query.replace("$__rate_interval", "1m"))


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_every_panel_has_data_and_a_legend(prometheus, target):
    series = prometheus.query(fill_variables(target["expr"]))
    skip_if_absent_here(target["expr"])
    assert series
    for labels, value in series:
        assert math.isfinite(value)
        assert set(re.findall(r"{{(\w+)}}", target.get("legendFormat", ""))) <= set(labels)


def test_every_variable_has_choices(prometheus):
    choices = {}
    for variable in DASHBOARD["templating"]["list"]:
        if call := re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]):
            selector = {"match[]": fill_variables(call[1])}
            choices[variable["name"]] = prometheus.get(f"label/{call[2]}/values", **selector)
    assert len(choices.pop("instance")) == 1
    assert choices == {"job": ["carpool"], "model": ["broken", "m"]}


@pytest.mark.parametrize("name", ALERTS)
def test_every_alert_reads_series_and_labels_that_exist(prometheus, name):
    """A misspelt name is no error to Prometheus. The alert would only never fire."""
    prometheus.query(ALERTS[name])
    assert prometheus.rules()[name]["health"] == "ok"
    skip_if_absent_here(ALERTS[name])
    selectors = re.findall(r"\b(?:carpool_\w+|up)\b(?:{[^}]*})?", ALERTS[name])
    found = {selector: prometheus.query(selector) for selector in selectors}
    assert found
    assert [selector for selector, series in found.items() if not series] == []
    labels = {label for series in found.values() for each, _ in series for label in each}
    for grouping in re.findall(r"\b(?:by|on) \(([^)]*)\)", ALERTS[name]):
        assert set(grouping.split(", ")) <= labels


def test_the_alerts_name_the_models_at_fault(prometheus):
    def models(name):
        return [labels["model"] for labels, _ in prometheus.query(ALERTS[name])]

    assert models("CarpoolModelErrors") == ["m"]
    assert models("CarpoolModelFailedToLoad") == ["broken"]
    assert models("CarpoolStalled") == models("CarpoolWorkerCrashing") == []


@pytest.mark.parametrize("rule", ADAPTER["rules"]["custom"], ids=lambda rule: rule["name"]["as"])
def test_every_autoscaling_metric_has_a_value_for_the_pod(prometheus, rule):
    [(labels, _)] = prometheus.query(rule["seriesQuery"])
    query = (
        rule["metricsQuery"]
        .replace("<<.Series>>", labels["__name__"])
        .replace("<<.LabelMatchers>>", 'namespace="ml",pod="carpool-0"')
        .replace("<<.GroupBy>>", "pod")
    )
    [(labels, value)] = prometheus.query(query)
    assert labels == {"pod": "carpool-0"}
    assert value > 0


def test_every_alert_fires_when_it_should_and_not_before():
    run("promtool", "test", "rules", ALERT_TESTS_FILE)
    cases = yaml.safe_load(ALERT_TESTS_FILE.read_text())["tests"]
    fired = {t["alertname"] for case in cases for t in case["alert_rule_test"] if "exp_alerts" in t}
    assert fired == set(ALERTS)


def test_compose_gives_prometheus_a_valid_config():
    run("promtool", "check", "config", DEPLOY / "prometheus" / "prometheus.yml")
