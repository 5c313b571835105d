#!/bin/busybox sh
# Process 1 of the emulated KVM host. /job sets $checkout, $caller and $qemu.
# Its arguments are the environment and the command.
# Ports 1 to 4 carry the command's output, its errors, its exit status, and a byte for each second that passes here.
set -e
/bin/busybox --install -s /bin
. /job
mount -t devtmpfs dev /dev
for module in /modules/*; do
    insmod "$module"
done

# Usage: mount_copy TAG FOLDER. What is written to the real host's files goes to the disk.
mount_copy() {
    mkdir -p "/9p/$1" "/disk/$1/upper" "/disk/$1/work" "$2"
    mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 "$1" "/9p/$1"
    mount -t overlay -o "lowerdir=/9p/$1,upperdir=/disk/$1/upper,workdir=/disk/$1/work" "$1" "$2"
}

mkdir /disk
mount -t ext4 -o noatime,noinit_itable /dev/vda /disk
mount_copy host /root
mount -t proc proc /root/proc
mount -t sysfs sys /root/sys
mount -t tmpfs -o mode=755 run /root/run
mount_copy home /root/run/host/home
mkdir -m 1777 /disk/tmp /root/run/host/tmp
mount --bind /disk/tmp /root/run/host/tmp
mkdir /dev/pts /dev/shm
mount -t devpts pts /dev/pts
mount -t tmpfs shm /dev/shm
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
mount --rbind /dev /root/dev
ip link set lo up
hostname localhost
echo 1 >/root/proc/sys/kernel/yama/ptrace_scope  # As on Ubuntu, a process may read only its descendants' memory.

# KVM as a distribution sets it up, and an ordinary user who may use it and can reach the caller's Python.
chroot /root /bin/sh -ec '
    export PATH=/usr/sbin:/usr/bin:/sbin:/bin
    groupadd --force --system kvm
    chgrp kvm /dev/kvm
    chmod 660 /dev/kvm
    useradd --no-log-init --groups kvm kvm-user
    chmod a+x "$(getent passwd "$0" | cut -d: -f6)"' "$caller"

# Moved over the initramfs, since a process under a plain chroot may not make a user namespace.
cp /bin/busybox /root/run/host/
# The emulated CPU can deliver an interrupt twice, until the guest next exits to KVM. Without paravirtual
# end-of-interrupt that comes almost at once. docs/kvm.md has more.
mkdir /root/run/host/bin
cat >/root/run/host/bin/qemu-system-x86_64 <<END
#!/bin/sh
exec '$qemu' "\$@" -global x86_64-cpu.kvm-pv-eoi=off
END
chmod 755 /root/run/host/bin/qemu-system-x86_64
exec switch_root /root /run/host/busybox sh -c '
    port() { exec cat >"$(echo /dev/vport*p"$1")"; }
    cd "$0"
    mkfifo -m 666 /run/host/1 /run/host/2
    port 1 </run/host/1 & output=$!
    port 2 </run/host/2 & errors=$!
    while /run/host/busybox sleep 1; do echo; done | port 4 &
    /usr/bin/env -i KVM_TEST_USER=kvm-user "$@" </dev/null >/run/host/1 2>/run/host/2
    status=$?
    # What the command left running would keep its output open.
    /run/host/busybox killall5 -9 -o "$output" -o "$errors"
    wait "$output" "$errors"
    echo "$status" | port 3
    /run/host/busybox poweroff -f' "$checkout" "$@"
