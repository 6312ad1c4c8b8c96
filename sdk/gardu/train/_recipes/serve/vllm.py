"""vLLM's command line on one node of a replica. The options are those of vLLM 0.35."""

from collections.abc import Mapping

from gardu.protocol.agent import SOCKET_NAME
from gardu.spec.recipes.serve import Serve, media_domains
from gardu.train._recipes.serve.plan import ServingPlan

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # What --max-lora-rank takes.
_ADAPTERS_AT_ONCE = 4


def variables(recipe: Serve, env: Mapping[str, str]) -> dict[str, str]:
    own = {"VLLM_HOST_IP": env["PET_LOCAL_ADDR"], "VLLM_NO_USAGE_STATS": "1"}
    if media_domains(recipe.engine_args):  # vLLM checks only the first URL's domain.
        own["VLLM_MEDIA_URL_ALLOW_REDIRECTS"] = "0"
    return own


def argv(recipe: Serve, plan: ServingPlan, env: Mapping[str, str]) -> list[str]:
    is_adapted = recipe.endpoint in plan.adapters
    options: dict[str, object] = {
        "served-model-name": f"{recipe.endpoint}/base" if is_adapted else recipe.endpoint,
        "tensor-parallel-size": recipe.tp,
        "pipeline-parallel-size": recipe.pp,
        "max-model-len": recipe.max_model_len,
        "quantization": "fp8_per_tensor" if recipe.fp8 else None,
        "runner": "pooling" if recipe.task == "embed" else None,
    }
    switches = ["--disable-uvicorn-access-log"]
    if int(env["NNODES"]) > 1:
        options |= {"distributed-executor-backend": "mp", "nnodes": env["NNODES"]}
        options |= {"node-rank": env["NODE_RANK"], "master-addr": env["MASTER_ADDR"]}
        options |= {"master-port": env["MASTER_PORT"]}
    if int(env["NODE_RANK"]):
        switches.append("--headless")
    else:
        options["uds"] = f"{env['TMPDIR']}/{SOCKET_NAME}"
    if plan.adapters:
        options["max-lora-rank"] = next(rank for rank in LORA_RANKS if rank >= plan.highest_rank)
        options["max-loras"] = min(len(plan.adapters), _ADAPTERS_AT_ONCE)
        switches += ["--lora-modules", *(f"{n}={path}" for n, path in plan.adapters.items())]
        switches.append("--enable-lora")
    if is_adapted and (template := plan.adapters[recipe.endpoint] / "chat_template.jinja").exists():
        options["chat-template"] = template
    given = [f"--{name}={value}" for name, value in options.items() if value is not None]
    return ["vllm", "serve", str(plan.model_folder), *given, *switches, *recipe.engine_args]
