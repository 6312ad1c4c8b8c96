name: accelerate
# Keep --multi_gpu on `cpu` slots too: without it, each node starts one process that trains alone.
command: >-
  accelerate launch --multi_gpu
  --num_machines $NNODES --machine_rank $NODE_RANK
  --main_process_ip $MASTER_ADDR --main_process_port $MASTER_PORT
  --num_processes $((NNODES * PET_NPROC_PER_NODE))
  --mixed_precision no --dynamo_backend no
  train.py --out "$GARDU_OUTPUT_DIR"
nodes: 2
gpus_per_node: 2
requirements: ["accelerate>=1.10"]
max_runtime: 15m
