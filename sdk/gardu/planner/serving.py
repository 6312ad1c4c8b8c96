"""Memory, speed and price of a model behind an engine such as vLLM. Nothing here is fitted."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gardu.models import MemoryUse, PlanOption, ServingOutlook
from gardu.planner import speed, training
from gardu.planner.architecture import Layer
from gardu.planner.constants import FITTED
from gardu.planner.hardware import GIB, Cluster
from gardu.planner.market import Offer
from gardu.planner.speed import ring
from gardu.planner.work import FOUR_BIT_BYTES, Sizes

_WEIGHT_BYTES = {"bf16": 2, "fp8": 1, "int4": FOUR_BIT_BYTES}
_USUAL_CONCURRENCY = 64
_PREFILL_CHUNK_TOKENS = 8192
_BANDWIDTH_SHARE, _MATMUL_SHARE = 0.75, 0.75
_BLOCK_SECONDS = 4e-5  # A block's dozen small kernels, replayed from a CUDA graph.
_ENGINE_BYTES = 0.5 * GIB  # Those graphs, and the sampler.
_DOUBT = 1.6


class RequestBytes(NamedTuple):
    kv_cache: float
    recurrent_state: float


def _kept(layer_counts: Counter[Layer], context_tokens: float, tp: int) -> RequestBytes:
    return RequestBytes(
        sum(count * layer.kv_bytes(context_tokens, tp) for layer, count in layer_counts.items()),
        sum(count * layer.state_bytes / tp for layer, count in layer_counts.items()),
    )


class Traffic(NamedTuple):
    sizes: Sizes
    precision: str
    context_tokens: int
    output_tokens: int
    concurrency: int | None

    @property
    def kv_bytes_per_token(self) -> int:
        """Over the whole context, of which a layer with a window keeps only a part."""
        return round(self.request_bytes(1, 1).kv_cache / self.context_tokens)

    def request_bytes(self, tp: int, pp: int) -> RequestBytes:
        """What one request takes on a GPU of the stage that keeps the most."""
        stack, blocks = self.sizes.stack, math.ceil(self.sizes.layers / pp)
        stages = {stack[first : first + blocks] for first in range(0, len(stack), blocks)}
        return max((_kept(Counter(stage), self.context_tokens, tp) for stage in stages), key=sum)

    @property
    def weight_bytes(self) -> float:
        """Quantisers leave the embeddings alone."""
        sizes = self.sizes
        return sizes.layers * sizes.block * _WEIGHT_BYTES[self.precision] + 2 * sizes.embeddings


class Replicas(NamedTuple):
    dp: int
    tp: int
    pp: int


def splits(traffic: Traffic, gpus: int, per_node: int) -> Iterator[Replicas]:
    shape = traffic.sizes.shape
    for tp in range(1, min(gpus, max(per_node, 2)) + 1):
        is_even = shape.kv_head_count % tp == 0 or tp % shape.kv_head_count == 0
        if gpus % tp or shape.heads % tp or not is_even:
            continue
        for pp in range(1, min(gpus // tp, shape.layers) + 1):
            dp, rest = divmod(gpus // tp, pp)
            # A replica takes a part of one node, or whole nodes.
            is_tidy = per_node % (tp * pp) == 0 or tp * pp % per_node == 0
            if not rest and is_tidy and dp <= (traffic.concurrency or gpus):
                yield Replicas(dp, tp, pp)


def option(traffic: Traffic, split: Replicas, offer: Offer) -> PlanOption:
    sizes, gpus = traffic.sizes, math.prod(split)
    cluster, (dp, tp, pp) = offer.cluster_of(gpus), split
    blocks = math.ceil(sizes.layers / pp)
    embeddings = sizes.embeddings if pp == 1 else sizes.first_embeddings
    weights = (blocks * sizes.block * _WEIGHT_BYTES[traffic.precision] + 2 * embeddings) / tp
    request_bytes = traffic.request_bytes(tp, pp)
    widths = 4 * sizes.hidden + 3 * sizes.shape.ffn * sizes.experts_used / tp
    activations = 2 * min(_PREFILL_CHUNK_TOKENS, traffic.context_tokens) * widths
    spare_bytes = cluster.gpu.usable_gib * GIB - weights - activations - _ENGINE_BYTES
    most = max(0, math.floor(spare_bytes / sum(request_bytes)))
    each = math.ceil((traffic.concurrency or 0) / dp) or max(1, min(most, _USUAL_CONCURRENCY))
    used = {"weights": weights, "activations": activations, "buffers": _ENGINE_BYTES}
    used["kv_cache"] = each * request_bytes.kv_cache
    used["recurrent_state"] = each * request_bytes.recurrent_state

    # The stages work on different requests, so each sees its share of them.
    batch = max(each / pp, 1)
    prefill = prefill_seconds(traffic, cluster, tp)
    times = token_seconds(traffic, cluster, split, batch)
    times["prefill"] = batch * prefill / traffic.output_tokens
    seconds = sum(times.values())
    concurrency = traffic.concurrency or dp * each
    rate = concurrency / seconds
    price_idr = None
    if offer.price_idr is not None:
        price_idr = round(offer.price_idr * gpus / (rate * 3600) * 1e6)
    return PlanOption(
        **training.placed(offer, gpus, sum(used.values())),
        layout=split._asdict(),
        memory=MemoryUse(**{name: size / GIB for name, size in used.items()}),
        tokens_per_s_per_gpu=rate / gpus,
        tokens_per_s=rate,
        tokens_per_s_range=(rate / _DOUBT, rate * _DOUBT),
        time_shares={name: part / seconds for name, part in times.items()},
        bottleneck=max(times, key=times.__getitem__),
        serving=ServingOutlook(
            concurrency=concurrency,
            max_concurrency=dp * most,
            kv_cache_bytes_per_token=traffic.kv_bytes_per_token,
            tokens_per_s_per_request=1 / seconds,
            first_token_seconds=prefill + seconds,
            idr_per_million_tokens=price_idr,
            idr_per_million_tokens_with_ppn=price_idr and offer.market.with_ppn(price_idr),
        ),
    )


def prefill_seconds(traffic: Traffic, cluster: Cluster, tp: int) -> float:
    """One prompt, through every stage."""
    sizes, tokens = traffic.sizes, traffic.context_tokens - traffic.output_tokens
    matmuls = 2 * sizes.active_block * tokens / tp / _flops_per_s(traffic, cluster)
    pairs = tokens * sizes.attended_tokens(tokens)
    attention = sizes.query_width * pairs / tp / speed.attention_flops_per_s(cluster.gpu, FITTED)
    talking = 4 * ring(cluster, tp, 1, FITTED).seconds(2 * sizes.hidden * tokens)
    return sizes.layers * (matmuls + attention + talking)


def token_seconds(
    traffic: Traffic, cluster: Cluster, split: Replicas, batch: float
) -> dict[str, float]:
    """One more token for each of a batch of requests, by cause."""
    sizes, tp, experts = traffic.sizes, split.tp, traffic.sizes.shape.experts
    # An expert is read if any token of the batch goes to it.
    unread = experts * (1 - sizes.experts_used / experts) ** batch if experts else 0
    block_bytes = (sizes.block - unread * sizes.expert) * _WEIGHT_BYTES[traffic.precision]
    weight_bytes = (sizes.layers * block_bytes + 2 * sizes.embedding) / tp
    mean_tokens = traffic.context_tokens - traffic.output_tokens / 2
    cache_bytes = sum(_kept(sizes.layer_counts, mean_tokens, tp)) * batch
    bytes_per_s = cluster.gpu.memory_gb_per_s * 1e9 * _BANDWIDTH_SHARE * 2 / cluster.gpu.value_bytes
    matmuls = 2 * sizes.active_parameters * batch / tp / _flops_per_s(traffic, cluster)
    state_bytes = 2 * sizes.hidden * batch
    # Engines all-reduce so few bytes in one hop, and not around a ring.
    tensor, stages = ring(cluster, tp, 1, FITTED), ring(cluster, split.pp, tp, FITTED)
    return {
        "memory_bandwidth": (weight_bytes + cache_bytes) / bytes_per_s,
        "compute": max(0, matmuls - weight_bytes / bytes_per_s),
        "kernel_launches": sizes.layers * _BLOCK_SECONDS,
        "tensor_parallel": 4 * sizes.layers * tensor.seconds(state_bytes, calls=1 / tp),
        "pipeline": (split.pp - 1) * stages.seconds(state_bytes),
    }


def _flops_per_s(traffic: Traffic, cluster: Cluster) -> float:
    is_fp8 = traffic.precision == "fp8" and cluster.gpu.has_fp8
    return cluster.gpu.matmul_tflops * 1e12 * _MATMUL_SHARE * (2 if is_fp8 else 1)
