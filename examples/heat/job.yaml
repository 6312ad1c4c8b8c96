name: heat
kind: batch
command: torchrun simulate.py --out "$GARDU_OUTPUT_DIR"
nodes: 2
gpus_per_node: 2
max_runtime: 10m
