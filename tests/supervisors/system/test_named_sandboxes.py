"""Sandboxes that are stored when their block ends."""

import asyncio
import os
import sqlite3
from contextlib import closing

import pytest

import boxwood
from boxwood import ActorCrashed, Snapshots, StartFailed

NAME = "../ada's ☕"


@pytest.mark.vm
def test_a_named_sandbox_goes_on_where_its_last_whole_block_ended(tmp_path):
    def opened():
        return boxwood.sandbox(name=NAME, state_dir=tmp_path)

    def fail_in_the_block():
        with opened() as box:
            box.exec("echo one > log; sleep 9999 >/dev/null 2>&1 & echo $! > pid")
            with pytest.raises(StartFailed, match=f"ada's ☕.* is in use by the process {os.getpid()}"), opened():
                pass
            raise KeyError

    async def add_a_line():
        async with opened() as box:
            assert (await box.aio.exec("kill -0 $(cat pid) && echo two >> log")).exit_code == 0

    with pytest.raises(KeyError):
        fail_in_the_block()
    asyncio.run(add_a_line())
    with opened() as box:
        assert box.read("log") == b"one\ntwo\n"
        with pytest.raises(ActorCrashed):
            box.exec("echo three >> log; sync; echo c > /proc/sysrq-trigger")
    (only,) = Snapshots(tmp_path)
    assert only.box == f"sandbox.{NAME}"
    with opened() as box:
        assert box.read("log") == b"one\ntwo\n"

    with closing(sqlite3.connect(tmp_path / "snapshots.sqlite3")) as database, database:
        (damaged,) = database.execute("UPDATE snapshots SET record = x'00' RETURNING id").fetchone()
    with pytest.raises(StartFailed, match=r"ada's ☕ cannot start.*is damaged"), opened():
        pass
    Snapshots(tmp_path).delete(damaged)
    with opened() as box:
        assert box.exec("cat log").exit_code == 1
        box.kill()


@pytest.mark.parametrize("name", ["", "a\nb", "x" * 201, 7])
def test_a_bad_name_is_refused_at_once(name):
    with pytest.raises((TypeError, ValueError), match="name"):
        boxwood.sandbox(name=name)
