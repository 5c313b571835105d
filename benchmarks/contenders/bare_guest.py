"""Process 1 of a bare VM: says that it has booted, then echoes a virtio port."""

import ctypes
import glob
import os
import time


def main() -> None:
    ctypes.CDLL(None).mount(b"sysfs", b"/sys", b"sysfs", 0, None)
    ports = {}
    while len(ports) < 3:
        time.sleep(0.01)
        for label in glob.glob("/sys/class/virtio-ports/*/name"):
            with open(label) as file:
                ports[file.read().strip()] = "/dev/" + label.split("/")[-2]
    control, echo = os.open(ports["control"], os.O_RDWR), os.open(ports["bulk"], os.O_RDWR)
    with open("/run/boxwood/booted", "rb") as booted:
        os.sync()
        os.write(control, booted.read())
    while True:
        os.write(echo, os.read(echo, 4096))
