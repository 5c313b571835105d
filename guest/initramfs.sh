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

# The runtime's folder is given here and not in PYTHONPATH, which commands would inherit.
exec switch_root /root "$(cat /python)" -I -u -X utf8 -c \
    'import sys; sys.path.insert(0, "/run/boxwood"); from boxwood.guest.init import main; main()' boxwood.guest.init
