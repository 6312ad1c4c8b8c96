import asyncio
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from gardu.messages import Message, verbatim
from gardu.protocol.agent import REFUSAL_FILE, Service
from gardu_agent import workloads
from gardu_agent.workloads.command import Command
from gardu_agent.workloads.dev_machine import DevMachine
from gardu_agent.workloads.notebook import Notebook
from gardu_agent.workloads.recipe import Recipe, refusal
from gardu_agent.workloads.replica import Replica

REFUSED = Message("agent.file_missing", typed="hunter2")
SERVICE = Service(endpoint="chat", has_port=False, port=None, health_path="/", startup_seconds=1)


def context_of(**fields):
    job = {"recipe": None, "service": None, "is_notebook": False, "dev_idle_seconds": None} | fields
    return SimpleNamespace(assignment=SimpleNamespace(**job), variables={})


@pytest.mark.parametrize(
    ("fields", "kind", "may_idle", "brings_engine"),
    [
        ({}, Command, False, False),
        ({"recipe": "{}"}, Recipe, False, False),
        ({"is_notebook": True}, Notebook, True, False),
        ({"dev_idle_seconds": 60}, DevMachine, True, False),
        ({"service": SERVICE}, Replica, True, False),
        ({"service": SERVICE, "recipe": "{}"}, Replica, True, True),
    ],
)
def test_an_assignment_is_one_kind_of_workload(fields, kind, may_idle, brings_engine):
    found = workloads.of(context_of(**fields))
    assert (type(found), found.may_idle, found.brings_engine) == (kind, may_idle, brings_engine)


def test_a_replica_prepares_its_recipe_and_adds_its_own_variables():
    recipe = {"recipe": "{}", "command": ["serve"], "hub_model": None, "prepare_command": None}
    context = context_of(service=SERVICE, **recipe)
    context.node = SimpleNamespace(cache=None)
    program = asyncio.run(workloads.of(context).prepare())
    assert (program.command, program.expands_variables) == (["serve"], False)
    assert context.variables == {"GARDU_RECIPE": "{}", "GARDU_ENDPOINT": "chat"}


def test_an_idle_agent_loads_neither_a_replicas_http_client_nor_the_catalogues():
    script = "import sys, gardu_agent.connection.agent; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"aiohttp", "babel"} & set(loaded) == set()


@pytest.mark.parametrize(
    ("saved", "logged", "is_used"),
    [
        pytest.param(json.dumps(REFUSED.to_json()), str(REFUSED), True, id="same-as-the-log"),
        pytest.param(json.dumps(REFUSED.to_json()), "There is no '***'.", False, id="masked"),
        pytest.param('{"code": 1}', "No data.", False, id="malformed"),
        pytest.param("[" * 8000, "No data.", False, id="deep"),
        pytest.param(None, "No data.", False, id="older-image"),
    ],
)
def test_a_recipes_refusal_is_a_message_where_it_has_left_one(tmp_path, saved, logged, is_used):
    if saved:
        (tmp_path / REFUSAL_FILE).write_text(saved)
    assert refusal(tmp_path, logged) == (REFUSED if is_used else verbatim(logged))
