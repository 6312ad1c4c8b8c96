"""A job runs where the checkpoints that it resumes are, and the outputs that it reads.

Until the earlier job has ended, it is not known where those will be, or whether there will be any.
So all that is checked at submission is checked again when the wait is over.
"""

from typing import Any

from sqlalchemy import select

from gardu.messages import Message
from gardu.spec.job import JobSpec
from gardu.spec.job_folder import JobFolder
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Tx
from gardu_server.fleet import feasibility, inventory
from gardu_server.fleet.topology import Shape
from gardu_server.jobs.models import JOB_REGION, Attempt, Job, Reservation
from gardu_server.storage.volumes import checkpoints, mounts, outputs

_EARLIER = select(
    Job.state, Job.finished_at, Job.sweep_id, Job.nodes, Job.region, JOB_REGION.label("stored_in")
)


def region_for(tx: Tx, org_id: str, spec: JobSpec) -> str | None:
    """Where it must run, as far as is known yet. Raises `Invalid` if it could run nowhere."""
    region = spec.region
    if spec.resume_from:
        there = _region_to_resume_in(tx, org_id, spec.resume_from, spec.waits_for)
        if there and region not in (None, there):
            problem = Message("jobs.resume_wrong_region", region=there, job_region=region)
            raise Invalid("resume_from", problem, code="wrong_region")
        region = there or region
    for folder in spec.output_folders:
        there = _region_of_outputs(tx, org_id, folder)
        if there and region not in (None, there):
            facts = {"job_id": folder.job_id, "region": there, "job_region": region}
            problem = Message("jobs.outputs_wrong_region", **facts)
            raise Invalid("outputs_from", problem, code="wrong_region")
        region = there or region
    return region


def mount_for(tx: Tx, resume_from: str | None, shape: Shape) -> str | None:
    """None also if too few nodes are known to have it: two pools may mount the same folder."""
    mount_id = resume_from and tx.scalar(select(Job.mount_id).filter_by(id=resume_from))
    if mount_id is None or not feasibility.could_hold(tx, shape._replace(mount_id=mount_id)):
        return None
    return mount_id


def settle(tx: Tx, job: Job) -> tuple[str, Message] | None:
    """For a job whose wait is over. Return its failure, if it cannot run after all."""
    if not (job.spec.resume_from or job.spec.outputs_from):
        return None
    spec = job.spec.model_copy(update={"region": job.region or _region_of_reservation(tx, job)})
    try:
        region = region_for(tx, job.org_id, spec)
    except Invalid as error:
        return _failure(error.problem, is_resuming=error.field == "resume_from")
    traits = region, job.topology, job.is_exclusive, job.needs_image
    shape = Shape(job.gpu_type, job.nodes, job.gpus_per_node, *traits)
    shape = shape._replace(millicpus=job.millicpus, memory_mib=job.memory_mib)
    if region and job.region is None:
        if not feasibility.could_hold(tx, shape):
            problem = Message("jobs.no_nodes_near_data", region=region, shape=str(shape))
            return _failure(problem, is_resuming=spec.resume_from is not None)
        job.stay_in(region)
    job.mount_id = mount_for(tx, spec.resume_from, shape)
    return None


def _failure(problem: Message, *, is_resuming: bool) -> tuple[str, Message]:
    if is_resuming:
        return "no_checkpoint", Message("jobs.cannot_resume", problem=problem)
    return "no_inputs", Message("jobs.cannot_read_outputs", problem=problem)


def _earlier(tx: Tx, org_id: str, job_id: str, field: str) -> Any:
    found = tx.execute(_EARLIER.where(Job.id == job_id, Job.org_id == org_id)).first()
    if found is None:
        raise Invalid(field, Message("jobs.resume_unknown", job_id=job_id))
    return found


def _region_to_resume_in(tx: Tx, org_id: str, job_id: str, awaited_ids: list[str]) -> str | None:
    earlier = _earlier(tx, org_id, job_id, "resume_from")
    if earlier.finished_at is not None:
        return _region_of_checkpoints(tx, job_id)
    if job_id not in awaited_ids and earlier.sweep_id not in awaited_ids:
        raise Invalid("resume_from", Message("jobs.resume_not_ended", job_id=job_id))
    region: str | None = earlier.region
    return region


def _region_of_checkpoints(tx: Tx, job_id: str) -> str:
    if mounts.are_deleted(tx, job_id):
        raise Invalid("resume_from", Message("storage.checkpoints_deleted", job_id=job_id))
    ran = select(Attempt).filter_by(job_id=job_id).where(Attempt.started_at.is_not(None))
    last = tx.scalars(ran.order_by(Attempt.number.desc())).unique().first()
    region = checkpoints.region_of(tx, job_id)
    if last and not last.stores_checkpoints:
        region = inventory.region_of(tx, last.nodes[0].node_id)
    if region is None:
        raise Invalid("resume_from", Message("jobs.resume_no_checkpoints", job_id=job_id))
    return region


def _region_of_outputs(tx: Tx, org_id: str, folder: JobFolder) -> str | None:
    """None if that job was tied to no region, since any may then read them."""
    earlier = _earlier(tx, org_id, folder.job_id, "outputs_from")
    is_final = earlier.state == "succeeded"
    if is_final and not outputs.may_hold(tx, folder.job_id, earlier.nodes, folder.path):
        raise Invalid("outputs_from", Message("jobs.no_such_outputs", folder=str(folder)))
    region: str | None = earlier.stored_in
    return region


def _region_of_reservation(tx: Tx, job: Job) -> str | None:
    node_ids = job.reservation_id and tx.get_one(Reservation, job.reservation_id).devices_by_node
    return inventory.region_of(tx, min(node_ids)) if node_ids else None
