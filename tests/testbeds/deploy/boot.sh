# Installs the units as docs/operators/deploy.md says, and becomes a systemd that starts only its journal.
cp -r /units/gardu-*.service* /etc/systemd/system/
install -m 600 -Dt /etc/gardu /units/*.env
install /units/gardu-admin /usr/sbin/

# The usual boot would set up the kernel, which is not this container's.
for target in sysinit basic; do
  rm -rf /etc/systemd/system/$target.target.wants /lib/systemd/system/$target.target.wants
done
printf '[Unit]\nWants=systemd-journald.service\n' >/etc/systemd/system/basic.target
printf '[Unit]\nDefaultDependencies=no\n' >/etc/systemd/system/sysinit.target
for hierarchy in $(findmnt --list --noheadings --types cgroup,cgroup2 --output TARGET); do
  mount -o remount,bind,rw "$hierarchy"
done
# bubblewrap may mount a /proc only if a whole one is in sight.
mkdir /run/proc
mount -t proc proc /run/proc
exec env container=docker /lib/systemd/systemd --unit=basic.target
