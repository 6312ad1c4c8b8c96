# Each replica is two nodes of eight GPUs: tensor parallel inside a node, and a pipeline across.
name: llama-405b
model: weights:/Llama-3.1-405B-Instruct
gpu_type: h100
nodes: 2
gpus_per_node: 8
fp8: true
max_model_len: 32768
startup_timeout: 45m
