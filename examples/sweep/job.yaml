name: learning-rate
command: python fit.py
max_runtime: 5m
sweep:
  grid:
    LR: [0.01, 0.1]
    STEPS: [10, 100]
  max_concurrent: 2
