"""On `PYTHONPATH`, it runs a script that is written for CUDA on the CPU, over gloo.

Megatron-Core names the device itself. Only where a tensor lives is changed, never a result.
"""

import atexit
import gc
import os

gc.set_threshold(200_000)
atexit.register(gc.freeze)


def _on_cpu(factory):
    def make(*arguments, **options):
        if str(options.get("device")).startswith("cuda"):
            options["device"] = "cpu"
        return factory(*arguments, **options)

    return make


if "LOCAL_RANK" in os.environ:  # A worker, not torchrun.
    os.environ["TORCH_COMPILE_DISABLE"] = "1"  # Its fused functions would each compile as C++.

    import torch
    import torch.distributed as dist

    for name in ("arange", "empty", "ones", "tensor", "zeros"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    torch.Tensor.cuda = lambda tensor, *_: tensor
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.set_device = lambda _: None
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.get_rng_state = lambda: torch.get_rng_state()
    torch.cuda.random.get_rng_state = lambda device: torch.get_rng_state()
    _join = dist.init_process_group
    dist.init_process_group = lambda _backend: _join("gloo")
