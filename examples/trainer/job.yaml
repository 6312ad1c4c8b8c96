name: trainer
command: torchrun train.py
nodes: 2
max_runtime: 15m
