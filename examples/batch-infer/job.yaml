# Embeds made-up product reviews. For answers instead, name a chat model and leave out `task`.
name: batch-infer
kind: batch
nodes: 2
max_runtime: 30m
recipe:
  name: batch-infer
  task: embed
  model: sentence-transformers/all-MiniLM-L6-v2
  data: reviews.csv
  batch_size: 4
