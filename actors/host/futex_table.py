"""Keeps waking a thread cheap when thousands of others are asleep.

Recent Linux kernels size each process's table of waiting threads by the number of CPUs: 16 slots
on two cores. With 5,000 actors, every wake-up then walks a list of 300.
"""

import ctypes
import functools
import threading

_PR_FUTEX_HASH, _SET_SLOTS, _GET_SLOTS = 78, 1, 2
_MANY_THREADS = 256
_SLOTS = 8192


def fit() -> None:
    if threading.active_count() > _MANY_THREADS:
        _enlarge()


@functools.cache
def _enlarge() -> None:
    prctl = ctypes.CDLL(None).prctl
    if 0 < prctl(_PR_FUTEX_HASH, _GET_SLOTS, 0, 0, 0) < _SLOTS:  # Other kernels have one large table for all.
        prctl(_PR_FUTEX_HASH, _SET_SLOTS, _SLOTS, 0, 0)
