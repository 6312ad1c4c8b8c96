"""The routes that delete code, outputs and checkpoints, any of which an endpoint may need."""

from collections.abc import Iterator

from gardu.messages import Message
from gardu.models import Code, Deleted
from gardu.spec.job import JobSpec
from gardu_server.core.errors import Conflict
from gardu_server.core.platform import Tx
from gardu_server.http.routing import CurrentPlatform
from gardu_server.identity.auth import CurrentCaller, customer_router
from gardu_server.identity.permissions import Caller, Permission, scoped
from gardu_server.jobs import stored_files
from gardu_server.serving.models import Endpoint
from gardu_server.serving.replica_templates import ReplicaTemplate

router = customer_router("jobs")


@router.delete("/code/{code_id}")
def delete_code(code_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Code:
    """A 409 `in_use` while an unfinished job, a schedule or an endpoint names it."""
    with platform.write() as tx:
        deleted = stored_files.delete_code(tx, caller, code_id)
        for name, replica in _replica_specs(tx, caller.require(Permission.RUN_JOBS)):
            if replica.code == code_id:
                raise _in_use(name)
        return deleted


@router.delete("/jobs/{job_id}/outputs")
def delete_outputs(job_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Deleted:
    """All of them. A 409 `in_use` until the job has ended, and while anything reads them."""
    with platform.write() as tx:
        deleted = stored_files.delete_outputs(tx, caller, job_id)
        _refuse_if_served(tx, caller, job_id, "outputs")
        return deleted


@router.delete("/jobs/{job_id}/checkpoints")
def delete_checkpoints(job_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Deleted:
    """A 409 `in_use` while an unfinished job or an endpoint needs them."""
    with platform.write() as tx:
        deleted = stored_files.delete_checkpoints(tx, caller, job_id)
        _refuse_if_served(tx, caller, job_id, "checkpoints")
        return deleted


def serves_checkpoints(tx: Tx, org_id: str, job_id: str) -> bool:
    return _endpoint_reading(tx, org_id, job_id, "checkpoints") is not None


def _refuse_if_served(tx: Tx, caller: Caller, job_id: str, kind: str) -> None:
    if name := _endpoint_reading(tx, caller.require(Permission.RUN_JOBS), job_id, kind):
        raise _in_use(name)


def _endpoint_reading(tx: Tx, org_id: str, job_id: str, kind: str) -> str | None:
    for name, replica in _replica_specs(tx, org_id):
        folders = replica.recipe.job_folders() if replica.recipe else []
        if any(folder.is_of(job_id, kind) for folder in folders):
            return name
    return None


def _replica_specs(tx: Tx, org_id: str) -> Iterator[tuple[str, JobSpec]]:
    """What each endpoint would start next, and what it would roll back to."""
    for endpoint in tx.scalars(scoped(Endpoint, org_id)).all():
        if endpoint.name is None:
            continue
        yield endpoint.name, ReplicaTemplate.model_validate(endpoint.template).job
        if endpoint.fallback:
            yield endpoint.name, ReplicaTemplate.model_validate(endpoint.fallback["blueprint"]).job


def _in_use(name: str) -> Conflict:
    return Conflict(Message("storage.needed_by_endpoint", name=name), code="in_use")
