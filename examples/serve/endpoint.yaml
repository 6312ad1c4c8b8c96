# A chat model that costs nothing while nobody uses it.
name: chat
model: HuggingFaceTB/SmolLM2-135M-Instruct
min_replicas: 0
max_replicas: 2
scale_down_delay: 10m
