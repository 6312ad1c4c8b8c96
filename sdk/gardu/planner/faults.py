"""What faults and checkpoints cost a long run."""

import math

# Llama 3's training: 419 unplanned stops in 54 days, on 16,384 GPUs.
GPU_MTBF_HOURS = 16384 * 54 * 24 / 419
RESTART_SECONDS = 300  # To notice, find another node, and load the checkpoint.
# Half the default cap on a refund, so that one covers all the work that a fault can lose.
_LONGEST_SECONDS = 1800


def best_interval_seconds(stall_seconds: float, write_seconds: float, mtbf_seconds: float) -> float:
    """Young's interval, at which saving costs as much time as faults are expected to lose."""
    interval_seconds = min(math.sqrt(2 * stall_seconds * mtbf_seconds), _LONGEST_SECONDS)
    return max(interval_seconds, 2 * write_seconds)


def saving_seconds(checkpoint_bytes: float, gpus: int, nodes: int) -> tuple[float, float]:
    """Training stalls while each GPU's part goes to its host, and goes on while that is written."""
    return 1 + checkpoint_bytes / gpus / 10e9, checkpoint_bytes / min(nodes * 1e9, 100e9)
