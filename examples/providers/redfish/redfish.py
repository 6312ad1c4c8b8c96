#!/usr/bin/env python3
"""Powers bare-metal machines on and off. `create`, `list` and `destroy` are links to this file.

The pool's env gives SYSTEM_URL, such as https://{node}-bmc/redfish/v1/Systems/1, SSH_TARGET, such
as root@{node}, and perhaps SSL_CERT_FILE. Its credentials give BMC_USER and BMC_PASSWORD. The
worker's own ~/.ssh must have a key for the machines, and their host keys.

The machine's id is kept in the system's AssetTag, so nothing is stored here.
"""

import base64
import json
import os
import subprocess
import sys
import time
from urllib.parse import urljoin
from urllib.request import Request, urlopen


def call(node, method="GET", body=None, path="", etag=None):
    login = base64.b64encode(f"{os.environ['BMC_USER']}:{os.environ['BMC_PASSWORD']}".encode())
    headers = {"Authorization": f"Basic {login.decode()}", "Content-Type": "application/json"}
    headers |= {"If-Match": etag} if etag else {}
    url = urljoin(os.environ["SYSTEM_URL"].format(node=node), path)
    request = Request(url, body and json.dumps(body).encode(), headers, method=method)
    with urlopen(request, timeout=20) as answer:
        return json.loads(answer.read() or "{}")


def set_tag(node, tag):
    call(node, "PATCH", {"AssetTag": tag}, etag=call(node).get("@odata.etag"))


def power(node, wanted, reset_type):
    system = call(node)
    if system["PowerState"] != wanted:
        target = system["Actions"]["#ComputerSystem.Reset"]["target"]
        call(node, "POST", {"ResetType": reset_type}, target)


def create(machine_id, node):
    set_tag(node, machine_id)  # First, so that a machine which is on can always be found.
    power(node, "On", "On")
    ssh = ["ssh", "-oBatchMode=yes", "-oStrictHostKeyChecking=yes", "-oConnectTimeout=10"]
    ssh += ["--", os.environ["SSH_TARGET"].format(node=node)]
    while subprocess.run([*ssh, "true"], stdin=subprocess.DEVNULL).returncode:
        time.sleep(5)  # Until it has booted, or the pool's timeout ends this program.
    subprocess.run([*ssh, "sh -s"], check=True)


def destroy(machine_id, node):
    if call(node).get("AssetTag") == machine_id:
        power(node, "Off", "GracefulShutdown")
        deadline = time.monotonic() + 120
        while call(node)["PowerState"] != "Off" and time.monotonic() < deadline:
            time.sleep(2)
        power(node, "Off", "ForceOff")  # It has hung.
        set_tag(node, "")


def list_machines():
    for node in os.environ["GARDU_HOSTS"].split():
        try:
            if tag := call(node).get("AssetTag"):
                print(tag.split()[0], node)
        except OSError as error:  # One dead controller must not stop the pool.
            print(f"{node}: {error}", file=sys.stderr)


programs = {"create": create, "destroy": destroy, "list": list_machines}
programs[os.path.basename(sys.argv[0])](*sys.argv[1:])
