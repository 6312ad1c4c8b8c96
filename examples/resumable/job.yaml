name: resumable
command: torchrun train.py
nodes: 2
hang_timeout: 2m
retries: 1
max_runtime: 15m
