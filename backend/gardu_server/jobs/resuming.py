"""`resume_from`: a job runs where the checkpoints of the job that it resumes are."""

from sqlalchemy import select

from gardu.messages import Message
from gardu.spec.job import JobSpec
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Tx
from gardu_server.fleet import feasibility, inventory
from gardu_server.fleet.topology import Shape
from gardu_server.jobs.models import Attempt, Job, Reservation
from gardu_server.storage.volumes import checkpoints, mounts


def region_for(tx: Tx, org_id: str, spec: JobSpec) -> str | None:
    """The spec's own, if it waits for a job that may yet run in any region."""
    job_id = str(spec.resume_from)
    query = select(Job.finished_at, Job.sweep_id, Job.region).filter_by(id=job_id, org_id=org_id)
    earlier = tx.execute(query).first()
    if earlier is None:
        raise Invalid("resume_from", Message("jobs.resume_unknown", job_id=job_id))
    region: str | None
    if earlier.finished_at is not None:
        region = _region_of_checkpoints(tx, job_id)
    elif job_id in spec.after or earlier.sweep_id in spec.after:
        region = earlier.region or spec.region
    else:
        raise Invalid("resume_from", Message("jobs.resume_not_ended", job_id=job_id))
    _require_region(spec.region, region)
    return region


def mount_for(tx: Tx, resume_from: str | None, shape: Shape) -> str | None:
    """None also if too few nodes are known to have it: two pools may mount the same folder."""
    mount_id = resume_from and tx.scalar(select(Job.mount_id).filter_by(id=resume_from))
    if mount_id is None or not feasibility.could_hold(tx, shape._replace(mount_id=mount_id)):
        return None
    return mount_id


def settle(tx: Tx, job: Job) -> tuple[str, Message] | None:
    """Bind a job that has waited for the one it resumes. Return its failure, if it cannot run."""
    resume_from = job.spec.resume_from
    if resume_from is None:
        return None
    try:
        region = _region_of_checkpoints(tx, resume_from)
        _require_region(job.region or _region_of_reservation(tx, job), region)
    except Invalid as error:
        return "no_checkpoint", Message("jobs.cannot_resume", problem=error.problem)
    traits = region, job.topology, job.is_exclusive, job.needs_image
    shape = Shape(job.gpu_type, job.nodes, job.gpus_per_node, *traits)
    shape = shape._replace(millicpus=job.millicpus, memory_mib=job.memory_mib)
    if job.region is None and not feasibility.could_hold(tx, shape):
        problem = Message("jobs.resume_no_nodes", region=region, shape=str(shape))
        return "no_checkpoint", Message("jobs.cannot_resume", problem=problem)
    job.stay_in(region)
    job.mount_id = mount_for(tx, resume_from, shape)
    return None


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


def _region_of_reservation(tx: Tx, job: Job) -> str | None:
    node_ids = job.reservation_id and tx.get_one(Reservation, job.reservation_id).devices_by_node
    return inventory.region_of(tx, min(node_ids)) if node_ids else None


def _require_region(job_region: str | None, region: str | None) -> None:
    if job_region not in (None, region):
        problem = Message("jobs.resume_wrong_region", region=region, job_region=job_region)
        raise Invalid("resume_from", problem, code="wrong_region")
