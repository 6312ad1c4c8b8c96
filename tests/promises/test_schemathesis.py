"""Schemathesis on every operation, with input that fits the schema and input that does not.

Gardu takes more than its schema lists, such as `"2"` for 2, and refuses some that fits it, such as
an unknown project. So what is checked is the answer. `FUZZ_EXAMPLES` makes the search longer,
and repeats it on SQLite, which refuses less than PostgreSQL.
"""

import os
import re
import socket
from contextlib import closing

import pytest
import schemathesis
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import CHECKS, load_all_checks

from tests.promises import surface
from tests.support.dashboard import furnished
from tests.support.recovery import on_postgresql

pytestmark = [] if "FUZZ_EXAMPLES" in os.environ else on_postgresql
SCHEMA = schemathesis.openapi.from_dict(surface.openapi())
# Last, those that take away what others need.
OPERATIONS = sorted(
    (found.ok() for found in SCHEMA.get_all_operations()),
    key=lambda o: (o.method == "delete", o.method != "get", "/admin/" in o.path),
)
load_all_checks()
CHECKED = CHECKS.get_by_names(
    [
        *("not_a_server_error", "status_code_conformance", "content_type_conformance"),
        *("response_headers_conformance", "response_schema_conformance"),
    ]
)


@pytest.fixture(scope="module")
def platform(new_database):
    resolve = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        if host != "127.0.0.1":
            raise socket.gaierror("no other host is reached from here")
        return resolve(host, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", only_loopback)
        world, customer, ids = furnished(**new_database(), hub_url="none", rate_limit_per_second=0)
        with closing(world):
            yield world, customer, ids | _more_ids(world, customer)
            world.assert_sound()


def _more_ids(world, customer):
    lists = {"reservation": "reservations", "budget": "budgets", "request": "quota/requests"}
    lists |= {"document": "documents", "entry": "wallet/entries", "refund": "refunds"}
    ids = {
        f"{name}_id": customer.http.get(f"/v1/{route}").json()["items"][-1]["id"]
        for name, route in lists.items()
    }
    ids["member_id"] = customer.client.add_member("spare", "viewer").id
    ids["key_id"] = customer.client.create_key("spare").id
    names = {"endpoints": "chat", "nodes": "gpu-b2", "pools": "rack-a", "gpu-types": "h200"}
    return ids | names | {"volume": "data", "snapshot": "v1", "month": "2026-11"}


@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.label)
def test_no_answer_is_a_5xx_or_differs_from_the_schema(platform, operation):
    world, customer, ids = platform
    key = world.admin_key if "/admin/" in operation.path else customer.key
    pairs = re.findall(r"([\w-]+)/{(\w+)}", operation.path)
    real = {name: ids.get(name) or ids.get(kind) for kind, name in pairs}
    if operation.path.endswith("/logs"):  # A running job's would be followed for ever.
        real["job_id"] = ids["done_id"]
    examples = int(os.environ.get("FUZZ_EXAMPLES", 5))

    @settings(max_examples=examples, phases=[Phase.generate])
    @given(st.one_of([operation.as_strategy(mode) for mode in GenerationMode]), st.integers(0, 3))
    def ask(case, turn):
        if turn < 3 and case.path_parameters:
            case.path_parameters |= {name: id_ for name, id_ in real.items() if id_}
        headers = {"Authorization": f"Bearer {key}"}
        case.call_and_validate(world.url, headers=headers, checks=CHECKED)

    ask()
