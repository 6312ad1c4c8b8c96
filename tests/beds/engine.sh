#!/usr/bin/env bash
# Process 1 of the namespaces that engine.py makes: prepares them, then runs Docker's daemons.
set -euo pipefail
folder=$1

ip link set lo up
# Hides the sockets and locks of any Docker that the machine runs.
mount -t tmpfs tmpfs /run

# Mounted anew, each hierarchy starts at this namespace's group, so containers stay below it.
hierarchies=$(findmnt --list --noheadings --types cgroup,cgroup2 --output TARGET,FSTYPE,FS-OPTIONS)
while read -r target type options; do
  umount "$target"
  mount -t "$type" -o "$options" "$type" "$target"
done <<<"$hierarchies"
# In version 2, a group that holds processes cannot pass controllers on.
if [[ -e /sys/fs/cgroup/cgroup.controllers ]]; then
  mkdir /sys/fs/cgroup/daemons
  echo $$ >/sys/fs/cgroup/daemons/cgroup.procs
fi

# dockerd tunes the kernel, and only the network's settings belong to a namespace.
mount --bind /proc/sys/net /proc/sys/net
mount --rbind -o ro /proc/sys /proc/sys

# Containers get a name server that is never there, in place of the machine's.
cat >"$folder/daemon.json" <<JSON
{
  "containerd": "/run/containerd/containerd.sock",
  "data-root": "$folder/docker",
  "deprecated-key-path": "$folder/key.json",
  "dns": ["127.0.0.1"],
  "hosts": ["unix://$folder/docker.sock"]
}
JSON
# Both plugins would write outside the folder.
cat >"$folder/containerd.toml" <<TOML
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.grpc.v1.cri"]
TOML

containerd --config "$folder/containerd.toml" --root "$folder/containerd" &
until [[ -S /run/containerd/containerd.sock ]]; do
  kill -0 $!
  sleep 0.1
done
dockerd --config-file "$folder/daemon.json" &
wait -n
