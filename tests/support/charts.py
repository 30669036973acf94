"""The Helm chart and the KServe runtime, as objects."""

import os
import tempfile

import yaml

from support.programs import DEPLOY, run

CHART = DEPLOY / "helm" / "carpool"
VOLUME = {"volume": {"persistentVolumeClaim": {"claimName": "models"}}}
# Turns on all that is off by default.
EVERYTHING = {
    "image": {"repository": "registry.example/carpool", "tag": "7", "pullSecrets": [{"name": "a"}]},
    "models": {**VOLUME, "subPath": "live", "cache": {"sizeLimit": "20Gi"}},
    "tls": {"secretName": "certificate", "clientCaSecretName": "callers"},
    "auth": {"tokensSecretName": "tokens", "managementTokensSecretName": "admins"},
    "autoscaling": {
        "enabled": True,
        "waitingRequests": 0.5,
        "poolPercent": 90,
        "cpuPercent": 80,
        "behavior": {"scaleDown": {"stabilizationWindowSeconds": 600}},
    },
    "podDisruptionBudget": {"maxUnavailable": "10%"},
    "service": {"type": "LoadBalancer", "annotations": {"a": "1"}},
    "serviceAccount": {"annotations": {"a": "1"}},
    "serviceMonitor": {"enabled": True, "labels": {"release": "monitoring"}},
    "prometheusRule": {"rules": (DEPLOY / "prometheus" / "alerts.yml").read_text()},
    "env": [{"name": "CARPOOL_MAX_BATCH_SIZE", "value": "8"}],
    "envFrom": [{"secretRef": {"name": "bucket"}}],
    "podLabels": {"team": "7"},
    "podAnnotations": {"a": "true"},
    "priorityClassName": "system-cluster-critical",
    "nodeSelector": {"pool": "inference"},
    "tolerations": [{"key": "inference", "operator": "Exists"}],
    "affinity": {"podAntiAffinity": {}},
}


def helm(*arguments, values, kubeconfig=os.devnull):
    """Never uses the cluster that the user's own kubeconfig names."""
    with tempfile.TemporaryDirectory() as home:
        env = {"PATH": os.environ["PATH"], "HOME": home, "KUBECONFIG": str(kubeconfig)}
        return run("helm", *arguments, CHART, "--values=-", input=yaml.safe_dump(values), env=env)


def render(release="web", **values):
    """The chart's objects by kind. The headless Service is under `Headless`."""
    text = helm("template", release, values={"models": VOLUME} | values)
    return {
        "Headless" if each.get("spec", {}).get("clusterIP") == "None" else each["kind"]: each
        for each in yaml.safe_load_all(text)
    }


def kserve_runtime():
    """Its spec, with the name that KServe would fill in for an InferenceService `digits`."""
    text = (DEPLOY / "kserve" / "servingruntime.yaml").read_text()
    return yaml.safe_load(text.replace("{{.Name}}", "digits"))["spec"]
