"""The planner against measured runs, and the time of its largest search.

`python -m benchmarks.planner [--fit] [FOLDER]`, where the folder holds the published runs.
`--fit` prints the constants afresh, and needs SciPy.
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import planner_runs as data
from gardu.planner import memory, plans
from gardu.planner.hardware import GPUS
from gardu.planner.request import PlanRequest
from gardu.planner.work import Split, Work
from gardu.spec.recipes.shapes import KNOWN

# As their makers publish them.
PARAMETERS = {
    "llama-2-7b": 6.74e9,
    "llama-3.2-1b": 1.236e9,
    "llama-3.2-3b": 3.21e9,
    "llama-3.1-8b": 8.03e9,
    "llama-3.1-70b": 70.6e9,
    "llama-3.1-405b": 406e9,
    "mistral-7b": 7.25e9,
    "mixtral-8x7b": 46.7e9,
    "mixtral-8x22b": 141e9,
    "qwen2.5-0.5b": 0.494e9,
    "qwen2.5-1.5b": 1.54e9,
    "qwen2.5-3b": 3.09e9,
    "qwen2.5-7b": 7.62e9,
    "qwen2.5-14b": 14.8e9,
    "qwen2.5-32b": 32.8e9,
    "qwen2.5-72b": 72.7e9,
    "qwen3-0.6b": 0.596e9,
    "qwen3-1.7b": 1.72e9,
    "qwen3-4b": 4.02e9,
    "qwen3-8b": 8.19e9,
    "qwen3-14b": 14.8e9,
    "qwen3-32b": 32.8e9,
    "qwen3-30b-a3b": 30.5e9,
    "qwen3-235b-a22b": 235e9,
}
SEARCHES = {
    "on 16,384 GPUs": {"gpus": 16384},
    "on every count up to 16,384": {},
}


def zero_errors(folder):
    """The table has three digits, and as few as one for its smallest figures."""
    work, found = Work(KNOWN["debug"], 1, "deepspeed"), []
    for row in data.published(folder)["zero_memory"]["rows"]:
        for stage in (1, 2, 3):
            split = Split(row["dp"], 1, 1, stage, row["dp"], 1, 1, False)
            size_gb = sum(memory.model_states(work, split, GPUS["h100"], row["params"], 0)) / 1e9
            found.append(abs(round(size_gb, 2) / row[f"stage{stage}_gb"] - 1))
    return found


def parameter_errors():
    return [abs(KNOWN[name].parameters / count - 1) for name, count in PARAMETERS.items()]


def accuracy(folder):
    for source in data.playbook, data.mpt, data.megatron, data.torchtitan, data.torchtune:
        runs = source(folder)
        options = [run.option() for run in runs]
        speeds = [option.tokens_per_s_per_gpu for option in options]
        median, high = data.errors(speeds, [run.tokens_per_s_per_gpu for run in runs])
        inside = statistics.mean(
            o.tokens_per_s_range[0] <= run.tokens_per_s_per_gpu * o.gpus <= o.tokens_per_s_range[1]
            for run, o in zip(runs, options, strict=True)
        )
        print(f"{source.__name__}, {len(runs)} runs, {sum(o.fits for o in options)} said to fit")
        print(f"  tokens/s: median error {median:.1%}, p90 {high:.1%}; {inside:.0%} in the range")
        if runs[0].memory_gib:
            sizes = [option.memory_gib_per_gpu for option in options]
            median, high = data.errors(sizes, [run.memory_gib for run in runs])
            print(f"  memory: median error {median:.1%}, p90 {high:.1%}")
        if source is data.playbook:
            shares = data.shares_of_best(runs, speeds)
            spread = (
                f"worst {min(shares):.0%}, {sum(s >= 0.9 for s in shares)} of {len(shares)} at 90%"
            )
            print(
                f"  predicted fastest: median {statistics.median(shares):.1%} of the best; {spread}"
            )
    print(f"ZeRO's table: worst error {max(zero_errors(folder)):.2%}")


def timed_ms(call):
    def timed():
        began = time.perf_counter()
        call()
        return (time.perf_counter() - began) * 1000

    return statistics.median(timed() for _ in range(5))


def main():
    given = [argument for argument in sys.argv[1:] if argument != "--fit"]
    folder = Path(given[0]) if given else data.DATA
    if not folder.is_dir():
        print(f"There are no measured runs in {folder}, so accuracy is left out.")
    elif "--fit" in sys.argv:
        from benchmarks import planner_fit

        planner_fit.main(folder)
        return
    else:
        accuracy(folder)
    print(f"{len(PARAMETERS)} parameter counts: worst error {max(parameter_errors()):.2%}")
    for name, more in SEARCHES.items():
        asked = {"model": "llama-3.1-405b", "tokens": "15T", "gpu_type": "h100"} | more
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in asked.items()]
        command = [sys.executable, "-m", "gardu", "plan", "--offline", "--json", *flags]
        search_ms = timed_ms(lambda asked=asked: plans.plan(PlanRequest(**asked)))
        whole_ms = timed_ms(lambda c=command: subprocess.run(c, check=True, capture_output=True))
        print(f"405B {name}: {search_ms:.0f} ms, or {whole_ms:.0f} ms as a command (target 1000)")


if __name__ == "__main__":
    main()
