"""The shell script that turns a bare Linux machine into a node, and those that look after it."""

import shlex
from typing import Any

from gardu_server.fleet.provisioning import ProviderRequest
from gardu_worker.providers.base import agent_options

# The agent holds the lock for as long as it lives, so a stale pid is never signalled.
_TOOLS = """
running() { ! flock -n agent.lock true; }
is_mine() { [ "$(cat machine 2>/dev/null)" = "$1" ]; }
stop() {
  running && kill -s TERM -- "-$(cat pid)" || true
  flock -w 150 agent.lock true || kill -s KILL -- "-$(cat pid)"
}
exec 9>>script.lock
flock 9
"""
_DOWNLOAD = """
import os, sys, time, urllib.request
headers = {"Authorization": "Bearer " + os.environ["GARDU_JOIN_TOKEN"]}
request = urllib.request.Request(sys.argv[1] + "/v1/agent/wheel", headers=headers)
for tries_left in reversed(range(60)):
    try:
        with urllib.request.urlopen(request, timeout=30) as answer:
            name, content = os.path.basename(answer.headers.get_filename()), answer.read()
        break
    except OSError as error:
        if not tries_left or getattr(error, "code", 500) < 500:
            sys.exit("cannot fetch Gardu from %s: %s" % (sys.argv[1], error))
        time.sleep(2)
with open(name, "wb") as file:
    file.write(content)
print(name)
"""


def start(spec: dict[str, Any], request: ProviderRequest) -> str:
    """It returns at once. The installing and the agent go on in the background."""
    machine_id = shlex.quote(request.machine.id)
    return _in_folder(
        spec,
        f"""
if running && is_mine {machine_id}; then return; fi
stop
echo {machine_id} >machine
(umask 077; printf %s {shlex.quote(_boot(spec, request))} >boot.sh)
exec 8>>agent.lock
flock 8
setsid sh boot.sh >agent.log 2>&1 9>&- &
echo $! >pid
""",
    )


def last_lines_if_ended(spec: dict[str, Any]) -> str:
    return _in_folder(spec, "running || { echo ended:; tail -n 5 agent.log || true; }")


def end(spec: dict[str, Any], machine_id: str) -> str:
    body = f"if is_mine {shlex.quote(machine_id)}; then stop; rm -f machine boot.sh; fi"
    return _in_folder(spec, body)


def read_id(spec: dict[str, Any]) -> str:
    return _script(f"cat {_folder(spec)}/machine 2>/dev/null || true")


def _boot(spec: dict[str, Any], request: ProviderRequest) -> str:
    install = spec[spec["provider"]]
    python, token = shlex.quote(install["python"]), shlex.quote(request.join_tokens[0])
    extras = "agent,train" if install["torch"] else "agent"
    options = agent_options(spec, request.gpus_per_node, spec.get("runtime", "container"))
    return f"""set -e
rm boot.sh
umask 022
home=$PWD
{{ :
{install["setup"]}
}} 8>&-
cd "$home"
wheel=$(GARDU_JOIN_TOKEN={token} {python} -c {shlex.quote(_DOWNLOAD)} \\
  {shlex.quote(spec["server_url"])})
wanted="$(sha256sum "$wheel") {extras} $({python} -V)"
if [ "$(cat venv/installed 2>/dev/null)" != "$wanted" ]; then
  rm -f venv/installed
  {python} -m venv venv
  venv/bin/python -m pip install --quiet --force-reinstall --no-deps "./$wheel"
  venv/bin/python -m pip install --quiet "./$wheel[{extras}]"
  echo "$wanted" >venv/installed
fi
export GARDU_JOIN_TOKEN={token}
exec venv/bin/python -P -m gardu agent --data-dir=data \\
  {shlex.join([f"--name={request.names[0]}", *options])}
"""


def _folder(spec: dict[str, Any]) -> str:
    return shlex.quote(spec[spec["provider"]]["folder"].removeprefix("~/"))


def _in_folder(spec: dict[str, Any], body: str) -> str:
    return _script(f"mkdir -p -m 700 -- {_folder(spec)}\ncd -- {_folder(spec)}{_TOOLS}{body}")


def _script(body: str) -> str:
    """One function, so that nothing in it can read the rest of the script from its input."""
    return f'#!/bin/sh\nset -e\nmain() {{\ncd "${{HOME:-/root}}"\n{body}\n}}\nmain </dev/null\n'
