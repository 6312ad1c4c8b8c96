name: accelerate
command: accelerate launch train.py --out "$GARDU_OUTPUT_DIR"
nodes: 2
gpus_per_node: 2
requirements: ["accelerate>=1.10"]
max_runtime: 15m
