"""Reports each step with its tokens a second and its model FLOPs utilisation (MFU)."""

import re
import time

import torch

from gardu.train._progress import report_progress
from gardu.train._recipes.ranks import Ranks

# Dense BF16, by the name that the driver gives. The first match counts.
_PEAK_TFLOPS = {
    r"\bGB200\b": 2500.0,
    r"\bB200\b": 2250.0,
    r"\bH100 PCIe\b": 756.0,
    r"\bH[12]00\b(?! NVL)": 989.0,
    r"\bA100\b": 312.0,
    r"\bL40S\b": 362.0,
    r"\bL4\b": 121.0,
    r"\bRTX 4090$": 165.15,
    r"\bMI300X\b": 1300.0,
}


def peak_tflops_of(device_name: str) -> float | None:
    matches = (peak for name, peak in _PEAK_TFLOPS.items() if re.search(name, device_name))
    return next(matches, None)


class Speedometer:
    """Make it just before the first step. `peak_tflops` is one GPU's, and overrides the table."""

    def __init__(self, ranks: Ranks, steps: int, peak_tflops: float | None = None) -> None:
        if peak_tflops is None and ranks.device.type == "cuda":
            peak_tflops = peak_tflops_of(torch.cuda.get_device_name(ranks.device))
        self._peak_flops = peak_tflops and peak_tflops * 1e12 * ranks.count
        self._ranks, self._steps = ranks, steps
        self.restart()

    def restart(self) -> None:
        """Leave the time since the last step, such as an evaluation's, out of the next one."""
        self._since = time.perf_counter()

    def report(self, step: int, *, tokens: int, flops: float, **figures: float) -> None:
        """`tokens` and `flops` are this step's, over all ranks. `figures` are such as `loss=`."""
        seconds = time.perf_counter() - self._since
        self._since += seconds
        tokens_per_s = tokens / seconds
        mfu = flops / seconds / self._peak_flops if self._peak_flops else None
        report_progress(step, **figures, tokens_per_s=tokens_per_s, mfu=mfu)
        parts = [f"step {step}/{self._steps}"]
        parts += [f"{name} {value:.8g}" for name, value in figures.items()]
        parts += [f"{tokens_per_s:.0f} tokens/s", *([f"MFU {mfu:.1%}"] if mfu is not None else [])]
        self._ranks.say("  ".join(parts))
