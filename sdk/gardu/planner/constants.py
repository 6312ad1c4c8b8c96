"""All that is fitted to measured runs, by `python -m benchmarks.planner --fit`."""

from typing import NamedTuple


class Constants(NamedTuple):
    # Memory.
    nanotron_activation_factor: float = 1.24  # Over what a block's tensors add up to.
    nanotron_step_bytes: float = 4.99  # For each parameter of a shard, during Adam's step.
    tensor_parallel_gib: float = 0.391  # Workspace, beside the inputs that are gathered whole.

    # One GPU.
    attention_share: float = 0.325  # Of the peak, on Ampere and Ada.
    outrun_attention_share: float = 0.172  # On Hopper and later.
    activation_passes: float = 14.1  # Times that each kept byte crosses the memory bus.
    launch_seconds: float = 0.0039  # The host's work for one block, forward and back.
    megatron_fused_share: float = 0.733  # Of those crossings and launches, that its kernels leave.
    fp8_passes: float = 0.583  # More crossings, to scale and cast.

    # Many GPUs.
    link_share: float = 0.476  # Of the bandwidth inside a node, that a collective reaches.
    network_share: float = 0.47  # And between nodes.
    hop_seconds: float = 1.1e-05  # From one rank of a ring to the next.
    overlap: float = 0.67  # The share of data-parallel traffic that can hide behind computing.


FITTED = Constants()
