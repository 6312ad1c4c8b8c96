name: deepspeed-launcher
launch: head
command: deepspeed train.py --deepspeed_config zero.json --out "$GARDU_OUTPUT_DIR"
nodes: 2
env:
  PYTHONWARNINGS: ignore::FutureWarning # Or torch warns of a renamed collective at every step.
requirements: ["deepspeed>=0.20"]
max_runtime: 15m
