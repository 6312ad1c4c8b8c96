"""From an endpoint's spec to the job that each of its replicas is."""

import re
from typing import Any

from pydantic import BaseModel, ValidationError

from gardu.messages import Message
from gardu.models import FINAL_STATES
from gardu.protocol.agent import CPU_TYPE, Service
from gardu.spec.endpoint import EndpointSpec
from gardu.spec.job import CommonSpec, JobSpec
from gardu.spec.job_folder import JobFolder
from gardu.spec.recipes.finetune import Finetune
from gardu.spec.recipes.serve import Serve, Source
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Tx
from gardu_server.jobs import replicas
from gardu_server.jobs.replicas import ReplicaSpec
from gardu_server.jobs.submission import admission
from gardu_server.serving import checkpoint_models
from gardu_server.serving.checkpoint_models import ADAPTER, MODEL
from gardu_server.storage.volumes import checkpoints, outputs

_VLLM = "vllm==0.35.*"
# For each replica: the requests in flight that scaling aims at, and the most.
_IN_FLIGHT = {"vllm": (32, 256), "transformers": (4, 32), None: (16, 1024)}


class ReplicaTemplate(BaseModel):
    job: ReplicaSpec
    service: Service


def are_same(stored: dict[str, Any], other: dict[str, Any]) -> bool:
    """A key that an older release did not store counts as its default, and so as no change."""
    try:
        templates = [ReplicaTemplate.model_validate(one).model_dump() for one in (stored, other)]
    except ValidationError:  # Today's rules refuse the old one, so its owner is replacing it.
        return False
    return templates[0] == templates[1]


def build(tx: Tx, org_id: str, spec: EndpointSpec) -> tuple[EndpointSpec, ReplicaTemplate, int]:
    """The spec with what was left out filled in, its template, and today's price."""
    shared = spec.model_dump(include={*CommonSpec.model_fields}, exclude_unset=True)
    shared["volumes"] = [str(entry._replace(is_writable=False)) for entry in spec.volume_entries]
    job = ReplicaSpec.model_validate(shared | {"kind": "inference", "command": spec.command or ":"})
    weights = _Weights(tx, org_id, spec)
    job = job.model_copy(update=weights.inherited)
    if spec.model:  # Its volumes may decide the region, and so the type of GPU.
        job = job.model_copy(update={"command": None, "recipe": weights.recipe(spec)})
    try:
        offer = admission.check(tx, org_id, job)
    except Invalid as error:
        raise Invalid(error.field.removeprefix("recipe."), error.problem, code=error.code) from None
    job = ReplicaSpec.model_construct(**dict(offer.spec))
    spec = _with_defaults(spec, job, weights)
    if spec.model:
        has_vllm = spec.image or any(re.match(r"(?i)vllm\b", line) for line in spec.requirements)
        more = [_VLLM] if spec.engine == "vllm" and not has_vllm else []
        changes = {"recipe": weights.recipe(spec), "requirements": [*spec.requirements, *more]}
        job = job.model_copy(update=changes)
    service = Service(
        endpoint=spec.name,
        has_port=spec.command is not None,
        port=spec.port,
        health_path=spec.health_path,
        startup_seconds=spec.startup_timeout,
    )
    return spec, ReplicaTemplate(job=job, service=service), offer.price_idr


