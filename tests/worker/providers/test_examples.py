"""The example programs, against stand-ins for OpenStack's command and for a Redfish controller."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from gardu.spec.loading import load_pool
from gardu_server.core.settings import Settings
from gardu_server.fleet.pools import ProviderConfig
from gardu_server.fleet.provisioning import Machine, ProviderRequest
from gardu_worker import providers
from gardu_worker.providers.base import ProviderError, StartFailed
from tests.support.processes import ROOT

pytestmark = pytest.mark.provider("command")

OPENSTACK = """#!/bin/sh
cd "$(dirname "$0")"; mkdir -p servers
for name; do :; done
case $2 in
  create) [ "$FLAVOR" != full ] || exit 1; cat >"servers/$name" ;;
  show) echo "{'message': 'No valid host was found.'}" ;;
  list) ls servers ;;
  delete) rm "servers/$name" ;;
esac
"""


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    def make(name, script):
        (tmp_path / name).write_text(script)
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return make


def provider_of(example, credentials, timeout=60, **env):
    spec = load_pool(ROOT / f"examples/pools/{example}.yaml", server_url="http://127.0.0.1:1")
    stored = spec.model_dump(exclude_none=True)
    stored["command"] |= {"env": spec.command.env | env, "timeout": timeout}
    settings = Settings(provider_dir=ROOT / "examples/providers")
    return providers.build(ProviderConfig("command", stored, credentials), settings)


def order_for(node):
    return ProviderRequest(
        "create", "p", Machine("gardu-1", {"name": node}), [node], 8, 0, None, ["join_1"]
    )


def test_openstack(stand_in, tmp_path):
    stand_in("openstack", OPENSTACK)
    provider, order = provider_of("openstack", {}), order_for("cloud-1")
    provider.create(order)
    assert [machine.id for machine in provider.machines()] == ["gardu-1"]
    assert "join_1" in (tmp_path / "servers/gardu-1").read_text()
    provider.destroy(order.machine)
    assert provider.machines() == []
    with pytest.raises(StartFailed) as raised:
        provider_of("openstack", {}, FLAVOR="full").create(order)
    assert raised.value.code == "no_capacity"


def test_a_pool_sets_only_the_variables_that_its_programs_list():
    with pytest.raises(ProviderError, match="LD_PRELOAD is not one of the names"):
        provider_of("openstack", {}, LD_PRELOAD="x")


def test_a_program_that_hangs_is_ended_at_its_timeout(stand_in):
    stand_in("openstack", "#!/bin/sh\nsleep 600")
    with pytest.raises(ProviderError, match="took more than 1 s"):
        provider_of("openstack", {}, timeout=1).machines()


def test_redfish(stand_in, tmp_path):
    systems = {node: {"PowerState": "Off", "AssetTag": ""} for node in ("gpu-11", "gpu-12")}

    class Controller(BaseHTTPRequestHandler):
        def answer(self):
            node = self.path.split("/")[1]
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            if reset_type := body.pop("ResetType", None):
                body["PowerState"] = {"On": "On", "GracefulShutdown": "Off"}[reset_type]
            systems[node] |= body
            actions = {"#ComputerSystem.Reset": {"target": f"/{node}/reset"}}
            self.send_response(200 if self.headers["Authorization"] == "Basic YTpi" else 401)
            self.end_headers()
            self.wfile.write(json.dumps(systems[node] | {"Actions": actions}).encode())

        do_GET = do_PATCH = do_POST = answer

    stand_in("ssh", f'#!/bin/sh\n{{ echo "$@"; cat; }} >{tmp_path}/sent')
    with HTTPServer(("127.0.0.1", 0), Controller) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{{node}}"
        provider = provider_of("redfish", {"BMC_USER": "a", "BMC_PASSWORD": "b"}, SYSTEM_URL=url)
        order = order_for("gpu-12")
        provider.create(order)
        assert provider.machines() == [order.machine]
        assert [system["PowerState"] for system in systems.values()] == ["Off", "On"]
        sent = (tmp_path / "sent").read_text()
        assert "root@gpu-12.example.com sh -s" in sent
        assert "join_1" in sent
        provider.destroy(order.machine)
        assert (provider.machines(), systems["gpu-12"]["PowerState"]) == ([], "Off")
        server.shutdown()
