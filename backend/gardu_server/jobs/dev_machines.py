"""A member's dev machines. Each is a name, its latest job, and the volume that is its home."""

from sqlalchemy import func, select

from gardu import models as answers
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.identity.permissions import Caller, Permission, scoped
from gardu_server.jobs import service, views
from gardu_server.jobs.models import Job
from gardu_server.storage.volumes import service as volumes


def list_own(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[answers.DevMachine]:
    """A machine is gone once its volume is."""
    org_id = caller.require(Permission.SEE_JOBS)
    own = select(Job.id, Job.stored_spec["name"].as_string().label("name"))
    own = own.filter_by(org_id=org_id, member_id=caller.member_id)
    runs = own.where(Job.stored_spec["kind"].as_string() == "dev").subquery()
    latest_ids = select(func.max(runs.c.id)).group_by(runs.c.name)
    latest = tx.execute(select(Job.id, Job.volume_ids).where(Job.id.in_(latest_ids))).all()
    existing = volumes.undeleted_ids(tx, org_id)
    ids = [job_id for job_id, volume_ids in latest if volume_ids.split()[0] in existing]
    rows = paginate(
        tx, scoped(Job, org_id).where(Job.id.in_(ids)), Job.id, paging, newest_first=True
    )
    machines = [
        answers.DevMachine(
            name=job.name, volume=job.volumes[0], job=job, spec=service.spec_of(tx, caller, job.id)
        )
        for job in views.describe(tx, rows.items)
    ]
    return Rows(machines, rows.next_cursor)
