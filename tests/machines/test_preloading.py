"""Spares, and templates that hold the libraries of a kind of box that is started again and again."""

import logging
import random
import time
from concurrent.futures import wait
from contextlib import closing

import msgspec
import pytest

from boxwood import Box, Child, Machine, Pool, Supervisor
from boxwood.actors.host.box.backend import discard
from boxwood.actors.message import encode
from boxwood.agents.interpreter.machines import DEFAULT_MEMORY_MIB, IMAGE
from boxwood.machines import local_backend
from boxwood.machines.local_backend import LocalBackend
from boxwood.machines.preloader import Preloader, can_preload
from boxwood.supervisors.system.plans import Planner
from boxwood.testing import restart_of
from boxwood.transport.control import Output
from boxwood.transport.frames import Deliver, Done, Load, Start

from support import puppets

DRAWING = """
import multiprocessing
import os
import platform
import random
import secrets
import ssl
import tempfile
import uuid

import dice
import numpy.random

from boxwood import Box

print("imported")
DRAWN = {
    "random": random.random(),
    "numpy.random": numpy.random.random(),
    "default_rng": numpy.random.default_rng().random(),
    "urandom": os.urandom(8),
    "uuid4": uuid.uuid4().hex,
    "tempfile": tempfile.mktemp(),
    "secrets": secrets.token_hex(8),
    "ssl": ssl.RAND_bytes(8),
    "authkey": bytes(multiprocessing.current_process().authkey),
    "a library's generator": dice.unseeded.random(),
    "hostname": platform.node(),
}


class Drawing(Box):
    def on_receive(self, _: str):
        return DRAWN, [dice.IMPORTED_AT, dice.seeded.random(), dice.FLAVOUR]
"""
DICE = """
import os, platform, random, ssl, tempfile, time
IMPORTED_AT, FLAVOUR = time.time_ns(), os.environ["FLAVOUR"]
unseeded, seeded = random.Random(), random.Random(7)
platform.node(), tempfile.mktemp(), ssl.RAND_bytes(8)
"""
# To the preloader, this is a library with an OpenSSL of its own, whose keys would be the same in each copy.
NATIVE = """
import ctypes, pathlib
pathlib.Path("/{name}").write_bytes(pathlib.Path("/usr/lib/x86_64-linux-gnu/libz.so.1").read_bytes() + {mark})
ctypes.CDLL("/{name}")
"""


def spec_of(source, library, machine=None):
    """For the script app.py. Its guest finds `dice` through PYTHONPATH, as it would a library in its image."""
    files = {"app.py": source.encode(), "settings.py": b"", "libs/dice.py": library.encode()}
    load = Load(files, "app", "app.py", {"PYTHONPATH": "/run/app/libs", "FLAVOUR": "plain"})
    return msgspec.structs.replace(Planner("vm", None).declared(Child("a", Box, machine=machine)).spec, load=load)


def preloaded(backend, spec):
    backend.prepare(spec)
    preloader = Preloader(backend.factory, spec)
    preloader.thread.start()
    preloader.thread.join()
    return preloader


def first_answer(machine, qualname):
    with closing(machine):
        machine.mailbox.send(Start("a", qualname, encode(((), {}))))
        machine.mailbox.send(Deliver(None, encode(""), True))
        replies = []
        while len(replies) < 2:
            frames = machine.mailbox.wait(120)
            assert frames
            replies += [each.outcome for each in frames if type(each) is Done]
        printed = b""
        while not printed.endswith(b"\n"):
            frames = machine.control.wait(120)
            assert frames
            printed += b"".join(each.data for each in frames if type(each) is Output)
        return *msgspec.msgpack.decode(replies[1]), printed


def kinds(system):
    return list(system._runtime.cell_factory.backend._spares.values())


def test_a_pool_gets_spares_as_it_finds_none_ready_up_to_its_size_and_the_limit(monkeypatch):
    monkeypatch.setattr(LocalBackend, "_make", lambda _: None)  # So no machine is ever ready.
    spec, counts = Planner("process", None).declared(Child("a", Box)).spec, {}
    with closing(LocalBackend("process")) as backend:
        for size in (1, 3, 100):
            for _ in range(20):
                backend.launch(msgspec.structs.replace(spec, id=str(size), members=size))
            counts[size] = len(backend._spares[str(size)].spares)
    assert counts == {1: 1, 3: 3, 100: local_backend.MAX_POOL_SPARES}


def test_a_pool_that_always_finds_a_spare_ready_gets_no_more(start_tree):
    system = start_tree(Supervisor("root", [Pool("pool", puppets.BoxPuppet, 3, max_messages=1)]), "process")
    (kind,) = kinds(system)
    wait(kind.spares)
    assert system.ref("pool").ask("1") == 1
    while not kind.starts:
        time.sleep(0.01)
    system.stop()
    assert kind.wanted == 1


def test_a_box_that_has_mounts_or_a_network_or_comes_from_a_snapshot_is_not_preloaded():
    spec, replace = spec_of("", ""), msgspec.structs.replace
    assert can_preload(spec)
    assert not can_preload(replace(spec, load=replace(spec.load, after_start=True)))
    assert not can_preload(replace(spec, origin=object()))


