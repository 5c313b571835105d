#!/bin/busybox sh
# The initramfs's /init: mounts the disk, moves the runtime beside it, and hands over to init.py.
set -e
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev
for module in /modules/*; do
    insmod "$module"
done
# A disk has partitions only if Boxwood's own Python is on it, as the second.
disk=/dev/vda
[ -b /dev/vda2 ] && disk=/dev/vda1
mount -t ext4 -o noatime $disk /root

# The runtime stays in memory, where wrecking the disk cannot reach it.
mount -t tmpfs -o mode=755 run /root/run
cp -a /runtime /root/run/boxwood
if [ -b /dev/vda2 ]; then
    mkdir /root/run/boxwood-python
    blockdev --setro /dev/vda2
    mount -t ext4 -o ro /dev/vda2 /root/run/boxwood-python
    ln -s /run/boxwood-python/bin/sh /root/run/boxwood/sh # The same BusyBox, where it takes no memory.
else
    cp /bin/busybox /root/run/boxwood/sh
fi
mount --move /dev /root/dev

# The runtime's folder is given here and not in PYTHONPATH, which commands would inherit.
# The kernel stops when process 1 ends, so a traceback must first have left the console.
start='import atexit, sys, termios; atexit.register(termios.tcdrain, 2); sys.path.insert(0, "/run/boxwood")'
exec switch_root /root "$(cat /python)" -I -u -X utf8 -c \
    "$start; from boxwood.guest.init import main; main()" boxwood.guest.init
