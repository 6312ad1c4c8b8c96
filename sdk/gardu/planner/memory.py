"""The peak that training allocates on its fullest GPU."""

from typing import NamedTuple

from gardu.planner.constants import FITTED, Constants
from gardu.planner.hardware import GIB, Gpu
from gardu.planner.work import Split, Work


class Bytes(NamedTuple):
    weights: float
    gradients: float
    optimizer: float
    activations: float
    logits: float
    buffers: float


def peak(work: Work, split: Split, gpu: Gpu, fit: Constants = FITTED) -> Bytes:
    """Under 1F1B the first stage holds the most micro-batches, and the last has the logits."""
    first, last = work.end_stages(split.pp)
    if split.pp == 1:
        return _of_stage(work, split, gpu, fit, first, work.embeddings, 1, has_logits=True)
    chunks = work.chunks(split)
    interleaved = (split.pp - 1) / chunks if chunks > 1 else 0
    in_flight = min(split.pp + interleaved, split.grad_accum)
    return max(
        _of_stage(work, split, gpu, fit, first, work.first_embeddings, in_flight, has_logits=False),
        _of_stage(work, split, gpu, fit, last, work.embedding, 1, has_logits=True),
        key=sum,
    )


def model_states(
    work: Work, split: Split, gpu: Gpu, trained: float, frozen_bytes: float
) -> tuple[float, float, float]:
    """The weights, gradients and optimizer state of one GPU, from those before dp shards them."""
    stage, shards = split.zero_stage, split.dp_shard
    weights = (2 * trained + frozen_bytes) / (shards if stage == 3 else 1)
    gradients = work.engine.gradient_bytes * trained / (shards if stage >= 2 else 1)
    optimizer = 12 * trained / shards
    if work.engine_name == "torch":
        # FSDP2's shard is the FP32 copy, and the BF16 weights are what it gathers from that.
        weights, optimizer = (4 * trained + frozen_bytes) / shards, 8 * trained / shards
        if stage < 3:  # It copies even a shard that is the whole.
            weights += 2 * trained + frozen_bytes
    if work.offload != "none" and not gpu.is_unified and gpu.value_bytes == 2:
        optimizer = 0
        if work.offload == "all":
            weights = 0 if stage == 3 else 2 * trained + frozen_bytes
        if work.offload == "all" or work.engine_name == "deepspeed":
            gradients *= stage < 2  # Sharded ones go where the optimizer is.
    return weights, gradients, optimizer


def _of_stage(
    work: Work,
    split: Split,
    gpu: Gpu,
    fit: Constants,
    blocks: int,
    embeddings: int,
    in_flight: float,
    *,
    has_logits: bool,
) -> Bytes:
    tp, tokens = split.tp, split.micro_batch * work.seq_len
    trained = (blocks * work.trained_block + embeddings * work.is_full) / tp
    frozen_bytes = (blocks * work.block * work.frozen_bytes + 2 * embeddings) / tp
    states = model_states(work, split, gpu, trained, frozen_bytes * (not work.is_full))

    kept = work.kept_values(tp)
    buffers = _gathered(work, split)
    if tp > 1:
        buffers += fit.tensor_parallel_gib * GIB * (gpu.value_bytes == 2)
        buffers += gpu.value_bytes * tokens * work.hidden
    is_nanotron = work.engine_name == "nanotron"
    if is_nanotron:
        kept *= fit.nanotron_activation_factor
    values = blocks * in_flight * kept
    if split.activation_checkpointing:
        inputs = work.hidden / (tp if work.engine.splits_sequence else 1)
        values = min(blocks * in_flight * inputs + kept, values)
    # A block's own gradients come and go on top.
    activations = (values + kept / 2) * tokens * gpu.value_bytes
    logits = work.engine.logit_bytes * tokens * work.vocab / tp * has_logits
    if is_nanotron:  # Its Adam is not fused, and needs room once the activations are gone.
        buffers += max(0, fit.nanotron_step_bytes * trained / split.dp_shard - activations - logits)
    return Bytes(*states, activations, logits, buffers)


def _gathered(work: Work, split: Split) -> float:
    """Whole copies of the blocks that are being worked on."""
    trained_unit = max(work.trained_block, work.embedding * work.is_full) / split.tp
    copies = work.block / split.tp * work.is_fp8
    if work.method == "qlora":  # One matrix is unpacked at a time.
        copies += 2 * min(work.quantised_block, work.hidden * work.shape.ffn) / split.tp
    if split.zero_stage == 3:
        block_bytes = work.block * (work.frozen_bytes or 2)
        copies += (max(block_bytes, 2 * work.embedding) + block_bytes) / split.tp
    if split.zero_stage >= 2 and split.dp_shard > 1:
        copies += work.engine.gradient_bytes * trained_unit
    return copies
