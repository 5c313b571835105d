"""Durable actors beside DBOS and plain SQLite, and how they scale with what is stored.

python benchmarks/durable.py [calls] [scale] [machines] [KEYS]

With no argument it runs all three parts, and "machines" with 300 keys. Every commit, a peer's too, is synced to disk.
"""

import itertools
import json
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import boxwood
from boxwood import Actor, Box, Child, Keyed, Supervisor

ASKS, ROUNDS, SENDERS, TELLS = 100, 9, 16, 150


class Counter(Actor):
    def on_start(self) -> None:
        self.count = self.last_checkpoint(int, default=0)

    def on_receive(self, amount: int) -> int:
        self.count += amount
        self.checkpoint(self.count)
        return self.count


class Sink(Actor):
    def on_receive(self, message: object) -> None:
        pass


class First(Actor):
    """It stays in its first message, so that the rest are still stored when the memory is read."""

    reached = threading.Event()

    def on_receive(self, message: object) -> None:
        self.reached.set()
        threading.Event().wait()


class Echo(Box):
    def on_receive(self, message: int) -> int:
        return message


class Diary(Box):
    def on_start(self) -> None:
        self.words: list[str] = []

    def on_receive(self, word: str) -> tuple[list[str], list[str]]:
        self.words.append(word)
        with open("/root/diary", "a+") as diary:
            print(word, file=diary)
            diary.seek(0)
            return self.words, diary.read().split()


def plain_sqlite(path: Path) -> sqlite3.Connection:
    connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
    connection.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; CREATE TABLE mail (payload BLOB)")
    return connection


def one_step_workflow(folder: Path):
    import sqlalchemy
    from dbos import DBOS

    engine = sqlalchemy.create_engine(f"sqlite:///{folder}/dbos.sqlite", connect_args={"check_same_thread": False})
    settings = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA busy_timeout = 30000"
    sqlalchemy.event.listen(engine, "connect", lambda connection, _: connection.executescript(settings))
    DBOS(
        config={
            "name": "bench",
            "system_database_url": str(engine.url),
            "system_database_engine": engine,
            "log_level": "ERROR",
        }
    )

    @DBOS.step()
    def step(amount: int) -> int:
        return amount

    @DBOS.workflow()
    def workflow(amount: int) -> int:
        return step(amount)

    DBOS.launch()
    return workflow, DBOS.destroy


def calls(folder: Path) -> list[bool]:
    from reporting import judge, show, timed

    children = [Child("counter", Counter, durable=True), Child("sink", Sink, durable=True)]
    children += [Child("durable", Echo, durable=True), Child("plain", Echo)]
    workflow, end_dbos = one_step_workflow(folder)
    with (
        boxwood.start(Supervisor("bench", children), state_dir=folder) as system,
        closing(plain_sqlite(folder / "plain")) as db,
    ):
        counter, sink, durable, plain = (system.ref(each.name) for each in children)
        keys, lock = map(str, itertools.count()), threading.Lock()

        def commit() -> None:
            with lock:  # Quicker than a connection for each thread, which would sleep when it found the file locked.
                db.execute("INSERT INTO mail VALUES (?)", [b"x"])

        def from_many(send) -> None:
            with ThreadPoolExecutor(SENDERS) as senders:
                list(senders.map(lambda _: [send() for _ in range(TELLS)], range(SENDERS)))

        def tell_and_handle() -> None:
            from_many(lambda: sink.tell(1))
            sink.ask(1)

        actions = {
            "a durable ask to a host actor, with a checkpoint": lambda: counter.ask(1),
            "the same with a key": lambda: counter.ask(1, key=next(keys)),
            "a one-step DBOS workflow": lambda: workflow(1),
            "a durable ask to a box": lambda: durable.ask(1),
            "a plain ask to a box": lambda: plain.ask(1),
            "one SQLite commit": commit,
        }
        rounds = [{what: [timed(act) for _ in range(ASKS)] for what, act in actions.items()} for _ in range(ROUNDS)]
        host, keyed, dbos, box, plain_box, one = (
            show(what, [t for each in rounds for t in each[what]]) for what in actions
        )
        turns = [(timed(tell_and_handle), timed(lambda: from_many(commit))) for _ in range(5)]
    end_dbos()
    told, committed = (SENDERS * TELLS / statistics.median(each) for each in zip(*turns, strict=True))
    print(f"from {SENDERS} senders, per second: {told:,.0f} tells stored and handled, {committed:,.0f} commits")
    return [
        judge("a durable ask / a DBOS workflow", host / dbos, 0.5),
        judge("the same with a key", keyed / dbos, 0.5),
        judge("durable tells per second / commits per second", told / committed, at_least=2),
        judge("a durable ask to a box / (a plain ask + a commit)", box / (plain_box + one), 1.5),
    ]


def stored_tree(kind: str) -> Supervisor:
    child = Keyed("k", Counter, durable=True) if kind == "keys" else Child("a", First, durable=True, mailbox_size=10**6)
    return Supervisor("bench", [child])


