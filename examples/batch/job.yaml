name: monte-carlo
kind: batch
command: [python, simulate.py, 400000]
nodes: 2
max_runtime: 5m
