"""Counts primes with one Ray actor on each of the cluster's processors."""

import math
import os
import time

import ray

LIMIT = 100_000


@ray.remote(num_cpus=1)
class Counter:
    def count(self, numbers):
        primes = sum(all(n % d for d in range(2, math.isqrt(n) + 1)) for n in numbers)
        return os.environ["NODE_RANK"], primes


ray.init()
while len(ray.nodes()) < int(os.environ["NNODES"]):
    time.sleep(0.1)
processors = int(sum(node["Resources"]["CPU"] for node in ray.nodes()))
counters = [Counter.remote() for _ in range(processors)]
shares = [range(2 + first, LIMIT, len(counters)) for first in range(len(counters))]
results = ray.get([one.count.remote(share) for one, share in zip(counters, shares, strict=True)])
nodes = sorted({node for node, _ in results})
print(f"{sum(primes for _, primes in results)} primes, counted on the nodes {' '.join(nodes)}")
