name: ray
kind: batch
launch: head
command: |
  ray start --head --port "$MASTER_PORT" --num-cpus "$PET_NPROC_PER_NODE" --include-dashboard false
  export RAY_ADDRESS=$MASTER_ADDR:$MASTER_PORT
  for host in $(tail -n +2 "$GARDU_HOSTFILE" | cut -d ' ' -f 1); do
    ssh "$host" ray start --address "$RAY_ADDRESS" --num-cpus "$PET_NPROC_PER_NODE"
  done
  python primes.py
nodes: 2
requirements: [ray]
max_runtime: 10m
