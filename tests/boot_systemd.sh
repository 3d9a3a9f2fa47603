#!/bin/sh
# Becomes a system manager that starts only a journal, and whose changes end with it.
# test_systemd.py runs this as the first process of new namespaces.
set -eu
[ $$ = 1 ] || { echo "$0: not in a PID namespace of its own" >&2; exit 1; }

mount -t tmpfs -o mode=755 none /run
for folder in /etc /var /tmp; do
    layer=/run/layers$folder
    mkdir -p "$layer/upper" "$layer/work"
    chmod --reference="$folder" "$layer/upper"
    mount -t overlay -o "lowerdir=$folder,upperdir=$layer/upper,workdir=$layer/work" none "$folder"
done
mount --bind -o ro /proc/sys /proc/sys
mount -t sysfs -o ro none /sys
mount -t cgroup2 none /sys/fs/cgroup

mount -t tmpfs -o mode=755 none /dev
device() { mknod -m 666 "/dev/$1" c "$2" "$3"; }
device null 1 3
device zero 1 5
device random 1 8
device urandom 1 9

# Stand-ins for GPUs, with numbers reserved for experiments, so that no driver answers.
echo "Character devices:" >/run/devices
number=120
for name in nvidia-frontend nvidia-uvm drm kfd other; do
    device "fake-$name" $number 0
    echo "$number $name" >>/run/devices
    number=$((number + 1))
done
mount --bind /run/devices /proc/devices

for folder in /etc/systemd /etc/sysusers.d /etc/compiled /var/lib/compiled /var/cache/compiled; do
    [ ! -d $folder ] || mount -t tmpfs -o mode=755 none $folder
done
units=/etc/systemd/system
mkdir $units /run/no-generators
systemd-id128 new >/etc/machine-id
printf '[Journal]\nStorage=volatile\nReadKMsg=no\nAudit=no\n' >/etc/systemd/journald.conf
for target in sysinit basic sockets multi-user; do
    printf '[Unit]\nDefaultDependencies=no\n' >$units/$target.target
done
cat >$units/journal.service <<END
[Service]
Type=notify
ExecStart=/lib/systemd/systemd-journald
StandardOutput=null
END

exec env -i container=test SYSTEMD_UNIT_PATH=$units SYSTEMD_GENERATOR_PATH=/run/no-generators \
    /lib/systemd/systemd --system --unit=journal.service --log-target=journal --show-status=no
