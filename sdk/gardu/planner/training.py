"""One layout's memory, speed, hours and Rupiah."""

import math
from typing import Any

from gardu.models import FaultOutlook, MemoryUse, PlanOption
from gardu.planner import faults, layouts, memory, speed
from gardu.planner.hardware import CPU, GIB, Gpu
from gardu.planner.market import Offer
from gardu.planner.work import Sizes, Split, Work

_MEASURED_GPUS = ("h100", "h200", "a100-80gb", "a100-40gb")
_POWER_SHARE = 0.85  # Of a GPU's limit, through a step.
_START_SECONDS, _LOAD_BYTES_PER_S = 10, 1e9
_NOTABLE_SHARE = 0.15


def option(
    work: Work, split: Split, offer: Offer, tokens: int | None, gpu_mtbf_hours: float | None = None
) -> PlanOption:
    cluster = offer.cluster_of(split.gpus)
    gpu, gpus = cluster.gpu, split.gpus
    used = memory.peak(work, split, gpu)
    times = speed.step(work, split, cluster)
    step_tokens, step_seconds = split.global_batch * work.seq_len, sum(times)
    rate = step_tokens / step_seconds
    least, most = (seconds / step_seconds for seconds in _step_range(work, gpu, times))
    shares = {name: seconds / step_seconds for name, seconds in times._asdict().items()}
    bottleneck = _bottleneck(shares)
    rings = speed.rings_of(split, cluster)
    data_ring = rings.replicas if split.dp_shard < split.dp else rings.shards
    ring = {"tensor_parallel": rings.tensor, "data_parallel": data_ring}.get(bottleneck)
    flops = 6 * (work.layers * work.active_block + work.embedding)
    flops += 12 * work.layers * work.query_width * work.attention_tokens
    flops -= 2 * work.layers * round(work.active_block) * (not work.is_full)
    facts: dict[str, Any] = {}
    if tokens:
        seconds = max(tokens / step_tokens, 1) * step_seconds
        facts = _totals(work, gpus, offer, seconds, (least, most), gpu_mtbf_hours)
    return PlanOption(
        **placed(offer, gpus, sum(used)),
        layout=layouts.as_layout(split),
        global_batch=split.global_batch,
        memory=MemoryUse(**{name: size / GIB for name, size in used._asdict().items()}),
        tokens_per_s_per_gpu=rate / gpus,
        tokens_per_s=rate,
        tokens_per_s_range=(rate / most, rate / least),
        mfu=rate * flops / gpus / gpu.peak_tflops / 1e12,
        time_shares=shares,
        bottleneck=bottleneck,
        bottleneck_link=ring.link.name if ring else None,
        **facts,
    )


def placed(offer: Offer, gpus: int, used_bytes: float) -> dict[str, Any]:
    """What a training option and a serving one have in common."""
    gpu, each = offer.cluster.gpu, offer.per_node(gpus)
    return {
        "gpu_type": gpu.name,
        "region": offer.stock.region if offer.stock else None,
        "gpus": gpus,
        "nodes": gpus // each,
        "gpus_per_node": each,
        "availability": offer.availability(gpus),
        "fits": used_bytes <= gpu.usable_gib * GIB,
        "memory_gib_per_gpu": used_bytes / GIB,
        "usable_gib_per_gpu": gpu.usable_gib,
        "price_idr_per_gpu_hour": offer.price_idr,
    }


def start_seconds(sizes: Sizes, nodes: int) -> float:
    """Starting Python, and making or loading the weights."""
    return _START_SECONDS + 2 * sizes.parameters / _LOAD_BYTES_PER_S / nodes


def _bottleneck(shares: dict[str, float]) -> str:
    """Arithmetic is what is paid for, so it is named only when nothing else takes much."""
    overheads = {k: v for k, v in shares.items() if k not in ("compute", "memory_bandwidth")}
    worst = max(overheads, key=overheads.__getitem__)
    return worst if shares[worst] >= _NOTABLE_SHARE else max(shares, key=shares.__getitem__)


def _step_range(work: Work, gpu: Gpu, times: speed.Seconds) -> tuple[float, float]:
    """Traffic is far less sure than arithmetic, and what no fitted run resembles is less again."""
    sure = times.compute + times.memory_bandwidth
    unsure = sum(times) - sure
    is_plain = work.is_full and not (work.shape.experts or work.is_fp8)
    doubt = 3 if gpu.name == CPU else 1 if is_plain and gpu.name in _MEASURED_GPUS else 1.4
    return (0.85 * sure + 0.4 * unsure) / doubt, (1.2 * sure + 2.5 * unsure) * doubt


def _totals(
    work: Work,
    gpus: int,
    offer: Offer,
    training_seconds: float,
    spread: tuple[float, float],
    gpu_mtbf_hours: float | None,
) -> dict[str, Any]:
    nodes = gpus // offer.per_node(gpus)
    mtbf_seconds = (gpu_mtbf_hours or faults.GPU_MTBF_HOURS) * 3600 / gpus
    stall_seconds, write_seconds = faults.saving_seconds(12 * work.trained, gpus, nodes)
    interval_seconds = faults.best_interval_seconds(stall_seconds, write_seconds, mtbf_seconds)
    # The last save is waited for in full.
    saving_seconds = training_seconds / interval_seconds * stall_seconds + write_seconds
    count = (training_seconds + saving_seconds) / mtbf_seconds
    # Gardu refunds the work that a fault loses, but each new start is billed.
    paid_seconds = (
        training_seconds + saving_seconds + start_seconds(work, nodes) + count * _START_SECONDS
    )
    redone_seconds = count * min(interval_seconds, training_seconds) / 2
    lost_seconds = redone_seconds + count * faults.RESTART_SECONDS
    hours, gpu_hours = (paid_seconds + lost_seconds) / 3600, gpus * paid_seconds / 3600
    busy_hours = gpu_hours + gpus * redone_seconds / 3600
    totals = {
        "hours": hours,
        "hours_range": tuple(hours * factor for factor in spread),
        "gpu_hours": gpu_hours,
        "kwh": busy_hours * offer.cluster.gpu.watts * _POWER_SHARE / 1000,
        "faults": FaultOutlook(
            expected=count,
            lost_hours=lost_seconds / 3600,
            saving_hours=saving_seconds / 3600,
            checkpoint_interval_seconds=round(interval_seconds),
        ),
    }
    if offer.price_idr is None:
        return totals
    cost_idr = math.floor(gpu_hours * offer.price_idr)
    return totals | {
        "cost_idr": cost_idr,
        "cost_with_ppn_idr": offer.market.with_ppn(cost_idr),
        "cost_range_idr": tuple(round(cost_idr * factor) for factor in spread),
    }
