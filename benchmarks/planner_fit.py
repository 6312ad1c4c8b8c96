"""Fits `gardu.planner.constants` by robust least squares on the logarithm of each ratio."""

import math
import statistics

import numpy
from scipy.optimize import least_squares

from benchmarks import planner_runs as data
from gardu.planner import layouts, memory, speed, subjects
from gardu.planner.constants import FITTED
from gardu.planner.hardware import GIB
from gardu.planner.market import Market, offers_for
from gardu.planner.request import PlanRequest
from gardu.planner.search import TrainingSearch

OF_MEMORY, OF_SPEED = FITTED._fields[:3], FITTED._fields[3:]
# Many of the playbook's runs met a slow network, so only the faster ones count, and lightly.
PLAYBOOK_WEIGHT, LEAST_SHARE_OF_BEST = 0.25, 0.5


class Case:
    def __init__(self, run):
        request = PlanRequest.model_validate(run.request)
        space = TrainingSearch(request, subjects.resolve(request.model).shape).space
        self.run, self.work = run, space.work
        self.split = layouts.given(space, request.layout, request.gpus)
        self.cluster = offers_for(request, Market())[0].cluster_of(self.split.gpus)

    def memory_ratio(self, constants):
        used = memory.peak(self.work, self.split, self.cluster.gpu, constants)
        return sum(used) / GIB / self.run.memory_gib

    def speed_ratio(self, constants):
        tokens = self.split.global_batch * self.work.seq_len / self.split.gpus
        seconds = sum(speed.step(self.work, self.split, self.cluster, constants))
        return tokens / seconds / self.run.tokens_per_s_per_gpu


def solved(start, names, residuals):
    def constants(logs):
        return start._replace(**dict(zip(names, map(math.exp, logs), strict=True)))

    highest = [0 if name.endswith(("share", "overlap")) else math.inf for name in names]
    found = least_squares(
        lambda logs: residuals(constants(logs)),
        numpy.log([getattr(start, name) for name in names]),
        bounds=(-math.inf, highest),
        loss="soft_l1",
        f_scale=0.05,
    )
    return constants(found.x)


def fitted(playbook, others):
    fast = []
    for group in data.rivals([case.run for case in playbook]):
        best = max(playbook[place].run.tokens_per_s_per_gpu for place in group)
        cases = (playbook[place] for place in group)
        fast += [c for c in cases if c.run.tokens_per_s_per_gpu > LEAST_SHARE_OF_BEST * best]
    found = solved(FITTED, OF_MEMORY, lambda c: [math.log(x.memory_ratio(c)) for x in playbook])
    weighted = [(1, case) for case in others] + [(PLAYBOOK_WEIGHT, case) for case in fast]
    return solved(found, OF_SPEED, lambda c: [w * math.log(x.speed_ratio(c)) for w, x in weighted])


def main(folder):
    playbook, mpt, megatron = (
        [Case(run) for run in runs(folder)] for runs in (data.playbook, data.mpt, data.megatron)
    )
    for name, value in fitted(playbook, mpt + megatron)._asdict().items():
        print(f"{name} = {value:.3g}")
    print("Each model size, with the constants fitted to the other sizes:")
    memory_ratios, speed_ratios, shares = [], [], []
    for model in sorted({case.run.model for case in playbook}):
        constants = fitted([c for c in playbook if c.run.model != model], mpt + megatron)
        held = [case for case in playbook if case.run.model == model]
        memory_ratios += [case.memory_ratio(constants) for case in held]
        speeds = [c.speed_ratio(constants) * c.run.tokens_per_s_per_gpu for c in held]
        shares += data.shares_of_best([case.run for case in held], speeds)
    for model in sorted({case.run.model for case in mpt}):
        constants = fitted(playbook, [c for c in mpt if c.run.model != model] + megatron)
        speed_ratios += [case.speed_ratio(constants) for case in mpt if case.run.model == model]
    for name, ratios in ("memory", memory_ratios), ("MPT's tokens/s", speed_ratios):
        median, high = data.errors(ratios, [1] * len(ratios))
        print(f"  {name}: median error {median:.1%}, 90th percentile {high:.1%}")
    print(f"  the layout predicted fastest: median {statistics.median(shares):.1%} of the best")