@pytest.mark.vm
def test_a_pristine_pool_goes_over_to_a_preloaded_template_which_goes_with_the_system(vm_stage):
    system = vm_stage.start(vm_stage.pool("pool", 1, max_messages=1))
    pool, (kind,) = system.ref("pool"), kinds(system)
    assert kind.preloader is None
    question = (
        "was_clean = not os.path.exists('/root/mark'); open('/root/mark', 'w').close()\n"
        "was_clean, type(sys.modules['support.puppets'].__loader__).__name__"
    )
    assert [pool.ask(question), pool.ask(question)] == [[True, "SourceFileLoader"]] * 2  # Begun at the start.
    kind.preloader.thread.join()
    answers = [pool.ask(question) for _ in range(4)]  # A member and its spare may be from before.
    assert answers[2:] == [[True, "_ReadAhead"]] * 2
    system.stop()
    assert not kind.preloader.template.folder.exists()


@pytest.mark.vm
def test_a_box_that_keeps_restarting_is_preloaded_and_can_then_be_forked_and_restored(vm_stage, monkeypatch):
    monkeypatch.setattr(local_backend, "PRELOAD_AFTER_STARTS", 2)
    system = vm_stage.start(vm_stage.puppet("a"))
    box, (kind,) = system.ref("a"), kinds(system)
    for starts in range(4):
        assert (kind.preloader is not None) == (starts >= 2)
        if kind.preloader:
            kind.preloader.thread.join()
        with restart_of(system, "a"):
            box.kill()
    assert box.ask("self.seen.append(1); type(sys.meta_path[0]).__name__") == "OwnModules"
    snapshot, (fork,) = box.snapshot(), box.fork()
    assert [box.ask("self.seen.append(2); self.seen"), fork.ask("self.seen")] == [[1, 2], [1]]
    box.restore(snapshot)
    assert box.ask("self.seen") == [1]


@pytest.fixture(scope="module")
def backend():
    """The tests that use it come last, or the others would take its keeper for a leak."""
    with closing(LocalBackend("vm")) as backend:
        yield backend


@pytest.mark.timeout(1200)  # It may have to build the image, which the interpreter's tests share.
@pytest.mark.vm
def test_copies_share_the_import_of_a_library_but_run_the_users_module_and_draw_their_own_numbers(backend):
    spec = spec_of(DRAWING, DICE, Machine(image=IMAGE, memory_mib=DEFAULT_MEMORY_MIB))
    preloader = preloaded(backend, msgspec.structs.replace(spec, start_timeout=300))
    (one, same, printed), (other, *rest) = (first_answer(preloader.make(spec), "Drawing") for _ in range(2))
    assert [source for source in one if one[source] == other[source]] == []
    assert [same, printed] == rest
    assert (same[1:], printed) == ([random.Random(7).random(), "plain"], b"imported\n")


@pytest.mark.parametrize(
    ("library", "reason"),
    [
        ("import missing", "did not finish"),
        ("print('a banner')", "printed b'a banner"),
        ("import threading; threading.Thread(target=threading.Event().wait).start()", "did not finish"),
        ("import subprocess; child = subprocess.Popen(['sleep', '999'])", "did not finish"),
        ("try: import settings\nexcept BaseException: pass", "imports settings"),
        (NATIVE.format(name="libcrypto-1234.so.3", mark=b""), "did not finish"),
        (NATIVE.format(name="_rust.abi3.so", mark=b"RAND_bytes"), "did not finish"),
    ],
)
@pytest.mark.vm
def test_a_library_that_a_copy_could_not_stand_in_for_is_not_preloaded(backend, caplog, library, reason):
    caplog.set_level(logging.DEBUG, "boxwood")
    assert preloaded(backend, spec_of("import dice", library)).template is None
    assert reason in caplog.text


@pytest.mark.vm
def test_other_native_code_is_preloaded(backend):
    assert preloaded(backend, spec_of("import dice", NATIVE.format(name="_plain.abi3.so", mark=b""))).template


@pytest.mark.vm
def test_a_library_that_hangs_is_given_up_and_boxes_start_as_they_did(backend):
    source = "import dice\nfrom boxwood import Box\nclass A(Box):\n def on_receive(self, _): print(); return [1]"
    hanging = msgspec.structs.replace(spec_of(source, "import time; time.sleep(999)"), start_timeout=0.5)
    assert first_answer(preloaded(backend, hanging).make(spec_of(source, "")), "A") == (1, b"\n")


@pytest.mark.vm
def test_a_pristine_pools_spares_wait_for_its_template_or_for_that_to_be_given_up(backend):
    spec = spec_of("import dice", "import time; time.sleep(9999)")
    spec = msgspec.structs.replace(spec, start_timeout=9999, short_lived=True)
    backend.prepare(spec)
    for _ in range(3):
        discard(backend.launch(spec))
    kind = backend._spares[spec.id]
    assert not kind.spares
    kind.preloader.give_up()
    kind.preloader.thread.join(120)
    assert (len(kind.spares), kind.preloader.template) == (1, None)
