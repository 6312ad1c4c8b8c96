"""Checks jobs against what their organisation has left of its quota, wallet and budgets."""

from gardu_server.jobs.scheduling.policy.decisions import WaitReason
from gardu_server.jobs.scheduling.policy.snapshot import UNKNOWN, Allowance, Request, Snapshot


def obstacle(job: Request, allowance: Allowance, *, is_prepaid: bool) -> WaitReason | None:
    if allowance.is_suspended:
        return WaitReason.SUSPENDED
    # A limit that was lowered leaves less than nothing, which must stop only those that count.
    gpus = job.shape.gpus
    if not gpus and job.shape.quota_millicpus > allowance.millicpus:
        return WaitReason.MAX_CPUS
    if gpus and gpus > allowance.gpus:
        return WaitReason.MAX_GPUS
    if job.is_over_share:
        return WaitReason.SHARE
    if gpus and job.least_gpu_seconds > allowance.gpu_seconds:
        return WaitReason.MONTHLY_HOURS
    if job.hold_idr > allowance.available_idr and not is_prepaid:
        return WaitReason.FUNDS
    if job.is_over_budget and not is_prepaid:
        return WaitReason.BUDGET
    return None


def after_start(allowance: Allowance, job: Request, is_prepaid: bool) -> Allowance:
    return Allowance(
        allowance.available_idr - (0 if is_prepaid else job.hold_idr),
        allowance.gpus - job.shape.gpus,
        max(0, allowance.gpu_seconds - job.hold_gpu_seconds),
        allowance.max_gpus,
        allowance.is_suspended,
        allowance.millicpus - job.shape.quota_millicpus,
    )


class Allowances:
    """The allowances as one pass uses them up."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._now_s = snapshot, snapshot.now_s
        self._quotas_looked_at: set[str] = set()
        self._left = dict(snapshot.allowances)
        self._kept: dict[str, tuple[float, Request]] = {}
        # Any other organisation's jobs were checked when the pass began, and nothing has changed.
        self.orgs_to_check: set[str] = set()

    def obstacle(self, job: Request, is_prepaid: bool) -> WaitReason | None:
        return obstacle(job, self._left[job.org_id], is_prepaid=is_prepaid)

    def would_delay_its_own(self, job: Request, is_prepaid: bool) -> bool:
        """Whether it would take the allowance that an earlier job of its organisation needs."""
        if job.org_id not in self._kept:
            return False
        start_s, earlier = self._kept[job.org_id]
        if earlier.job_id == job.job_id or self._now_s + job.limit_s <= start_s:
            return False
        left = self._left[job.org_id]
        if earlier.hold_idr > left.available_idr or earlier.reservation_id:
            is_prepaid = True  # Money is not what the earlier job is counting on.
        left = after_start(left, job, is_prepaid)
        return obstacle(earlier, left, is_prepaid=is_prepaid) is not None

    def keep_for(self, job: Request, start_s: float) -> None:
        self._kept.setdefault(job.org_id, (start_s, job))
        self.orgs_to_check.add(job.org_id)

    def keep_quota_for(self, job: Request, is_prepaid: bool) -> None:
        """If the job waits for max_gpus alone: from when its organisation will have room."""
        left = self._left[job.org_id]
        with_gpus = left._replace(gpus=left.max_gpus)
        if job.org_id in self._quotas_looked_at or obstacle(job, with_gpus, is_prepaid=is_prepaid):
            return
        self._quotas_looked_at.add(job.org_id)
        # A job with no limit may end at any moment; one that has run for very long, never.
        lasting_s = self._now_s - self._snapshot.ageing_s
        returns = sorted(
            (self._now_s if run.ends_by_s == UNKNOWN else run.ends_by_s, run.gpus)
            for run in self._snapshot.running
            if run.org_id == job.org_id and (run.ends_by_s != UNKNOWN or run.started_s > lasting_s)
        )
        gpus = left.gpus
        for at_s, returned in returns:
            gpus += returned
            if gpus >= job.shape.gpus:
                self.keep_for(job, at_s)
                return

    def spend(self, job: Request, is_prepaid: bool) -> None:
        self._left[job.org_id] = after_start(self._left[job.org_id], job, is_prepaid)
        self.orgs_to_check.add(job.org_id)
        if job.org_id in self._kept and self._kept[job.org_id][1].job_id == job.job_id:
            del self._kept[job.org_id]
