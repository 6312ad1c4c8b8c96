"""Tells a node what it should run."""

import math
from typing import Any

import structlog
from sqlalchemy import bindparam, select
from sqlalchemy.exc import OperationalError

from gardu.protocol.agent import Assignment, Phase, Service
from gardu.spec.recipes import catalogue
from gardu_server.access import program
from gardu_server.core.platform import Tx
from gardu_server.identity import secrets
from gardu_server.jobs import logs, outcomes, reliability
from gardu_server.jobs.models import Attempt, AttemptNode, Job, agents_devices, attached

log = structlog.get_logger()

_SEATED = (
    select(
        *(
            AttemptNode.attempt_id,
            AttemptNode.node_rank,
            AttemptNode.node_id,
            AttemptNode.agent_id,
            AttemptNode.devices,
        ),
        *(
            AttemptNode.phase,
            AttemptNode.pool_image,
            logs.RECEIVED_BYTES.label("log_received_bytes"),
        ),
        *(Attempt.job_id, Attempt.org_id, Attempt.number, Attempt.sealed_secrets),
        *(Attempt.stores_checkpoints, Attempt.begun_round, Attempt.settled_round),
        *(Attempt.master_address, Attempt.master_port, Attempt.released_at),
        *(Attempt.stop_grace_seconds, Attempt.reason_code, Attempt.log_limit_bytes),
        *(Job.spec, Job.nodes, Job.service, Job.is_retiring, Job.volume_ids, Job.grace_seconds),
    )
    .join_from(AttemptNode, Attempt)
    .join(Job)
    .where(AttemptNode.agent_id == bindparam("node_id"), AttemptNode.phase < Phase.DONE)
    .where(Attempt.launched_at.is_not(None))
    .order_by(AttemptNode.attempt_id)
)


def of_node(tx: Tx, node_id: str) -> tuple[list[Assignment], list[str]]:
    """Also the ids of the attempts that cannot be assigned, which must not hold up the others."""
    found, broken_ids = [], []
    for row in tx.execute(_SEATED, {"node_id": node_id}).all():
        try:
            found.append(_assignment(tx, row))
        except OperationalError:
            raise
        except Exception:
            log.exception("an attempt cannot be assigned", job_id=row.job_id)
            broken_ids.append(row.attempt_id)
    return found, broken_ids


def _stop_grace_seconds(tx: Tx, row: Any) -> int | None:
    """A replica's other nodes go on until its first has finished the requests in flight."""
    seconds: int | None = row.stop_grace_seconds
    if not (seconds and row.service and row.node_rank):
        return seconds
    first = select(AttemptNode.is_serving).filter_by(attempt_id=row.attempt_id, node_rank=0)
    if tx.scalar(first.where(AttemptNode.phase < Phase.EXITED)):
        return None
    return math.ceil(seconds / 5)  # The requests may have had the other four fifths.


def _assignment(tx: Tx, row: Any) -> Assignment:
    spec = row.spec
    sealed = row.sealed_secrets if row.phase < Phase.RUNNING else None
    values = secrets.reveal(tx, row.org_id, sealed) if sealed else {}
    recipe = catalogue.stored(spec["recipe"]) if spec["recipe"] else None
    command = catalogue.run_command(recipe) if recipe else spec["command"]
    requirements = spec["requirements"]
    if is_notebook := spec["kind"] == "notebook":
        command = program.command(spec["idle_timeout"])
        requirements = program.requirements(requirements)
    return Assignment(
        attempt_id=row.attempt_id,
        job_id=row.job_id,
        org_id=row.org_id,
        attempt_number=row.number,
        node_rank=row.node_rank,
        nodes=row.nodes,
        devices=agents_devices(row),
        command=command,
        env=spec["env"],
        recipe=recipe.model_dump_json() if recipe else None,
        prepare_command=catalogue.PREPARE_COMMAND if recipe else None,
        prepare_timeout_seconds=tx.settings.start_timeout_seconds,
        hub_model=recipe.hub_model() if recipe else None,
        reads_outputs=bool(recipe and recipe.outputs()),
        service=Service(**row.service) if row.service else None,
        is_notebook=is_notebook,
        is_retiring=row.is_retiring,
        secrets={name: value for name, value in values.items() if name in spec["secrets"]},
        registry_login=values.get(spec["registry_secret"]),
        image=spec["image"],
        pool_image=row.pool_image,
        requirements=requirements,
        install_timeout_seconds=tx.settings.install_timeout_seconds,
        code_id=spec["code"],
        inputs=spec["inputs"],
        outputs=[] if row.service else spec.get("outputs"),
        volumes=attached(row.volume_ids, spec["volumes"]),
        resume_from=spec["resume_from"],
        stores_checkpoints=row.stores_checkpoints,
        begun_round=row.begun_round,
        settled_round=row.settled_round,
        grace_seconds=row.grace_seconds,
        master_address=row.master_address or "",
        master_port=row.master_port,
        phase=Phase(row.phase),
        may_start=row.released_at is not None,
        stop_grace_seconds=_stop_grace_seconds(tx, row),
        wants_stacks=row.reason_code == outcomes.HUNG,
        cut_off_seconds=tx.settings.cut_off_seconds,
        mtbf_seconds=round(reliability.node_mtbf_seconds(tx) / row.nodes),
        log_received_bytes=row.log_received_bytes or 0,
        log_limit_bytes=row.log_limit_bytes,
        max_unpacked_bytes=tx.settings.max_unpacked_bytes,
        max_output_bytes=tx.settings.max_output_bytes,
    )
