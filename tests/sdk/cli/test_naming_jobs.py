"""A job's name, or the start of its id, in place of the id."""

import json

import pytest
from structlog.testing import capture_logs
from typer.testing import CliRunner

from gardu import ApiError, InputError
from gardu.cli.common import resolve_job, resolve_volume
from gardu.cli.tree import build


@pytest.fixture
def customer(world, monkeypatch):
    customer = world.customer()
    monkeypatch.setenv("GARDU_URL", world.url)
    monkeypatch.setenv("GARDU_API_KEY", customer.key)
    with capture_logs():  # The server is in this process, and would print among the results.
        yield customer


def ended(customer, name):
    return customer.cancel(customer.submit(name=name)).id


def gardu(*arguments):
    return CliRunner().invoke(build(), arguments, catch_exceptions=False).stdout


def test_a_whole_id_needs_no_request():
    assert resolve_job(None, f" job_{'0' * 24}\n") == f"job_{'0' * 24}"
    with pytest.raises(InputError, match="that is a sweep"):
        resolve_job(None, f"sweep_{'0' * 24}")


def test_a_name_means_the_only_unfinished_job_or_else_the_newest(customer, capsys):
    client, oldest = customer.client, customer.submit(name="latih ulang")
    assert (resolve_job(client, "latih ulang"), capsys.readouterr().err) == (oldest, "")

    newest = [ended(customer, "latih ulang") for _ in range(12)][-1]
    assert resolve_job(client, "latih ulang") == oldest
    assert f"Using {oldest}, the only unfinished one." in capsys.readouterr().err

    customer.cancel(oldest)
    assert resolve_job(client, "latih ulang") == newest
    assert f"Using {newest}, the newest." in capsys.readouterr().err

    first, second = (customer.submit(name="latih ulang") for _ in range(2))
    with pytest.raises(InputError, match=f"several unfinished.*\n  {second} .*\n  {first} .*$"):
        resolve_job(client, "latih ulang")


def test_the_start_of_an_id_must_fit_one_job(customer):
    client, first, second = customer.client, customer.submit(), customer.submit()
    assert resolve_job(client, first[:18]) == resolve_job(client, first[4:18]) == first
    with pytest.raises(InputError, match=f"several jobs.*\n  {second} .*\n  {first} "):
        resolve_job(client, first[:5])
    customer.submit(name=first[:18])
    with pytest.raises(InputError, match="several jobs"):
        resolve_job(client, first[:18])


def test_what_fits_no_job_of_the_organisation_is_not_found(world, customer):
    customer.submit(name="train")
    foreign = world.customer().submit(name="theirs")
    for text in ("theirs", foreign[:18], "tra", "Train", "job_", "%", "x" * 101, "a\nb", "\udcff"):
        with pytest.raises(ApiError) as refusal:
            resolve_job(customer.client, text)
        assert refusal.value.status == 404, text


def test_cancelling_and_deleting_never_guess(world, customer):
    client = customer.client
    own = ended(customer, "train")
    assert resolve_job(client, own[:6]) == resolve_job(client, own[:12], "cancel") == own
    with pytest.raises(InputError, match="too little of an id"):
        gardu("cancel", own[:11])

    key = client.create_key("laptop", member_id=client.add_member("Sari", "member").id).api_key
    theirs = world.http(key).post("/v1/jobs", json={"name": "train", "command": "x"}).json()["id"]
    assert resolve_job(client, "train") == theirs
    with pytest.raises(InputError, match=f"you did not submit.*\n  {theirs} "):
        gardu("cancel", "train")
    assert customer.job(theirs).state == "queued"
    with pytest.raises(InputError, match="several jobs are named"):
        gardu("storage", "rm", "outputs", "train")


def test_commands_take_a_name(world, customer, tmp_path):
    job_id = customer.start(name="sweep_lr")
    world.nodes[0].print(job_id, "halo\n")
    assert job_id in gardu("show", "sweep_lr")
    assert gardu("logs", "sweep_lr") == "halo\n"
    assert gardu("telemetry", "sweep_lr", "--json") == "[]\n"
    assert gardu("ssh-config", "sweep_lr").startswith(f"Host {job_id} ")
    with pytest.raises(InputError, match=f"{job_id} is not a notebook"):
        gardu("notebook", "--job", "sweep_lr")
    (tmp_path / "job.yaml").write_text("command: x\n")
    earlier = "--after=sweep_lr", "--outputs-from=sweep_lr/shards"
    spec = json.loads(gardu("run", str(tmp_path / "job.yaml"), *earlier, "--dry-run", "--json"))
    assert (spec["after"], spec["outputs_from"]) == ([job_id], [f"{job_id}/shards"])
    world.finish(job_id)
    assert gardu("download", "sweep_lr", str(tmp_path / "out")) == "The job wrote no outputs.\n"
    queued = customer.submit(name="sweep_lr")
    assert gardu("cancel", "sweep_lr", "--wait") == f"{queued} cancelled\n"


def test_a_sweep_is_shown_and_compared_by_name_but_not_cancelled(customer):
    spec = {"name": "fit", "command": "x", "sweep": {"grid": {"LR": ["1", "2"]}}}
    newest = [customer.client.submit_sweep(spec) for _ in range(2)][-1]
    assert gardu("show", "fit").startswith(newest.id)
    compared = json.loads(gardu("compare", "fit", "--json"))["jobs"]
    assert {job["id"] for job in compared} == set(newest.job_ids)
    with pytest.raises(ApiError, match=f"sweep of that name is {newest.id}"):
        gardu("cancel", "fit")
    job_id = customer.submit(name="fit")
    assert job_id in gardu("show", "fit")


def test_a_jobs_files_are_found_by_its_name(customer):
    client, job_id = customer.client, customer.submit(name="train")
    assert resolve_volume(client, "train.outputs") == f"{job_id}.outputs"
    assert resolve_volume(client, "train.checkpoints") == f"{job_id}.checkpoints"
    assert [resolve_volume(client, name) for name in ("train", "outputs")] == ["train", "outputs"]
    for command in (
        ("ls", "absent.outputs:/"),
        ("cp", "absent.outputs:/", "here"),
        ("cp", "absent.outputs:/", "data:/"),
        ("export", "absent.outputs:/", "s3://bucket/"),
    ):
        with pytest.raises(ApiError, match="no job has the name"):
            gardu("volume", *command)
