name: pretrain
nodes: 2
gpus_per_node: 2
recipe:
  name: pretrain
  model: debug
  steps: 20
  seed: 1
  layout: {dp: 2, tp: 2, pp: 1, zero_stage: 3}
max_runtime: 15m
