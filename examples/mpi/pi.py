"""Integrates 4 / (1 + x²) from 0 to 1. Each rank adds up its own share of the strips."""

import os

from mpi4py import MPI

STRIPS = 100_000

world = MPI.COMM_WORLD
middles = ((strip + 0.5) / STRIPS for strip in range(world.rank, STRIPS, world.size))
pi = world.reduce(sum(4 / (1 + x * x) for x in middles) / STRIPS)
nodes = world.gather(os.environ["NODE_RANK"])
if world.rank == 0:
    print(f"pi is {pi:.9f}, from ranks on the nodes {' '.join(nodes)}")
