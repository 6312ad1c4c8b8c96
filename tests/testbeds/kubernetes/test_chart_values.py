"""What the chart makes of its values, and which it refuses."""

import pytest
from ruamel.yaml import YAML

from tests.testbeds.kubernetes.helm import helm

LEAST = {"image": "gardu:1", "existingSecret": "gardu", "store": {"bucket": "s3://gardu"}}


def rendered(kind, **values):
    found = YAML(typ="safe").load_all(helm("template", LEAST | values).stdout)
    return [item for item in found if item and item["kind"] == kind]


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({"image": ""}, "image is required"),
        ({"existingSecret": ""}, "existingSecret is required"),
        ({"store": {}}, "set one of store.bucket and store.existingClaim"),
        ({"store": {"bucket": "s3://a", "existingClaim": "b"}}, "set one of store.bucket"),
        ({"store": {"bucket": "s3://key:secret@a"}}, "with no key"),
        ({"store": {"bucket": "/mnt/gardu"}}, "must be s3://"),
        ({"ingress": {"host": "gardu.example.com"}}, "ingress.tlsSecret is required"),
        ({"ingress": {"appDomain": "apps.example"}}, "are required with ingress.appDomain"),
        ({"settings": {"GARDU_REDIS_URL": "redis://a"}}, "belongs in the Secret"),
        ({"settings": {"GARDU_STORE": "/tmp"}}, "is set by the chart"),
        ({"api": {"replica": 3}}, "'replica' not allowed"),
    ],
)
def test_it_refuses(change, advice):
    refused = helm("template", LEAST | change, check=False)
    assert (refused.returncode, advice in refused.stderr) == (1, True), refused.stderr


def test_settings_reach_every_pod_as_they_were_written():
    settings = {"GARDU_REFUND_DAILY_CAP_IDR": 50_000_000, "GARDU_SIGN_UP": False, "A": 'b: "c"'}
    ingress = {"host": "gardu.example.com", "tlsSecret": "tls"}
    wanted = {"GARDU_REFUND_DAILY_CAP_IDR": "50000000", "GARDU_SIGN_UP": "false", "A": 'b: "c"'}
    wanted["GARDU_PUBLIC_URL"] = "https://gardu.example.com"
    for kind in ("Deployment", "Job"):
        for item in rendered(kind, settings=settings, ingress=ingress):
            [container] = item["spec"]["template"]["spec"]["containers"]
            assert wanted.items() <= {v["name"]: v["value"] for v in container["env"]}.items()


def test_a_domain_for_services_gets_a_wildcard_host_and_its_setting():
    ingress = {"host": "gardu.example.com", "tlsSecret": "tls"}
    ingress |= {"appDomain": "apps.example", "appTlsSecret": "apps"}
    [made], [api, *_] = (rendered(kind, ingress=ingress) for kind in ("Ingress", "Deployment"))
    hosts = [rule["host"] for rule in made["spec"]["rules"]]
    assert hosts == ["gardu.example.com", "*.apps.example"]
    assert made["spec"]["tls"][1] == {"hosts": ["*.apps.example"], "secretName": "apps"}
    [container] = api["spec"]["template"]["spec"]["containers"]
    assert {"name": "GARDU_APP_DOMAIN", "value": "apps.example"} in container["env"]


def test_there_are_two_of_each_server_by_default():
    assert [item["spec"]["replicas"] for item in rendered("Deployment")] == [2, 2, 2]


def test_the_metrics_are_open_only_to_those_named():
    [service], [closed] = rendered("Service"), rendered("NetworkPolicy")
    assert [port["port"] for port in service["spec"]["ports"]] == [8470]
    assert closed["spec"]["ingress"] == [{"ports": [{"port": 8470}]}]
    peers = [{"namespaceSelector": {"matchLabels": {"team": "monitoring"}}}]
    [opened] = rendered("NetworkPolicy", metricsFrom=peers)
    assert opened["spec"]["ingress"][1:] == [{"ports": [{"port": 9470}], "from": peers}]
