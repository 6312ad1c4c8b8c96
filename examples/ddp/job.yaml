name: ddp
command: torchrun train.py --steps 200
nodes: 2
gpus_per_node: 1
env:
  LR: 0.05
max_runtime: 10m
max_cost_idr: Rp50.000
