"""What the Helm chart renders, and whether the server accepts it."""

import secrets
import ssl
import tomllib
import urllib.error
import urllib.request
from importlib.metadata import version

import numpy as np
import pytest
import yaml

from carpool_client import Client, Tls
from carpool_server.settings import ServerSettings
from support.certificates import Authority
from support.charts import CHART, EVERYTHING, helm, kserve_runtime, render
from support.models import half_plus_two
from support.programs import DEPLOY, CommandError, needs
from support.servers import http_get, server_process, serving

pytestmark = [pytest.mark.deployment, needs("helm")]

DEFAULT_CONFIG = yaml.safe_load((CHART / "values.yaml").read_text())["config"]
NO_CONFIG = dict.fromkeys(DEFAULT_CONFIG)


@pytest.fixture(scope="module")
def everything():
    return render(**EVERYTHING)


def pod(objects):
    return objects["Deployment"]["spec"]["template"]["spec"]


def container(objects):
    return pod(objects)["containers"][0]


def config_text(objects):
    return objects["ConfigMap"]["data"]["server.toml"]


def probe_paths(objects):
    kinds = ("startup", "readiness", "liveness")
    return [container(objects)[f"{kind}Probe"]["httpGet"]["path"] for kind in kinds]


def selects(selector, selected):
    return selector.items() <= selected["metadata"]["labels"].items()


def test_it_passes_lint():
    assert "0 chart(s) failed" in helm("lint", "--strict", values=EVERYTHING)


def test_the_images_have_the_packages_version():
    image = f"carpool:{version('carpool-serving')}"
    assert container(render())["image"] == kserve_runtime()["containers"][0]["image"] == image


def test_the_server_runs_as_the_pod_would_run_it(tmp_path):
    half_plus_two(tmp_path / "models" / "half" / "1" / "model.onnx", width=1)
    batching = {"max_batch_size": 2, "allowed_batch_sizes": [1, 2], "batch_timeout_ms": 0.5}
    config = {"max_request_bytes": 2**27, "models": {"half": {"batching": batching}}}
    objects = render(config=config)
    (tmp_path / "server.toml").write_text(config_text(objects))
    arguments = [
        argument.replace("/models", f"{tmp_path}/models").replace("/etc/carpool", str(tmp_path))
        for argument in container(objects)["args"]
    ]
    with server_process(*arguments, "--host=127.0.0.1", "--port=0", "--http-port=0") as server:
        for path in probe_paths(objects):
            http_get(server, path)
        with Client(server.grpc_address) as client:
            assert client.run("half", {"x": np.float32([[2]] * 4)})["y"].tolist() == [[3]] * 4
        assert 'carpool_batch_size_bucket{le="2.0",model="half",version="1"} 2.0' in http_get(
            server, "/metrics"
        )


