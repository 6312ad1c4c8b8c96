"""What real jobs find of their organisation's earlier downloads and compiled code."""

import os

import pytest

from tests.support.jobs import await_log, run, wait_for_file
from tests.support.processes import eventually

HUB = "~/.cache/huggingface/hub"
PLACES = (
    f"{HUB} ~/.cache/huggingface/datasets ~/.cache/torch/hub "
    "$TORCHINDUCTOR_CACHE_DIR $TRITON_CACHE_DIR $TORCH_EXTENSIONS_DIR"
)
FILL = f"for place in {PLACES}; do mkdir -p $place/m; echo made > $place/m/file; done"


def lines(client, command, **spec):
    job, log = run(client, command, **spec)
    assert job.state == "succeeded", log
    return log.splitlines()


@pytest.mark.runtime("sandbox", "docker")
def test_the_next_job_is_warm_on_any_node_and_a_stranger_is_not(stack):
    client = stack.customer()
    lines(client, f"{FILL}; echo mine > ~/.cache/huggingface/token")
    look = f"for place in {PLACES}; do cat $place/m/file || :; done 2>/dev/null | wc -l"
    look += "; test ! -e ~/.cache/huggingface/token"
    assert lines(client, look) == ["6"]
    # One of the two gets a folder for extensions that no job has used.
    assert sorted(line[-1] for line in lines(client, look, nodes=2, gpus_per_node=2)) == ["5", "6"]
    assert lines(stack.customer(), look) == ["0"]


@pytest.mark.runtime("sandbox")
def test_a_jobs_own_variables_win(stack):
    env = {"TRITON_HOME": "/tmp", "TORCHINDUCTOR_CACHE_DIR": "/tmp/mine"}
    show = "echo ${TRITON_CACHE_DIR-unset} $TORCHINDUCTOR_CACHE_DIR ${HF_HUB_CACHE-unset}"
    assert lines(stack.customer(), show, env=env) == ["unset /tmp/mine unset"]


@pytest.mark.runtime("sandbox")
def test_jobs_that_run_together_both_add_and_a_killed_one_leaves_no_draft(stack):
    client = stack.customer()
    lines(client, f"cd {HUB}; mkdir m old; touch m/0 old/file")
    drafts = "touch m/1 m/3.incomplete; mkdir $TORCH_EXTENSIONS_DIR/op; "
    drafts += "touch $TORCH_EXTENSIONS_DIR/op/lock"
    never = wait_for_file(stack.exposed / "never")
    killed = client.submit({"command": f"cd {HUB}; {drafts}; echo ready; {never}"})
    await_log(client, killed, "ready")
    lines(client, f"cd {HUB}; touch m/2; rm -r old")
    client.cancel(killed.id)
    eventually(lambda: client.job(killed.id).state == "cancelled", "the cancel")
    found = lines(client, f"cd {HUB}; find . $TORCH_EXTENSIONS_DIR -mindepth 1 | sort")
    assert found == ["./m", "./m/0", "./m/1", "./m/2"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a scratch disk")
@pytest.mark.runtime("sandbox", "podman")
def test_what_a_job_adds_is_on_its_own_disk_until_it_ends(stack):
    client = stack.customer()
    used = "df --output=used -m ~ | tail -1"
    for name in "cold", "warm":
        before, after = lines(client, f"{used}; head -c 8M /dev/zero > {HUB}/{name}; {used}")
        assert int(after) - int(before) >= 8
