"""A box that never stops writing to its memory, and can say whether each page holds what it last wrote there."""

import mmap
import os
import random
import threading
import time

from boxwood import Box

PAGE = 4096
PATTERNS = 16
WRITES_IN_A_BURST = 20


class Scribbler(Box):
    """Most of its writes are the CPU's. One in each burst is the disk's, which QEMU makes on its behalf."""

    def on_start(self):
        self.patterns = [bytes(PAGE), *(os.urandom(PAGE) for _ in range(PATTERNS - 1))]
        with open("/root/patterns", "wb") as file:
            file.writelines(self.patterns)
        self.disk = os.open("/root/patterns", os.O_RDONLY | os.O_DIRECT)
        self.lock, self.pages, self.holds, self.writes = threading.Lock(), [], [], 0
        self.grow(2)
        threading.Thread(target=self.scribble_for_ever, daemon=True).start()

    def on_receive(self, message):
        """It grows by so many MiB, and says how many writes it has made and which pages are wrong."""
        with self.lock:
            self.grow(message)
            self.scribble(100)
            wrong = [n for n, page in enumerate(self.pages) if bytes(page) != self.patterns[self.holds[n]]]
            return self.writes, wrong

    def grow(self, mib):
        block = memoryview(mmap.mmap(-1, mib * 2**20)) if mib else b""
        for start in range(0, len(block), PAGE):
            self.pages.append(block[start : start + PAGE])
            self.holds.append(1 + start // PAGE % (PATTERNS - 1))
            self.pages[-1][:] = self.patterns[self.holds[-1]]

    def scribble_for_ever(self):
        while True:
            with self.lock:
                self.scribble(WRITES_IN_A_BURST)
            time.sleep(0.02)  # Each write by the disk leaves the guest, which is very slow on an emulated KVM host.

    def scribble(self, count):
        for _ in range(count):
            number, pattern = random.randrange(len(self.pages)), random.randrange(PATTERNS)
            if self.writes % WRITES_IN_A_BURST:
                self.pages[number][:] = self.patterns[pattern]
            else:
                os.preadv(self.disk, [self.pages[number]], pattern * PAGE)
            self.holds[number] = pattern
            self.writes += 1


def checked(box, grow_mib=0):
    """Gives its count of writes."""
    writes, wrong = box.ask(grow_mib, timeout=300)
    assert wrong == []
    return writes


def copy_in_every_way(box):
    """Each copy is of a machine that has been copied before, or is itself a copy. Gives the snapshots."""
    first, writes, second = box.snapshot(), checked(box), box.snapshot()
    assert box.restore(second)
    assert checked(box) >= writes + 100
    third, writes = box.snapshot(), checked(box)
    for fork in box.fork(2):
        assert checked(fork) >= writes + 100
        fork.stop()
    return first, second, third