def test_the_server_takes_the_secrets_and_leaves_the_probes_open(everything, tmp_path):
    authority = Authority(tmp_path)
    cert, key = authority.issue("carpool")
    for name, content in {
        "tls/tls.crt": cert.read_text(),
        "tls/tls.key": key.read_text(),
        "client-ca/ca.crt": authority.cert.read_text(),
        "tokens/tokens": (token := secrets.token_hex()),
        "management-tokens/tokens": secrets.token_hex(),
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    config = tomllib.loads(config_text(everything).replace("/run/carpool", str(tmp_path)))
    with serving(half_plus_two(tmp_path / "half.onnx", width=1), **config) as server:
        anonymous = ssl.create_default_context(cafile=authority.cert)
        url = f"https://{server.http_address}"
        for path in probe_paths(everything):
            urllib.request.urlopen(url + path, context=anonymous).close()
        with pytest.raises(urllib.error.HTTPError, match=r"40[13]"):
            urllib.request.urlopen(f"{url}/metrics", context=anonymous)
        tls = Tls(ca=authority.cert, cert=cert, key=key)
        with Client(server.grpc_address, tls=tls, token=token) as client:
            assert client.run("half", {"x": np.float32([[2]])})["y"].tolist() == [[3]]


def test_the_config_keeps_its_values_and_their_types():
    attrs = {
        'a "key".with\\ marks': "line\nbreak <&> é 🚗 {{ .Release.Name }}",
        "count": 2_000_000_000,
        "small": 1e-9,
        "nested": [{"on": False, "sizes": [0, 8]}, {}],
    }
    config = {"pools": {"empty": {}}, "models": {"a.b": {"attrs": attrs}}}
    assert repr(tomllib.loads(config_text(render(config=NO_CONFIG | config)))) == repr(
        yaml.safe_load(yaml.safe_dump(config, sort_keys=True))
    )


def test_every_secret_file_in_the_config_is_mounted_from_its_secret(everything):
    volumes = {volume["name"]: volume for volume in pod(everything)["volumes"]}
    folders = {m["mountPath"]: volumes[m["name"]] for m in container(everything)["volumeMounts"]}
    config = tomllib.loads(config_text(everything))
    found = {}
    for setting, path in (config["tls"] | config["auth"]).items():
        folder, key = path.rsplit("/", 1)
        found[setting] = folders[folder]["secret"]["secretName"], key
    assert found == {
        "cert": ("certificate", "tls.crt"),
        "key": ("certificate", "tls.key"),
        "client_ca": ("callers", "ca.crt"),
        "tokens_file": ("tokens", "tokens"),
        "management_tokens_file": ("admins", "tokens"),
    }


def test_tls_moves_probes_and_scrapes_to_https(everything):
    for objects, scheme in (
        (everything, "https"),
        (render(serviceMonitor={"enabled": True}), "http"),
    ):
        probes = [value for key, value in container(objects).items() if key.endswith("Probe")]
        assert [probe["httpGet"]["scheme"] for probe in probes] == [scheme.upper()] * 3
        assert objects["ServiceMonitor"]["spec"]["endpoints"][0]["scheme"] == scheme


@pytest.mark.parametrize(
    ("values", "seconds"),
    [
        ({}, 5 + 2 + 30 + 10),
        ({"preStopSeconds": 20, "config": {"shutdown_grace_s": 300.5}}, 20 + 2 + 301 + 10),
        ({"config": {"shutdown_grace_s": 0}}, 5 + 2 + 10),
        ({"config": NO_CONFIG}, 5 + ServerSettings().shutdown_grace_s + 10),
    ],
)
def test_the_grace_period_covers_the_whole_drain(values, seconds):
    assert pod(render(**values))["terminationGracePeriodSeconds"] == seconds


def test_a_new_config_restarts_the_pods():
    before, after = render(), render(config={"poll_interval_s": 9})
    assert before["Deployment"]["spec"]["template"] != after["Deployment"]["spec"]["template"]


def test_selectors_pick_this_releases_pods_only(everything):
    ours, theirs = (o["Deployment"]["spec"]["template"] for o in (everything, render("other")))
    for selector in (
        everything["Service"]["spec"]["selector"],
        everything["Headless"]["spec"]["selector"],
        everything["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"],
    ):
        assert selects(selector, ours)
        assert not selects(selector, theirs)


def test_each_pod_is_scraped_once(everything):
    monitor = everything["ServiceMonitor"]["spec"]
    services = [everything["Service"], everything["Headless"]]
    [service] = [each for each in services if selects(monitor["selector"]["matchLabels"], each)]
    assert monitor["endpoints"][0]["port"] in [port["name"] for port in service["spec"]["ports"]]


def test_the_autoscaler_owns_the_replicas_and_uses_the_adapters_metrics(everything):
    assert "replicas" not in everything["Deployment"]["spec"]
    adapter = yaml.safe_load((DEPLOY / "prometheus" / "adapter-values.yaml").read_text())
    metrics = everything["HorizontalPodAutoscaler"]["spec"]["metrics"]
    used = {metric["pods"]["metric"]["name"] for metric in metrics if "pods" in metric}
    assert used == {rule["name"]["as"] for rule in adapter["rules"]["custom"]}


def test_the_alerts_arrive_unchanged(everything):
    rules = yaml.safe_load(EVERYTHING["prometheusRule"]["rules"])
    assert everything["PrometheusRule"]["spec"] == rules


@pytest.mark.parametrize(
    ("values", "served"),
    [
        ({}, ["/models"]),
        ({"models": {"sources": ["a=s3://b/c?d=e #f"]}}, ["a=s3://b/c?d=e #f"]),
        ({"models": {}, "config": {"models": {"a": {"path": "s3://b/c"}}}}, []),
    ],
)
def test_models_come_from_a_volume_a_url_or_the_config(values, served):
    assert container(render(**values))["args"][2:] == served


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"models": {}}, "nothing to serve"),
        ({"models": {}, "config": {"models": {"a": {"attrs": {"b": 1}}}}}, "nothing to serve"),
        ({"config": {"port": 9000}}, "config.port: the chart sets this"),
        ({"tls": {"clientCaSecretName": "a"}}, "needs tls.secretName"),
        ({"tls": {"secret": "a"}}, "'secret' not allowed"),
        (
            {"autoscaling": {"enabled": True, "waitingRequests": None, "lanePercent": None}},
            "autoscaling needs",
        ),
        ({"prometheusRule": {"rules": "alerts.yml"}}, "give it with --set-file"),
    ],
)
def test_a_mistake_is_named(values, message):
    with pytest.raises(CommandError, match=message):
        render(**values)
