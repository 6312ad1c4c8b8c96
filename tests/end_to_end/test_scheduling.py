"""Spot, sweeps and reservations, with real processes."""

import json
import re

import pytest

from tests.support.jobs import await_log, log_of, run
from tests.support.processes import ROOT, gardu
from tests.support.stacks import PRICE_IDR, Embedded


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with Embedded(tmp_path_factory.mktemp("scheduling"), nodes=2, slots=1) as made:
        yield made
        made.assert_sound()


def command_line(stack, key):
    def call(*arguments):
        done = gardu(*arguments, GARDU_URL=stack.url, GARDU_API_KEY=key)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return call


def test_a_spot_job_is_preempted_saves_and_resumes(stack):
    thrifty, urgent = stack.customer(), stack.customer()
    command = """
        cd $GARDU_CHECKPOINT_DIR
        if [ $GARDU_ATTEMPT = 2 ]; then echo resumed: $(cat 0 1); exit; fi
        trap 'sleep 1; echo saved-$NODE_RANK >$NODE_RANK; exit' TERM
        echo up; sleep 600 & wait
    """
    spot = thrifty.submit({"command": command, "nodes": 2, "tier": "spot"})
    await_log(thrifty, spot, "up", 2)
    assert run(urgent, "echo urgent")[1] == "urgent\n"
    first, _ = thrifty.wait(spot.id).attempts
    assert log_of(thrifty, spot).count("resumed: saved-0 saved-1") == 2
    assert first.reason.code == "preempted"
    assert first.cost_idr == first.gpu_seconds * (PRICE_IDR // 2) // 3600


def test_a_sweep_inside_a_reservation_from_the_command_line(stack):
    client = stack.customer()
    admin, customer = command_line(stack, stack.admin_key), command_line(stack, client.key)
    terms = ["--nodes", 2, "--price", "1jt", "--duration", "1h"]
    [offer] = re.findall(r"res_\w+", admin("admin", "reservation", "offer", client.org_id, *terms))
    assert "active" in customer("reservation", "book", offer)
    sweep = json.loads(customer("run", ROOT / "examples/sweep/job.yaml", "--json"))
    assert (sweep["jobs_by_state"], sweep["cost_idr"]) == ({"succeeded": 4}, 0)
    assert re.search(
        r'succeeded +0.1 +100 +{"step": 100, "loss": 0.0}', customer("show", sweep["id"])
    )
    assert "Rp1.000.000  Rp1.000.000" in admin(
        "admin", "reservation", "cancel", offer, "--refund", "1jt"
    )
