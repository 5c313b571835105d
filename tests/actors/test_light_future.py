"""`LightFuture` sets up `Future`'s private parts itself, so each way of using a future is tried on it."""

import asyncio
import concurrent.futures
import threading

import pytest

from boxwood.actors import futures
from boxwood.actors.light_future import LightFuture


def test_it_has_all_that_a_future_has():
    assert vars(LightFuture()).keys() == vars(concurrent.futures.Future()).keys()


@pytest.mark.parametrize("timeout", [-1, 0, 0.01])
def test_a_wait_that_times_out_leaves_nothing_behind(timeout):
    future = LightFuture()
    with pytest.raises(TimeoutError):
        future.result(timeout)
    assert (future._condition._sleepers, future.cancel(), future.cancelled()) == ((), True, True)


def test_every_kind_of_waiter_gets_the_result():
    async def awaited():
        return await asyncio.wrap_future(future)

    future = LightFuture()
    ways = [
        future.result,
        lambda: future.result(30),
        lambda: concurrent.futures.wait([future]).done.pop().result(),
        lambda: next(concurrent.futures.as_completed([future])).result(),
        lambda: asyncio.run(awaited()),
    ]
    waiting = [futures.in_background(way) for way in ways]
    while len(future._condition._sleepers) < 2 or len(future._waiters) < 2 or not future._done_callbacks:
        threading.Event().wait(0.001)
    future.set_result(7)
    assert [each.result(30) for each in waiting] == [7] * len(ways)
