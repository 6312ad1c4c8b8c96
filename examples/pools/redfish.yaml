# Copy examples/providers/redfish to the worker's /etc/gardu/providers.
# gardu admin pool apply redfish.yaml --credential BMC_USER=user.txt --credential BMC_PASSWORD=password.txt
name: rack-b
provider: command
gpu_type: h200
gpus_per_node: 8
idle_timeout: 1h
boot_timeout: 30m
command:
  program: redfish
  hosts: [gpu-11, gpu-12]
  timeout: 20m
  env:
    SYSTEM_URL: https://{node}-bmc.example.com/redfish/v1/Systems/1
    SSH_TARGET: root@{node}.example.com