class _Weights:
    """The model and the adapters, with each job's id replaced by a folder of that job's."""

    def __init__(self, tx: Tx, org_id: str, spec: EndpointSpec) -> None:
        self._tx, self._org_id, self._spec = tx, org_id, spec
        self.inherited: dict[str, str] = {}  # What the jobs that trained them add to the replica.
        self.model, self.revision = spec.model or "", spec.revision
        self.adapters = {
            f"{spec.name}:{name}": self._adapter(f"adapters.{name}", text)
            for name, text in spec.adapters.items()
        }
        if folder := JobFolder.find(self.model):
            self._use_trained_model(folder)

    def recipe(self, spec: EndpointSpec) -> Serve:
        own: dict[str, object] = {"name": "serve", "endpoint": spec.name, "adapters": self.adapters}
        own |= {"model": self.model, "revision": self.revision}
        return Serve.model_validate(spec.model_dump(include={*Serve.model_fields}) | own)

    def _use_trained_model(self, folder: JobFolder) -> None:
        if folder.kind == "checkpoints":
            self.model = self._checkpoint("model", folder, MODEL)
            return
        job_id, trainer = folder.job_id, self._trainer("model", folder)
        for candidate in [folder] if folder.path else [folder._replace(path="model"), folder]:
            if self._has(candidate, MODEL):
                self.model = str(candidate)
                return
        if folder.path:
            raise Invalid("model", Message("serving.not_in_folder", name=MODEL, folder=str(folder)))
        recipe = trainer.recipe
        if not isinstance(recipe, Finetune) or self._spec.command:
            raise Invalid("model", Message("serving.no_config", job_id=job_id))
        self.adapters[self._spec.name] = self._adapter("model", job_id)
        self.model, self.revision = recipe.model, recipe.revision
        place = Source(self.model).place
        if place and not place.volume and trainer.code:
            conflict = Message("serving.base_model_in_code", code=trainer.code)
            self._inherit("model", "code", trainer.code, conflict)

    def _adapter(self, field: str, text: str) -> str:
        folder = JobFolder.find(text)
        if folder is None:
            return text
        if folder.kind == "checkpoints":
            return self._checkpoint(field, folder, ADAPTER)
        self._trainer(field, folder)
        adapter = folder._replace(path=folder.path or "adapter")
        if self._has(adapter, ADAPTER):
            return str(adapter)
        if folder.path:
            raise Invalid(field, Message("serving.not_in_folder", name=ADAPTER, folder=str(folder)))
        raise Invalid(field, Message("serving.no_adapter", job_id=folder.job_id))

    def _checkpoint(self, field: str, folder: JobFolder, settings_name: str) -> str:
        self._trainer(field, folder)
        volume = checkpoints.of_job(self._tx, folder.job_id)
        found = checkpoint_models.find(self._tx, folder, settings_name)
        if volume and found:
            conflict = Message("serving.checkpoints_in_region", region=volume.region)
            self._inherit(field, "region", volume.region, conflict)
            return str(found)
        if checkpoints.are_being_copied(self._tx, folder.job_id):
            raise Invalid(field, Message("serving.checkpoints_not_copied", job_id=folder.job_id))
        if volume is None or not volume.files:
            raise Invalid(field, Message("jobs.resume_no_checkpoints", job_id=folder.job_id))
        if adapter := checkpoint_models.find(self._tx, folder, ADAPTER):
            raise Invalid(field, Message("serving.checkpoint_is_adapter", folder=str(adapter)))
        facts = {"folder": str(folder), "name": settings_name, "job_id": folder.job_id}
        raise Invalid(field, Message("serving.checkpoint_format", **facts))

    def _trainer(self, field: str, folder: JobFolder) -> JobSpec:
        job_id = folder.job_id
        found = replicas.trainer(self._tx, self._org_id, job_id)
        if found is None:
            raise Invalid(field, Message("serving.not_your_job", job_id=job_id))
        state, trainer = found
        if folder.kind == "outputs" and state != "succeeded":
            raise Invalid(field, Message("serving.job_not_succeeded", job_id=job_id, state=state))
        if state not in FINAL_STATES:
            raise Invalid(field, Message("serving.checkpoints_in_use", job_id=job_id))
        if trainer.region:
            conflict = Message("serving.outputs_in_region", region=trainer.region)
            self._inherit(field, "region", trainer.region, conflict)
        return trainer

    def _inherit(self, field: str, name: str, value: str, conflict: Message) -> None:
        if (self.inherited.get(name) or getattr(self._spec, name)) not in (None, value):
            raise Invalid(field, conflict)
        self.inherited[name] = value

    def _has(self, folder: JobFolder, name: str) -> bool:
        return bool(outputs.under(self._tx, self._org_id, f"{folder}/{name}"))


def _with_defaults(spec: EndpointSpec, job: ReplicaSpec, weights: _Weights) -> EndpointSpec:
    default_engine = "transformers" if job.gpu_type == CPU_TYPE else "vllm"
    engine = None if spec.command else spec.engine or default_engine
    target, most = _IN_FLIGHT[engine]
    target = spec.target_in_flight or min(target, spec.max_in_flight or target)
    filled: dict[str, object] = {
        "engine": engine,
        "max_replicas": spec.max_replicas or max(spec.min_replicas, 1),
        "target_in_flight": target,
        "max_in_flight": spec.max_in_flight or max(most, target),
        **job.model_dump(
            include={"gpu_type", "region", "gpus_per_node", "project", "grace_period"}
        ),
        **job.model_dump(include={"cpus", "memory"}),
    }
    if (folder := JobFolder.find(weights.model)) and folder.kind == "checkpoints":
        filled["model"] = weights.model  # So that its owner sees which one was chosen.
    if engine == "vllm":
        filled |= _parallelism(spec, job, weights)
    elif engine == "transformers":
        for option in ("tp", "pp", "fp8", "adapters"):
            if getattr(spec, option):
                raise Invalid(option, Message("serving.needs_vllm"))
        if spec.nodes > 1:
            raise Invalid("nodes", Message("serving.one_node_only"))
    return spec.model_copy(update=filled)


def _parallelism(spec: EndpointSpec, job: ReplicaSpec, weights: _Weights) -> dict[str, object]:
    if job.gpu_type == CPU_TYPE:
        raise Invalid("engine", Message("serving.vllm_needs_gpus"))
    if weights.model == "debug":
        raise Invalid("model", Message("serving.debug_needs_transformers"))
    gpus = job.nodes * job.gpus_per_node
    pp = spec.pp or (max(1, gpus // spec.tp) if spec.tp else job.nodes)
    tp = spec.tp or max(1, gpus // pp)
    if tp * pp != gpus:
        problem = Message("serving.parallelism_mismatch", tp=tp, pp=pp, gpus=gpus)
        raise Invalid("tp" if spec.tp else "pp", problem)
    return {"tp": tp, "pp": pp}
