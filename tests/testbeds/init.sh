#!/usr/bin/env bash
# Process 1 of a testbed's namespaces: prepares them, says so, then reaps orphans.
set -euo pipefail

ip link set lo up
# A name that resolves without a name server.
hostname localhost
# Hides the sockets and locks of the machine's own daemons.
mount -t tmpfs -o mode=755 tmpfs /run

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

echo ready
while true; do sleep infinity || true; done
