"""Where the time of one training step goes. Ranks are numbered tp first, then dp, then pp."""

import math
from typing import NamedTuple

from gardu.planner.constants import FITTED, Constants
from gardu.planner.hardware import Cluster, Gpu, Link
from gardu.planner.work import Split, Work

_ADAM_TRAFFIC_BYTES = 40  # Read and written for each parameter, with clipping and casting.
_HOST_BYTES_PER_S = 10e9  # What one rank gets of PCIe, or of the host's own memory.


class Ring(NamedTuple):
    link: Link
    seconds_per_byte: float
    fixed_seconds: float

    def seconds(self, size_bytes: float, calls: float = 1) -> float:
        """An all-gather or a reduce-scatter of so much in all. An all-reduce is one of each."""
        return size_bytes * self.seconds_per_byte + calls * self.fixed_seconds


def ring(cluster: Cluster, members: int, stride: int, fit: Constants) -> Ring:
    """Among ranks `stride` apart. All the rings that leave a node share its network."""
    link, per_node = cluster.gpu.link, cluster.gpus_per_node
    if members == 1:
        return Ring(link, 0, 0)
    gb_per_s = link.gb_per_s * fit.link_share
    latency_seconds = link.latency_seconds * min(members - 1, per_node)
    if per_node % (span := members * stride):
        # Four ranks fit a node of six, but the next four do not, and the slowest ring decides.
        neighbours = max(math.gcd(span, per_node) // stride, 1)
        between = cluster.network.gb_per_s * fit.network_share * neighbours / per_node
        if neighbours == 1 or between < gb_per_s:
            link, gb_per_s = cluster.network, between
        latency_seconds += (fit.hop_seconds + cluster.network.latency_seconds) * members
    share = (members - 1) / members
    return Ring(link, share / gb_per_s / 1e9, latency_seconds)


class Seconds(NamedTuple):
    """Traffic counts only as far as computing does not hide it."""

    compute: float
    memory_bandwidth: float
    kernel_launches: float
    tensor_parallel: float
    data_parallel: float
    pipeline: float
    offload: float


class Rings(NamedTuple):
    tensor: Ring
    shards: Ring
    replicas: Ring
    stages: Ring


def rings_of(split: Split, cluster: Cluster, fit: Constants = FITTED) -> Rings:
    tp, shards = split.tp, split.dp_shard
    return Rings(
        ring(cluster, tp, 1, fit),
        ring(cluster, shards, tp, fit),
        ring(cluster, split.dp // shards, tp * shards, fit),
        ring(cluster, split.pp, tp * split.dp, fit),
    )


def step(work: Work, split: Split, cluster: Cluster, fit: Constants = FITTED) -> Seconds:
    gpu, rings = cluster.gpu, rings_of(split, cluster, fit)
    tp, pp, passes = split.tp, split.pp, split.grad_accum
    tokens = split.micro_batch * work.seq_len
    forwards = 2 if split.activation_checkpointing else 1
    compute, traffic = _block(work, split, gpu, fit, forwards)
    launch = fit.launch_seconds * _unfused(work, fit) * (forwards + 2) / 3
    waiting = (launch**3 + (compute + traffic) ** 3) ** (1 / 3) - compute - traffic
    # Two all-reduces each way.
    state_bytes = gpu.value_bytes * tokens * work.hidden
    talking = 4 * (forwards + 1) * rings.tensor.seconds(state_bytes) * work.engine.exposed_tp
    block = compute + traffic + waiting + talking
    head_compute, head_traffic = _head(work, split, gpu, fit)

    first, last = work.end_stages(pp)
    blocks = work.layers / pp
    mean_stage = blocks * block + (head_compute + head_traffic) / pp
    slowest_stage = max(first * block, last * block + head_compute + head_traffic)
    chunks = work.chunks(split)
    sending = 2 * chunks * rings.stages.seconds(state_bytes / tp)
    bubble = (pp - 1) * (mean_stage + sending) / chunks
    pipeline = passes * (slowest_stage - mean_stage + sending) + bubble if pp > 1 else 0

    embeddings = work.embeddings if pp == 1 else work.embedding
    trained = (first * work.trained_block + embeddings * work.is_full) / tp
    frozen_bytes = 0 if work.is_full else (first * work.block * work.frozen_bytes) / tp
    data = _data_parallel(work, split, rings, fit, trained, frozen_bytes, first + 1, mean_stage)
    update_bytes = _ADAM_TRAFFIC_BYTES * trained / split.dp_shard
    host_bytes = update_bytes * (work.offload != "none")
    if work.offload == "all":
        host_bytes += passes * (12 * trained + 2 * frozen_bytes) / split.dp_shard
    return Seconds(
        passes * (blocks * compute + head_compute / pp),
        passes * (blocks * traffic + head_traffic / pp) + update_bytes / gpu.memory_gb_per_s / 1e9,
        passes * blocks * waiting,
        passes * blocks * talking,
        data,
        pipeline,
        host_bytes / _HOST_BYTES_PER_S,
    )


def _unfused(work: Work, fit: Constants) -> float:
    return fit.megatron_fused_share if work.engine_name == "megatron" else 1


def attention_flops_per_s(gpu: Gpu, fit: Constants) -> float:
    share = fit.outrun_attention_share if gpu.outruns_attention else fit.attention_share
    return gpu.peak_tflops * 1e12 * share


def _block(
    work: Work, split: Split, gpu: Gpu, fit: Constants, forwards: int
) -> tuple[float, float]:
    """One micro-batch's seconds of arithmetic and of moving memory."""
    tp, tokens = split.tp, split.micro_batch * work.seq_len
    rate = gpu.matmul_tflops * 1e12 * (2 if work.is_fp8 else 1)
    # A frozen weight needs no gradient of its own.
    products = forwards + 1 + work.is_full
    matmuls = 2 * products * work.active_block * tokens / tp / rate
    # The causal mask halves it, and FlashAttention's backward pass costs 2.5 forward ones.
    attention_flops = 2 * (forwards + 2.5) * work.attention_tokens * work.query_width * tokens / tp
    crossings = fit.activation_passes * _unfused(work, fit) + fit.fp8_passes * work.is_fp8
    moved = crossings * (forwards + 2) / 3 * gpu.value_bytes * work.kept_values(tp) * tokens
    # Gradients are added up, and 4-bit weights unpacked, for each micro-batch however small.
    moved += (2 + 2 * work.engine.gradient_bytes) * work.trained_block / tp
    moved += (forwards + 1) * 4.5 * work.quantised_block / tp
    compute = (
        matmuls + attention_flops / attention_flops_per_s(gpu, fit) / work.engine.attention_speed
    )
    return compute, moved / gpu.memory_gb_per_s / 1e9


def _head(work: Work, split: Split, gpu: Gpu, fit: Constants) -> tuple[float, float]:
    tokens, width = split.micro_batch * work.seq_len, work.vocab / split.tp
    flops = 2 * (2 + work.is_full) * work.hidden * width * tokens
    logit_bytes = 4 if work.engine_name == "nanotron" else 2
    moved = fit.activation_passes * _unfused(work, fit) * logit_bytes * width * tokens
    return flops / gpu.matmul_tflops / 1e12, moved / gpu.memory_gb_per_s / 1e9


def _data_parallel(
    work: Work,
    split: Split,
    rings: Rings,
    fit: Constants,
    trained: float,
    frozen_bytes: float,
    units: int,
    pass_seconds: float,
) -> float:
    if split.dp == 1:
        return 0
    stage, gradient_bytes = split.zero_stage, work.engine.sent_bytes * trained
    gather = rings.shards.seconds(2 * trained + frozen_bytes, units)
    scatter = rings.shards.seconds(gradient_bytes, units)
    copies = 2 * rings.replicas.seconds(gradient_bytes / split.dp_shard, units)
    each_pass = {2: scatter + copies, 3: 2 * gather + scatter + copies}.get(stage, 0)
    once = {0: copies, 1: gather + scatter + copies, 2: gather}.get(stage, 0)

    # Nanotron reduces gradients during the backward pass only at stage 0.
    overlap = 0 if work.engine_name == "nanotron" and stage else fit.overlap

    def exposed(seconds: float) -> float:
        return seconds - overlap * min(seconds, pass_seconds)

    return exposed(each_pass + once) + (split.grad_accum - 1) * exposed(each_pass)
