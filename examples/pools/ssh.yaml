# gardu admin pool apply ssh.yaml --credential private_key=~/.ssh/gardu
name: rack-a
provider: ssh
gpu_type: h100
gpus_per_node: 8
min_nodes: 2
image: registry.example.com/gardu-job:1
shared_dir: /mnt/shared
power_budget_watts: 10000
gpu_watts: 700
ssh:
  hosts:
    - name: gpu-01
      address: 192.0.2.11
      host_key: ssh-ed25519 AAAA-paste-its-own-key-here
    - name: gpu-02
      address: 192.0.2.12
      host_key: ssh-ed25519 AAAA-paste-its-own-key-here