def fill(folder: Path, kind: str, count: int) -> None:
    """Straight into the store, since waking so many keys would take minutes."""
    from boxwood.supervisors.durable.records import Changes, Mail

    def write(database) -> None:
        for number in range(count):
            if kind == "keys":
                database.add_key(f"k/{number}")
                database.apply(f"k/{number}", Changes(checkpoint=b"\x07"))
            else:
                database.accept(Mail("a", None, "message", None, False, None, b"\xc4\x64" + bytes(100)))

    with boxwood.start(stored_tree(kind), state_dir=folder) as system:
        system._runtime.cell_factory.stored.committer.call(write, "try", sync=True).result()


def start_once(folder: str, kind: str) -> None:
    """In a process of its own, which ends without a stop."""
    import os

    import psutil

    boxwood.start(stored_tree("keys"), state_dir=tempfile.mkdtemp(dir=folder)).stop()  # Leaves imports out of the time.
    process = psutil.Process()
    began = time.perf_counter()
    system = boxwood.start(stored_tree(kind), state_dir=folder)
    if kind == "mail":
        First.reached.wait()
    figures = {"start": time.perf_counter() - began, "memory": process.memory_info().rss / 2**20}
    if kind == "keys":
        wakes = []
        for number in range(0, 1000, 20):
            began = time.perf_counter()
            assert system.ref(f"k/{number}").ask(0) == 7
            wakes.append(time.perf_counter() - began)
        figures["wake"] = statistics.median(wakes)
        system.stop()
    else:
        system._runtime.cell_factory.stored.in_hand.unmark(system._runtime.router.find("a").cell)
    print(json.dumps(figures), flush=True)
    os._exit(0)


def scale(folder: Path) -> list[bool]:
    from reporting import judge

    decisions = []
    for kind, few, limit in (("keys", 1_000, 1.5), ("mail", 10_000, 2)):
        folders = {count: folder / f"{kind}-{count}" for count in (few, 100_000)}
        runs = {count: [] for count in folders}
        for count, each in folders.items():
            fill(each, kind, count)
        for _, count in itertools.product(range(ROUNDS), folders):
            code = f"import durable; durable.start_once({str(folders[count])!r}, {kind!r})"
            runs[count].append(
                json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent))
            )
        for what in runs[few][0]:
            small, large = (statistics.median(run[what] for run in runs[count]) for count in folders)
            scale, unit = (1, "MiB") if what == "memory" else (1000, "ms")
            title = f"{kind}, {what}: {large * scale:.1f} {unit} / {small * scale:.1f} with {few:,}"
            decisions.append(judge(title, large / small, limit))
    return decisions


def machines(folder: Path, count: int) -> list[bool]:
    from reporting import judge, show, timed

    def disk_mib() -> float:
        return sum(each.stat().st_blocks for each in folder.rglob("*")) * 512 / 2**20

    children = [Keyed("plain", Diary, keep="machine"), Keyed("durable", Diary, keep="machine", durable=True)]
    with boxwood.start(Supervisor("times", children), state_dir=folder / "times") as system:
        times = {"to sleep": [], "to wake and answer": [], "to settle a message with its machine": []}
        system.ref("durable/1").ask("first", timeout=None)
        for turn in range(ROUNDS + 2):  # Two keys take turns, so that neither is still unpacked.
            key = str(turn % 2)
            times["to wake and answer"].append(
                timed(lambda key=key: system.ref(f"plain/{key}").ask("word", timeout=None))
            )
            times["to sleep"].append(timed(lambda key=key: system.keyed("plain").sleep(key)))
        for _ in range(ROUNDS + 2):
            times["to settle a message with its machine"].append(timed(lambda: system.ref("durable/1").ask("word")))
        for what, seconds in times.items():
            show(what, seconds[2:])
    tree, before = Supervisor("bench", [Keyed("k", Diary, keep="machine", max_active=20)]), disk_mib()
    remembered, began = 0, time.perf_counter()
    with boxwood.start(tree, state_dir=folder) as system, ThreadPoolExecutor(2) as visitors:
        list(visitors.map(lambda key: system.ref(f"k/{key}").ask(f"a{key}", timeout=None), range(count)))
        for key, reply in enumerate(
            visitors.map(lambda key: system.ref(f"k/{key}").ask(f"b{key}", timeout=None), range(count))
        ):
            remembered += reply == [[f"a{key}", f"b{key}"]] * 2
    print(f"{count} keys, each visited twice, took {time.perf_counter() - began:.0f} s")
    return [
        judge("keys that remember", remembered, at_least=count),
        judge("MiB of disk for each, the shared image included", (disk_mib() - before) / count, 3),
    ]


def main(words: list[str]) -> bool:
    from reporting import describe_host

    describe_host()
    count = next((int(word) for word in words if word.isdecimal()), 300)
    parts, decisions = {"calls": calls, "scale": scale, "machines": lambda folder: machines(folder, count)}, []
    for name in [word for word in words if not word.isdecimal()] or parts:
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:  # /tmp may be in memory, where a sync is free.
            decisions += parts[name](Path(folder))
        print()
    return all(decisions)


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1:]) else 1)
