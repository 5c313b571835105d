"""A write buffer that empties itself soon, whatever Python is doing.

A Python thread could not promise that: a handler may keep the interpreter's lock for minutes, as a bad regular
expression does. So the buffer is a C `FILE`, and a POSIX timer has the C library call `fflush` on a thread of its own.
"""

import ctypes
import os
import signal
import time

#: The most that it holds, which is also the most that a virtio port takes in one write.
CAPACITY_BYTES = 32 * 1024
#: The longest that it holds anything.
DELAY_SECONDS = 0.01

_FULLY_BUFFERED = 0
_SIGEV_THREAD = 2
_SIGSET_BYTES = 128


class _SigEvent(ctypes.Structure):
    _fields_ = (
        ("argument", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("how", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("unused", ctypes.c_char * 40),
    )


class TimedBuffer:
    """One thread at a time may use it. Nothing else may write to its descriptor while its `size` is above 0."""

    def __init__(self, fd: int) -> None:
        """Raises `OSError` if the C library has no timer to give. What it takes lasts as long as the process."""
        #: No more than this is unwritten.
        self.size = 0
        # The timer fires no sooner than this. None while it is not set.
        self._due: float | None = None
        # A call through `PyDLL` keeps the interpreter's lock, so it lets no other handler begin.
        self._libc, self._blocking_libc = libc, _ = ctypes.PyDLL(None), ctypes.CDLL(None, use_errno=True)
        self._timers = libc if hasattr(libc, "timer_create") else ctypes.PyDLL("librt.so.1")  # Before glibc 2.34.
        libc.fdopen.restype = libc.malloc.restype = ctypes.c_void_p
        self._file, self._timer = ctypes.c_void_p(libc.fdopen(fd, b"w")), ctypes.c_void_p()
        memory = ctypes.c_void_p(libc.malloc(2 * CAPACITY_BYTES))  # With room to spare, so `fwrite` never writes.
        event = _SigEvent(self._file, 0, _SIGEV_THREAD, ctypes.cast(libc.fflush, ctypes.c_void_p))
        if (
            not (self._file and memory)
            or libc.setvbuf(self._file, memory, _FULLY_BUFFERED, 2 * CAPACITY_BYTES)
            or self._timers.timer_create(time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._timer))
        ):
            raise OSError("the C library gave no buffer or no timer")
        self._once_after_delay = (ctypes.c_long * 4)(0, 0, 0, round(DELAY_SECONDS * 1e9))
        self._never = (ctypes.c_long * 4)()
        self._all_signals, self._old_signals = b"\xff" * _SIGSET_BYTES, ctypes.create_string_buffer(_SIGSET_BYTES)
        os.register_at_fork(after_in_child=lambda: libc["__fpurge"](self._file))

    def write(self, data: bytes) -> None:
        """`data` must fit in `CAPACITY_BYTES`."""
        size = len(data)
        if self.size + size > CAPACITY_BYTES:
            self.flush()
        self._libc.fwrite(data, 1, size, self._file)
        self.size += size
        if self._due is None:
            self._due = time.monotonic() + DELAY_SECONDS
            self._timers.timer_settime(self._timer, 0, self._once_after_delay, None)
        elif time.monotonic() >= self._due:  # The timer may have fired without this.
            self.flush()

    def flush(self) -> None:
        # If a signal cut its write short, `fflush` would drop the rest.
        self._libc.pthread_sigmask(signal.SIG_BLOCK, self._all_signals, self._old_signals)
        try:
            failed = self._blocking_libc.fflush(self._file)
        finally:
            self._libc.pthread_sigmask(signal.SIG_SETMASK, self._old_signals, None)
        self._timers.timer_settime(self._timer, 0, self._never, None)
        self.size, self._due = 0, None
        if failed:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
