# gardu admin pool apply ec2.yaml --credential access_key_id=id.txt --credential secret_access_key=key.txt
name: aws-jakarta
provider: ec2
gpu_type: a10g
gpus_per_node: 4
region: jakarta
max_nodes: 8
idle_timeout: 10m
image: registry.example.com/gardu-job:1
ec2:
  image_id: ami-0123456789abcdef0 # With the driver, Docker and Python 3.11 or newer.
  instance_type: g5.12xlarge
  subnet_id: subnet-0123456789abcdef0
  security_group_ids: [sg-0123456789abcdef0]
  disk_gib: 500
  # Closes the metadata service to all but root. Jobs never run as root.
  setup: iptables -I OUTPUT -d 169.254.169.254 -m owner ! --uid-owner 0 -j REJECT
