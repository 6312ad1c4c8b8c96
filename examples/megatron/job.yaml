name: megatron
# Neighbouring ranks share a layer, so the tensor traffic stays inside a node.
command: torchrun train.py --tp 2 --pp 2 --out "$GARDU_OUTPUT_DIR"
nodes: 2
gpus_per_node: 2
env:
  CUDA_DEVICE_MAX_CONNECTIONS: 1
requirements: ["megatron-core>=0.16.1,<0.17"]
max_runtime: 15m
