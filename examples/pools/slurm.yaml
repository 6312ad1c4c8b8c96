name: campus
provider: slurm
gpu_type: a100-80gb
gpus_per_node: 4
max_nodes: 8
shared_dir: /scratch/gardu
slurm:
  gardu: /opt/gardu/bin/gardu
  gres: gpu:a100
  options: [--partition=gpu, --account=gardu, --cpus-per-gpu=16, --mem-per-gpu=100G]
