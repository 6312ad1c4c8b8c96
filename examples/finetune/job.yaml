# Teaches a small chat model the answers of a made-up parcel service.
name: finetune
nodes: 2
max_runtime: 30m
recipe:
  name: finetune
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: parcels.jsonl
  method: lora
  steps: 6
  global_batch: 4
  learning_rate: 1e-3
  eval_rows: 6
  merge: true
