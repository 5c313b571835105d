#!/bin/busybox sh
# The initramfs's /init: mounts the disk, moves the runtime beside it, and hands over to init.py.
set -e
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev
for module in /modules/*; do
    insmod "$module"
done
mount -t ext4 -o noatime /dev/vda /root

# The runtime stays in memory, where wrecking the disk cannot reach it.
mount -t tmpfs -o mode=755 run /root/run
cp -a /runtime /root/run/boxwood
mount --move /dev /root/dev

exec switch_root /root /usr/bin/env -i HOME=/root LANG=C.UTF-8 USER=root \
    PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin PYTHONPATH=/run/boxwood \
    python3 -P -u -m boxwood.guest.init
