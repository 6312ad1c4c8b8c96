"""How long GPUs take to talk. Ranks are numbered tp first, then dp, then pp."""

import math
from typing import NamedTuple

from gardu.planner.constants import Constants
from gardu.planner.hardware import Cluster, Link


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
