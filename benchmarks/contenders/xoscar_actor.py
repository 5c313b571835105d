"""A xoscar actor in a process of its own, on uvloop, which its pool recovers."""

import asyncio
import os
import time
from contextlib import suppress

import uvloop
import xoscar
from xoscar.backends.allocate_strategy import ProcessIndex

from contenders import method


class Echo(xoscar.Actor):
    def echo(self, message: str) -> str:
        return message

    def pid(self) -> int:
        return os.getpid()


def speed() -> method.Samples:
    return uvloop.run(_measure(kills=False))


def recovery() -> method.Samples:
    return uvloop.run(_measure(kills=True))


async def _measure(*, kills: bool) -> method.Samples:
    async with await xoscar.create_actor_pool("127.0.0.1", n_process=1, auto_recover="actor") as pool:
        actor = await xoscar.create_actor(Echo, address=pool.external_address, allocate_strategy=ProcessIndex(1))
        loop = asyncio.get_running_loop()

        def run(coroutine):
            return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

        async def one_call() -> float:  # Timed inside the loop, so that it pays for no hop between threads.
            began = time.perf_counter()
            await actor.echo(method.MESSAGE)
            return time.perf_counter() - began

        async def many(count: int) -> None:
            await asyncio.gather(*(actor.echo(method.MESSAGE) for _ in range(count)))

        async def pid_once_up() -> int:
            while True:
                with suppress(OSError, xoscar.errors.XoscarError):
                    return await actor.pid()
                await asyncio.sleep(0.005)

        def find_pid() -> int:
            return run(pid_once_up())

        if kills:
            memory = method.private_mib([await actor.pid()])
            return {"memory": [memory], "restart": await asyncio.to_thread(method.restarts, find_pid, find_pid)}
        return {
            "call": [await one_call() for _ in range(2 * method.CALLS)][method.CALLS :],
            "rate": await asyncio.to_thread(method.rates, lambda count: run(many(count))),
        }
