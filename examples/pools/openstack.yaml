# Copy examples/providers/openstack to the worker's /etc/gardu/providers.
# gardu admin pool apply openstack.yaml --credential OS_APPLICATION_CREDENTIAL_SECRET=secret.txt
name: private-cloud
provider: command
gpu_type: l40s
gpus_per_node: 4
max_nodes: 6
command:
  program: openstack
  env:
    FLAVOR: gpu.l40s.4
    IMAGE: ubuntu-24.04-nvidia
    NETWORK: gpu-net
    OS_AUTH_URL: https://keystone.example.com/v3
    OS_AUTH_TYPE: v3applicationcredential
    OS_APPLICATION_CREDENTIAL_ID: 0123456789abcdef
