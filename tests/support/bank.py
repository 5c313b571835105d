"""A bank of durable actors, and a client that uses it while the program and its boxes are killed at random.

    PYTHONPATH=tests python -m support.bank checkpoint 500
    PYTHONPATH=tests python -m support.bank machine 100

Each transfer hops through several accounts by tells. The client sends each request until it hears that it was accepted.
"""

import argparse
import itertools
import json
import logging
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import boxwood
from boxwood import Actor, Box, BoxwoodError, Child, Keyed, Message, Supervisor

OPENING_BALANCE = 1_000_000
ACCOUNTS = {
    "checkpoint": ["host", "box", "hosts/1", "hosts/2", "hosts/3", "boxes/1", "boxes/2"],
    "machine": ["machines/1", "machines/2", "machines/3"],
}


class Transfer(Message):
    id: int
    #: What the recipient gains. It then passes `amount` to the first of `onward`.
    credit: int
    amount: int
    onward: list[str]
    #: Each sender numbers what it sends to each recipient.
    number: int


class Books(Message):
    balance: int
    transfers: list[int]
    sent: dict[str, int]
    received: dict[str, int]
    disorder: list[str]


class Account:
    def on_start(self):
        self.books = self.last_checkpoint(Books) or Books(OPENING_BALANCE, [], {}, {}, [])

    def on_receive(self, transfer: Transfer | None):
        books, sender = self.books, self.sender or "client"
        if transfer is None:
            return books
        if transfer.number != books.received.get(sender, 0):
            books.disorder.append(f"{self.name} got number {transfer.number} from {sender} after {books.received}")
        books.received[sender] = transfer.number + 1
        books.transfers.append(transfer.id)
        books.balance += transfer.credit
        if transfer.onward:
            to, *onward = transfer.onward
            number = books.sent.get(to, 0)
            books.sent[to] = number + 1
            books.balance -= transfer.amount
            self.ref(to).tell(Transfer(transfer.id, transfer.amount, transfer.amount, onward, number))
        self.keep()
        return transfer.id

    def keep(self):
        self.checkpoint(self.books)


class HostAccount(Account, Actor): ...


class BoxAccount(Account, Box): ...


class MachineAccount(Account, Box):
    """It has no checkpoint: only a variable, and a file that must agree with it."""

    def keep(self):
        with open("/root/ledger", "a+") as ledger:
            print(self.books.balance, file=ledger)
            ledger.seek(0)
            if (lines := len(ledger.readlines())) != len(self.books.transfers):
                self.books.disorder.append(f"{self.name} has {lines} lines for {len(self.books.transfers)} transfers")


def serve(keep, isolation, state_dir):
    options = {"durable": True, "redeliver": 10_000}
    children = [Keyed("machines", MachineAccount, keep="machine", max_active=2, **options)]
    if keep == "checkpoint":
        children = [
            Child("host", HostAccount, **options),
            Child("box", BoxAccount, **options),
            Keyed("hosts", HostAccount, max_active=2, **options),
            Keyed("boxes", BoxAccount, **options),
        ]
    logging.basicConfig(level=logging.ERROR)
    with boxwood.start(Supervisor("bank", children, max_restarts=10_000), isolation=isolation, state_dir=state_dir):
        print("open", flush=True)
        sys.stdin.read()


class Client:
    def __init__(self, keep, isolation, state_dir, seed):
        self.accounts, self.is_slow = ACCOUNTS[keep], keep == "machine"
        self.command = [sys.executable, "-c", f"from support.bank import serve; serve{keep, isolation, str(state_dir)}"]
        self.chance, self.chaos = random.Random(seed), random.Random(-seed)
        self.ids, self.numbers = itertools.count(), Counter()
        self.expected = {name: [] for name in self.accounts}
        self.balances = dict.fromkeys(self.accounts, OPENING_BALANCE)
        self.unsure = None
        self.tally = Counter()

    @contextmanager
    def program(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": Path(__file__).parents[1]}
        with subprocess.Popen(self.command, **pipes) as program:
            try:
                yield program
            finally:
                program.kill()

    def live_and_be_killed(self):
        with self.program() as program:
            early = self.chaos.random() < 0.1
            opened = early or program.stdout.readline()
            killer = threading.Timer(self.chaos.uniform(0, 8 if self.is_slow and not early else 0.8), program.kill)
            killer.start()
            with suppress(BoxwoodError):
                if opened and (not early or program.stdout.readline()):
                    with boxwood.connect(str(program.pid)) as bank:
                        self.use(bank)
            killer.join()
            assert program.wait() == -signal.SIGKILL, "the program ended by itself"
        self.tally["programs killed"] += 1

    def use(self, bank):
        while True:
            self.send(bank)
            if self.chaos.random() < (0.25 if self.is_slow else 0.03):
                time.sleep(self.chaos.uniform(0, 1.5 if self.is_slow else 0.003))
                bank.ref(self.chaos.choice(self.accounts)).kill()
                self.tally["actors killed"] += 1

    def send(self, bank):
        self.tally["repeats"] += self.unsure is not None
        to, transfer = self.unsure = self.unsure or self.make_request()
        if self.chance.random() < (0.4 if self.is_slow else 0.5):
            bank.ref(to).tell(transfer, key=str(transfer.id))
        else:
            assert bank.ref(to).ask(transfer, key=str(transfer.id), timeout=None) == transfer.id
        if self.chance.random() < 0.9:  # Otherwise it is repeated all the same.
            self.unsure = None

    def make_request(self):
        route = self.chance.choices(self.accounts, k=self.chance.randint(2, 3 if self.is_slow else 4))
        transfer = Transfer(next(self.ids), 0, self.chance.randint(1, 999), route[1:], self.numbers[route[0]])
        self.numbers[route[0]] += 1
        self.balances[route[0]] -= transfer.amount
        self.balances[route[-1]] += transfer.amount
        for name in route:
            self.expected[name].append(transfer.id)
        self.tally["transfers"] += 1
        return route[0], transfer

    def audit(self):
        with self.program() as program:
            assert program.stdout.readline()
            with boxwood.connect(str(program.pid)) as bank:
                while self.unsure:
                    self.send(bank)
                for _ in range(5):  # Each round moves every transfer on by at least one account.
                    books = {name: bank.ref(name).ask(None, reply=Books, timeout=None) for name in self.accounts}
                    if all(len(books[name].transfers) >= len(ids) for name, ids in self.expected.items()):
                        break
            listed = [sys.executable, "-m", "boxwood", "dead-letters", "--json", "--system", str(program.pid)]
            assert json.loads(subprocess.check_output(listed)) == []
        assert [each for account in books.values() for each in account.disorder] == []
        assert {name: sorted(account.transfers) for name, account in books.items()} == self.expected
        assert {name: account.balance for name, account in books.items()} == self.balances
        assert sum(account.balance for account in books.values()) == OPENING_BALANCE * len(self.accounts)


def trial(keep, kills, state_dir, isolation="vm", seed=1):
    client = Client(keep, isolation, state_dir, seed)
    for _ in range(kills):
        client.live_and_be_killed()
    client.audit()
    return client.tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("keep", choices=ACCOUNTS)
    parser.add_argument("kills", type=int)
    parser.add_argument("--isolation", choices=["vm", "process"], default="vm")
    parser.add_argument("--seed", type=int, default=1)
    with tempfile.TemporaryDirectory() as folder:
        print("the books are right:", dict(trial(state_dir=folder, **vars(parser.parse_args()))))
