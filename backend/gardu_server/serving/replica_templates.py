"""From an endpoint's spec to the job that each of its replicas is."""

import hashlib
import json
import re
from typing import Any, NamedTuple, Self

from gardu.protocol.agent import CPU_TYPE, Service
from gardu.spec.endpoint import EndpointSpec
from gardu.spec.job import READ_ONLY, CommonSpec
from gardu.spec.recipes.finetune import Finetune
from gardu.spec.recipes.serve import JOB_ID, Serve, Source
from gardu_server.core.errors import Invalid
from gardu_server.core.platform import Tx
from gardu_server.jobs import admission, replicas
from gardu_server.jobs.replicas import ReplicaSpec
from gardu_server.storage import outputs

_VLLM = "vllm==0.35.*"
# For each replica: the requests in flight that scaling aims at, and the most.
_IN_FLIGHT = {"vllm": (32, 256), "transformers": (4, 32), None: (16, 1024)}


class Blueprint(NamedTuple):
    job: ReplicaSpec
    service: Service

    def dump(self) -> dict[str, Any]:
        return {name: part.model_dump(mode="json") for name, part in self._asdict().items()}

    @classmethod
    def load(cls, stored: dict[str, Any]) -> Self:
        return cls(ReplicaSpec.model_validate(stored["job"]), Service(**stored["service"]))


def revision_of(blueprint: dict[str, Any], price_idr: int) -> str:
    """A replica is replaced when this changes."""
    terms = json.dumps([blueprint, price_idr], sort_keys=True)
    return hashlib.sha256(terms.encode()).hexdigest()[:16]


def draw(tx: Tx, org_id: str, spec: EndpointSpec) -> tuple[EndpointSpec, Blueprint, int]:
    """The spec with what was left out filled in, its blueprint, and today's price."""
    shared = spec.model_dump(include={*CommonSpec.model_fields}, exclude_unset=True)
    shared["volumes"] = [name.removesuffix(READ_ONLY) + READ_ONLY for name in spec.volumes]
    job = ReplicaSpec.model_validate(shared | {"kind": "inference", "command": spec.command or ":"})
    weights = _Weights(tx, org_id, spec)
    job = job.model_copy(update=weights.needs)
    if spec.model:  # Its volumes may decide the region, and so the type of GPU.
        job = job.model_copy(update={"command": None, "recipe": weights.recipe(spec)})
    try:
        offer = admission.check(tx, org_id, job)
    except Invalid as error:
        raise Invalid(error.field.removeprefix("recipe."), error.problem, code=error.code) from None
    job = ReplicaSpec.model_construct(**dict(offer.spec))
    spec = _filled(spec, job, weights)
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
    return spec, Blueprint(job, service), offer.terms.price_idr_per_gpu_hour


class _Weights:
    """The model and the adapters, with each job's id replaced by a folder of its outputs."""

    def __init__(self, tx: Tx, org_id: str, spec: EndpointSpec) -> None:
        self._tx, self._org_id, self._spec = tx, org_id, spec
        self.needs: dict[str, str] = {}  # What the jobs that trained them add to the replica.
        self.model, self.revision = spec.model or "", spec.revision
        self.adapters = {
            f"{spec.name}:{name}": self._adapter(f"adapters.{name}", text)
            for name, text in spec.adapters.items()
        }
        if JOB_ID.fullmatch(self.model):
            self._take_trained(self.model)

    def recipe(self, spec: EndpointSpec) -> Serve:
        own = {"name": "serve", "endpoint": spec.name, "adapters": self.adapters}
        own |= {"model": self.model, "revision": self.revision}  # type: ignore[dict-item]
        return Serve.model_validate(spec.model_dump(include={*Serve.model_fields}) | own)

    def _take_trained(self, job_id: str) -> None:
        trainer = self._trainer("model", job_id)
        for folder in ("/model", ""):
            if self._has(job_id, f"{folder}/config.json"):
                self.model = job_id + folder
                return
        if not isinstance(recipe := trainer.recipe, Finetune) or self._spec.command:
            raise Invalid("model", f"{job_id} has no config.json in its outputs or in their model/")
        self.adapters[self._spec.name] = self._adapter("model", job_id)
        self.model, self.revision = recipe.model, recipe.revision
        if (place := Source(self.model).place) and not place.volume and trainer.code:
            self._need("model", "code", trainer.code, "its base model is in the code")

    def _adapter(self, field: str, text: str) -> str:
        if not JOB_ID.fullmatch(text):
            return text
        self._trainer(field, text)
        if not self._has(text, "adapter/adapter_config.json"):
            raise Invalid(field, f"{text} has no adapter/ in its outputs")
        return f"{text}/adapter"

    def _trainer(self, field: str, job_id: str) -> Any:
        state, trainer = replicas.trainer(self._tx, self._org_id, job_id) or ("", None)
        if trainer is None or state != "succeeded":
            problem = f"is {state}; it must have succeeded" if state else "is not one of your jobs"
            raise Invalid(field, f"{job_id} {problem}")
        if trainer.region:
            self._need(field, "region", trainer.region, "its outputs never leave the region")
        return trainer

    def _need(self, field: str, name: str, value: str, why: str) -> None:
        if (self.needs.get(name) or getattr(self._spec, name)) not in (None, value):
            raise Invalid(field, f"{why} {value}; leave out '{name}'")
        self.needs[name] = value

    def _has(self, job_id: str, path: str) -> bool:
        return bool(outputs.under(self._tx, self._org_id, f"{job_id}/{path.lstrip('/')}"))


def _filled(spec: EndpointSpec, job: ReplicaSpec, weights: _Weights) -> EndpointSpec:
    usual = "transformers" if job.gpu_type == CPU_TYPE else "vllm"
    engine = None if spec.command else spec.engine or usual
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
    }
    if engine == "vllm":
        filled |= _split(spec, job, weights)
    elif engine == "transformers":
        for option in ("tp", "pp", "fp8", "adapters"):
            if getattr(spec, option):
                raise Invalid(option, "needs the engine vllm, which runs on GPUs")
        if spec.nodes > 1:
            raise Invalid("nodes", "must be 1 with the engine transformers; add replicas instead")
    return spec.model_copy(update=filled)


def _split(spec: EndpointSpec, job: ReplicaSpec, weights: _Weights) -> dict[str, object]:
    if job.gpu_type == CPU_TYPE:
        raise Invalid("engine", "vllm needs GPUs; on cpu slots use transformers")
    if weights.model == "debug":
        raise Invalid("model", "debug runs only on the engine transformers")
    gpus = job.nodes * job.gpus_per_node
    pp = spec.pp or (max(1, gpus // spec.tp) if spec.tp else job.nodes)
    tp = spec.tp or max(1, gpus // pp)
    if tp * pp != gpus:
        problem = f"tp × pp is {tp} × {pp}, but a replica has {gpus} GPUs (nodes × gpus_per_node)"
        raise Invalid("tp" if spec.tp else "pp", problem)
    return {"tp": tp, "pp": pp}
