name: sentiment
kind: inference
command: python predict.py
nodes: 2
inputs: reviews/*.txt
max_runtime: 5m
