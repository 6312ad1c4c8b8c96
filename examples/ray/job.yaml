name: ray
kind: batch
launch: head
command: |
  # Without this file, Ray asks the clouds' metadata addresses where it runs.
  echo '{}' >~/ray_bootstrap_config.yaml
  ray get-auth-token --generate >/dev/null
  own_address=$(hostname --ip-address)
  options=(--num-cpus "$PYTHON_CPU_COUNT" --object-store-memory 200000000 --disable-usage-stats)
  ray start --head --node-ip-address "$own_address" --include-dashboard false "${options[@]}"
  export RAY_ADDRESS=$own_address:6379
  for host in $(tail -n +2 "$GARDU_HOSTFILE" | cut -d ' ' -f 1); do
    ssh "$host" 'mkdir -p ~/.ray && cat >~/.ray/auth_token' <~/.ray/auth_token
    ssh "$host" ray start --address "$RAY_ADDRESS" "${options[@]}"
  done
  python primes.py
nodes: 2
cpus: 1
memory: 2GiB
requirements: ["ray>=2.61"]
max_runtime: 10m
