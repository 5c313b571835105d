import os
import threading

import psutil
import pytest
import zmq

from support.soak import Soak, keepers, qemus, soaking

pytestmark = pytest.mark.vm


def test_every_fault_in_turn_loses_no_message_and_leaves_nothing_behind():
    me = psutil.Process()
    zmq.Frame(b"", copy=False, track=True)  # Starts the thread and the sockets that pyzmq then keeps for good.
    threads, descriptors = set(threading.enumerate()), me.num_fds()
    with soaking(seed=1) as soak:
        for fault in soak.random.sample(Soak.FAULTS, len(Soak.FAULTS)):
            soak.inflict(fault)
            soak.await_answers()
        restarts = sum(status.restarts for status in soak.system.status().values())
        workspace = soak.system._runtime.cell_factory.backend.workspace.path
    assert soak.books.wrongs == []
    assert restarts >= 10
    assert min(soak.books.counts[what] for what in ("asks answered", "streams read", "handled")) > 50
    assert qemus() == keepers() == []
    assert not os.path.exists(workspace)
    for thread in set(threading.enumerate()) - threads:
        thread.join()
    assert me.num_fds() <= descriptors
