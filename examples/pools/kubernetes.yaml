# kubectl apply -f deploy/kubernetes-pool.yaml
# gardu admin pool apply kubernetes.yaml --credential token=token.txt
name: cluster
provider: kubernetes
gpu_type: h100
gpus_per_node: 8
max_nodes: 16
image: registry.example.com/gardu-job:1
kubernetes:
  url: https://kubernetes.example.com:6443
  cpus_per_gpu: 12
  memory_gib_per_gpu: 200
  node_selector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
  shared_claim: gardu-shared
