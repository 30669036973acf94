"""A real Kubernetes API server judges the manifests. It has no nodes, so no pod ever runs."""

import json
import secrets

import pytest

from support.charts import EVERYTHING, VOLUME, helm, kserve_runtime
from support.programs import CommandError, Program, free_ports, needs, run

pytestmark = [
    pytest.mark.deployment,
    needs("etcd", "kube-apiserver", "kubectl", "helm", "openssl"),
]


def start_etcd(folder, port, peer_port):
    clients, peers = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{peer_port}"
    return Program(
        "etcd",
        f"--data-dir={folder / 'etcd'}",
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
    )


def start_api_server(folder, port, etcd_port, token):
    run("openssl", "genrsa", "-out", key := folder / "accounts.key", "2048")
    (tokens := folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    return Program(
        "kube-apiserver",
        f"--etcd-servers=http://127.0.0.1:{etcd_port}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        # The reconciler would refuse to publish a loopback address.
        "--endpoint-reconciler-type=none",
        f"--cert-dir={folder}",
        f"--token-auth-file={tokens}",
        "--authorization-mode=RBAC",
        f"--service-account-issuer=https://127.0.0.1:{port}",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        "--service-cluster-ip-range=10.96.0.0/24",
    )


class Cluster:
    def __init__(self, folder, port, token):
        self._folder, self._kubeconfig = folder, folder / "kubeconfig"
        server = {
            "server": f"https://127.0.0.1:{port}",
            "certificate-authority": str(folder / "apiserver.crt"),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._kubeconfig.write_text(json.dumps(config))

    def kubectl(self, *arguments, **options):
        flags = [f"--kubeconfig={self._kubeconfig}", f"--cache-dir={self._folder / 'cache'}"]
        return run("kubectl", *flags, "--warnings-as-errors", *arguments, **options)

    def create(self, manifest, *flags):
        """An unknown field is an error, and so is a deprecated one."""
        flags = ["--validate=strict", "--filename=-", *flags]
        return self.kubectl("create", *flags, input=json.dumps(manifest))

    def get(self, *what):
        return json.loads(self.kubectl("get", *what, "--output=json"))

    def install(self, release, values):
        helm("upgrade", "--install", release, values=values, kubeconfig=self._kubeconfig)

    def admit_pod(self, spec):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec}
        return self.create(pod, "--dry-run=server")


def schemaless_definition(kind):
    """Lets the chart install. Only the metadata of such an object is checked."""
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its namespace holds pods to the `restricted` Pod Security Standard."""
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex()
    port, etcd_port, peer_port = free_ports(3)
    cluster = Cluster(folder, port, token)
    with (
        start_etcd(folder, etcd_port, peer_port),
        start_api_server(folder, port, etcd_port, token) as api_server,
    ):
        api_server.wait_for(lambda: cluster.kubectl("get", "--raw=/readyz"))
        restricted = "pod-security.kubernetes.io/enforce=restricted"
        api_server.wait_for(lambda: cluster.kubectl("label", "namespace/default", restricted))
        cluster.kubectl("create", "serviceaccount", "default")
        for kind in ("ServiceMonitor", "PrometheusRule"):
            cluster.create(schemaless_definition(kind))
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
        yield cluster


@pytest.mark.parametrize(
    ("release", "values"),
    [
        ("carpool", {"models": VOLUME}),
        ("urls", {"models": {"sources": ["a=s3://bucket/a"]}, "preStopSeconds": 0}),
        ("everything", EVERYTHING),
        ("the.longest-name-" + "x" * 36, EVERYTHING),
    ],
    ids=["default", "urls", "everything", "longest name"],
)
def test_it_installs_and_its_pods_are_admitted(cluster, release, values):
    manifests = helm("template", release, values=values)
    flags = ["--dry-run=server", "--validate=strict", "--filename=-"]
    cluster.kubectl("create", *flags, input=manifests)
    cluster.install(release, values)
    selector = f"--selector=app.kubernetes.io/instance={release}"
    [deployment] = cluster.get("deployments", selector)["items"]
    assert "created" in cluster.admit_pod(deployment["spec"]["template"]["spec"])
    services = cluster.get("services", selector)["items"]
    assert [service["spec"]["clusterIP"] == "None" for service in services] == [False, True]


def test_an_upgrade_changes_no_immutable_field(cluster):
    cluster.install("upgraded", {"models": VOLUME})
    cluster.install("upgraded", EVERYTHING)
    assert cluster.get("deployment/upgraded-carpool")["metadata"]["generation"] == 2
    assert len(cluster.get("hpa/upgraded-carpool")["spec"]["metrics"]) == 4


def test_the_kserve_runtimes_container_is_admitted(cluster):
    runtime = kserve_runtime()
    assert "created" in cluster.admit_pod({key: runtime[key] for key in ("containers", "volumes")})


@pytest.mark.parametrize(
    ("change", "message"),
    [({"readynessProbe": {}}, "unknown field"), ({"securityContext": {}}, "violates PodSecurity")],
)
def test_the_cluster_does_refuse_a_bad_pod(cluster, change, message):
    runtime = kserve_runtime()
    spec = {"containers": [runtime["containers"][0] | change], "volumes": runtime["volumes"]}
    with pytest.raises(CommandError, match=message):
        cluster.admit_pod(spec)
