"""Boxes on a real Ray cluster, which the whole file shares. The tests that harm it come last."""

import asyncio
import collections
import itertools
import json
import logging
import os
import re
import shutil
import socket
import sys
from contextlib import closing, contextmanager, suppress

import psutil
import pytest
from textual.widgets import DataTable

import boxwood
from boxwood import ActorCrashed, Box, Child, Image, Keyed, Machine, Mount, Network, StartFailed, Supervisor
from boxwood.cli.top import Top
from boxwood.machines.cluster import gateway, pump, tcp_carrier
from boxwood.supervisors.control import client

from support import programs, servers
from support.container_images import bare_layout
from support.loopback_names import PRIVATE, resolving
from support.programs import BOXWOOD, EXAMPLES, REPOSITORY
from support.puppets import BoxPuppet
from support.ray_cluster import default_box_folders, held_address, ray_cluster, running, until
from support.services import BoxService

vm = pytest.mark.vm
CPUS = 3
GATEWAY = "boxwood.machines.cluster.gateway_main"
HOSTNAME = "os.uname().nodename"


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster(CPUS) as cluster:
        folders = default_box_folders()
        cluster.workers["w1"].seed(*folders)
        cluster.workers["w2"].seed(*(each for each in folders if each.parent.name != "disks"))
        yield cluster


@pytest.fixture(scope="module")
def system(cluster, tmp_path_factory):
    with boxwood.start(Supervisor("root", []), cluster=cluster.address, state_dir=tmp_path_factory.mktemp("s")) as it:
        yield it


@pytest.fixture
def vacant():
    with held_address() as address:
        yield address


@contextmanager
def placed(system, max_restarts=0, hooks=None, **wanted):
    """That many boxes on each worker, under the supervisor `tested`. Ray chooses, so those too many are deleted."""
    root = system.supervisor("root")
    root.start_child(Supervisor("tested", [], max_restarts=max_restarts, restart_window=600, restart="temporary"))
    try:
        tested, names = system.supervisor("tested"), collections.defaultdict(list)
        for number in itertools.count():
            if all(len(names[node]) >= count for node, count in wanted.items()):
                break
            tested.start_child(Child(f"box{number}", BoxPuppet, kwargs=hooks, shutdown_timeout=1))
            names[system.status()[f"box{number}"].node].append(f"box{number}")
        for node, there in names.items():
            for name in there[wanted.get(node, 0) :]:
                tested.stop_child(name)
                tested.delete_child(name)
        yield [system.ref(name) for node, count in wanted.items() for name in names[node][:count]]
    finally:
        with suppress(boxwood.NoSuchActor):
            root.stop_child("tested")


def node_of(system, ref):
    return system.status()[ref.name].node


async def nodes_in_top(boxes):
    app = Top(client.choose(str(os.getpid())), 1)
    async with app.run_test() as pilot:
        table = app.query_one(DataTable)
        while not table.row_count:
            await pilot.pause(0.02)
        return [table.get_cell(box.name, "NODE").plain for box in boxes]


def path_with(folder, *names):
    """A PATH that has only these programs."""
    (folder / "bin").mkdir(parents=True)
    for name in names:
        (folder / "bin" / name).symlink_to(shutil.which(name))
    return str(folder / "bin")


def one_box(**options):
    return Supervisor("app", [Child("box", Box, **options)])


@pytest.mark.parametrize("address", ["", "local", "ray://127.0.0.1:10001", "127.0.0.1", "127.0.0.1:99999", 6379])
def test_an_address_of_another_form_is_refused(address):
    with pytest.raises(StartFailed, match=f"HOST:PORT of a Ray head.* not {address!r}"):
        boxwood.start(one_box(), cluster=address)


def test_no_cluster_at_the_address_shows_even_with_no_box(vacant):
    with pytest.raises(StartFailed, match=f"no Ray cluster at {vacant}: Connection refused"):
        boxwood.start(Supervisor("app", []), cluster=vacant)


def test_a_missing_ray_names_its_extra(monkeypatch, vacant):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(StartFailed, match=re.escape("pip install 'boxwood[ray]'")):
        boxwood.start(one_box(), cluster=vacant)


def test_what_cannot_be_remote_is_refused_by_name(tmp_path, vacant):
    with pytest.raises(StartFailed, match=f"box mounts {tmp_path}, and a box on a cluster cannot"):
        boxwood.start(one_box(machine=Machine(mounts=[Mount(tmp_path, "/data")])), cluster=vacant)
    with pytest.raises(StartFailed, match="cannot be used with process isolation"):
        boxwood.start(one_box(), cluster=vacant, isolation="process")


def test_the_harness_refuses_a_ray_that_was_imported_before_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", object())
    with pytest.raises(RuntimeError, match="import Ray only inside"), ray_cluster(CPUS):
        pass


def test_a_writer_that_nobody_reads_has_to_wait_and_loses_nothing():
    (writer, near), (far, reader) = socket.socketpair(), socket.socketpair()
    sending, receiving = pump.Pump(), pump.Pump()
    data, received, sent = os.urandom(16 << 20), bytearray(), 0

    def turn():
        """Whether anything crossed."""
        crossed = False
        for source, target in ((sending, receiving), (receiving, sending)):
            source.wait(0)
            target.deliver(pieces := source.take())
            crossed |= bool(pieces)
        return crossed

    def write():
        nonlocal sent
        with suppress(BlockingIOError):
            sent += writer.send(memoryview(data)[sent:], socket.MSG_DONTWAIT)

    with writer, near, far, reader:
        sending.add(1, [pump.SocketEnd(near)], read_bulk=False)
        receiving.add(1, [pump.SocketEnd(far)], read_bulk=False)
        receiving.deliver([pump.Piece(0, pump.MAILBOX, b"from an incarnation that has gone")])
        write()
        while turn():
            write()
        assert 0 < sent < len(data) // 4
        while len(received) < len(data):
            received += reader.recv(1 << 20)
            write()
            turn()
            turn()
        sending.close()
        receiving.close()
    assert received == data


def test_a_wire_admits_only_the_caller_with_its_secret_and_is_not_offered_beside_tls(monkeypatch):
    with closing(pump.Pump()) as near, closing(pump.Pump()) as far:
        invitation = tcp_carrier.invite("127.0.0.1", far)
        assert tcp_carrier.accept(invitation._replace(secret=bytes(32)), near) is None
        with socket.create_connection(invitation[:2]) as caller:
            caller.sendall(invitation.secret)
            assert caller.recv(1)
            caller.shutdown(socket.SHUT_WR)  # As a caller does that has waited too long.
            assert caller.recv(1) == b""
        monkeypatch.setenv("RAY_USE_TLS", "1")
        assert tcp_carrier.invite("127.0.0.1", far) is None


@vm
def test_an_image_reaches_a_node_once(cluster, system, caplog):
    caplog.set_level(logging.INFO, "boxwood")
    with placed(system, w1=1, w2=2) as boxes:
        for box, node in zip(boxes, ["w1", "w2", "w2"], strict=True):
            assert box.ask("6 * 7") == 42
            assert node_of(system, box) == node
            assert system.status()[box.name].pid in [each.pid for each in cluster.workers[node].vms()]
    (sent,) = [record for record in caplog.records if hasattr(record, "sent_bytes")]
    assert re.match(r"sent a disk with disk_mib=2048 of Image.debian\(\) to the node w2", sent.getMessage())
    assert len(list(cluster.workers["w2"].home.glob("cache/*/disks/*/disk.raw"))) == 1


@vm
def test_a_dockerfile_with_no_python_and_no_shell_runs_on_a_node_with_its_settings(system, tmp_path):
    text = f"FROM oci:{bare_layout(tmp_path)}:v1\nUSER 1234\nWORKDIR /tmp"
    image = Image.dockerfile(programs.write(tmp_path / "context/Dockerfile", text))
    root, machine = system.supervisor("root"), Machine(image=image, memory_mib=128, disk_mib=512)
    box = root.start_child(Child("bare", Box, machine=machine, restart="temporary"))
    box.write("note", "written")
    assert box.exec("id -u; echo $FROM_IMAGE; cat /tmp/note").stdout == b"1234\na=b\nwritten"
    assert node_of(system, box) in ("w1", "w2")
    root.stop_child("bare")


@vm
def test_calls_streams_and_concurrency_work_on_a_node(system):
    root = system.supervisor("root")
    ref = root.start_child(Child("service", BoxService, concurrency=4, restart="temporary"))
    service = ref.proxy(BoxService, timeout=120)
    with service.count(None) as stalled:
        assert [each.result()[0] for each in [service.meet.submit(2, n) for n in range(2)]] == [0, 1]
        assert service.relay("service", "count_async", 1000) == list(range(1000))
        assert (next(stalled), system.status()["service"].node in ("w1", "w2")) == (0, True)
    root.stop_child("service")


# It passes the greeting of the host's server on to each of its own clients.
RELAY = """
import socket
def relay(server):
    import socket
    while True:
        with server.accept()[0] as client, socket.create_connection(("greeter.test", %d)) as greeter:
            client.sendall(greeter.recv(100))
threading.Thread(target=relay, args=[socket.create_server(("127.0.0.1", 8000))], daemon=True).start()
"""


@vm
def test_a_box_on_a_node_and_its_fork_have_plain_tcp_and_exposed_ports(system):
    root, machine = system.supervisor("root"), Machine(network=Network(allow=["greeter.test"]))
    with resolving({"greeter.test": PRIVATE}), servers.greeting() as server:
        box = root.start_child(Child("networked", BoxPuppet, machine=machine, restart="temporary"))
        box.ask(RELAY % server.server_port)
        (fork,) = box.fork()
        for each in (box, fork):
            with socket.create_connection((PRIVATE, each.expose(8000))) as connection:
                assert connection.recv(100) == PRIVATE.encode()
        fork.stop()
        root.stop_child("networked")


@vm
def test_the_cluster_keeps_to_loopback_and_a_ray_only_node_has_no_wire(cluster, system):
    (gate,) = running(GATEWAY, programs.descendants(os.getpid()))
    hosts, commands = set(), []
    for process in [gate, *(each for node in (cluster.head, *cluster.workers.values()) for each in node.processes())]:
        with suppress(psutil.Error):
            hosts |= {end.ip for each in process.net_connections() for end in (each.laddr, each.raddr) if end}
            commands += process.cmdline()
    assert {host.removeprefix("::ffff:") for host in hosts} - {"::1"} == {"127.0.0.1"}
    assert not [word for word in commands if word.endswith("dashboard.py")]  # The API server.
    # Ray's own connections are IPv6 sockets, or else go to a port that is still listened on.
    listening = {each.laddr.port for each in psutil.net_connections() if each.status == "LISTEN"}
    far_ends = {each.raddr for each in gate.net_connections("tcp4") if each.raddr}
    wired = [
        name
        for name, worker in cluster.workers.items()
        for node_actor in worker.named("ray::NodeActor")
        for each in node_actor.net_connections("tcp4")
        if each.laddr in far_ends and each.laddr.port not in listening
    ]
    assert wired == ["w1"]


@vm
def test_the_tree_commands_files_and_crashes_are_as_on_one_host(system):
    data = os.urandom(3 << 20)
    with placed(system, max_restarts=2, w1=1, w2=1) as boxes:  # One for each carrier.
        drawn = programs.run(*BOXWOOD, "tree", "--system", os.getpid()).stdout
        assert asyncio.run(nodes_in_top(boxes)) == ["w1", "w2"]
        for box, node in zip(boxes, ["w1", "w2"], strict=True):
            assert re.search(rf"{box.name} .* on {node}", drawn), drawn
            box.write("/data", data)
            assert box.read("/data") == box.ask("open('/data', 'rb').read()") == data
            result = box.exec("cat; exit 3", stdin=b"typed")
            assert (result.exit_code, result.stdout) == (3, b"typed")
            with box.watch("/tmp") as watch:
                box.mkdir("/tmp/made", user="nobody")
                assert (watch.get(60).name, box.stat("/tmp/made").owner) == ("made", "nobody")
            shell = box.spawn("read line; stty size", terminal=(80, 24))
            shell.resize(100, 30)
            shell.detach()
            assert [each.pid for each in box.processes()] == [shell.pid]
            shell = box.attach(shell.pid)
            shell.stdin.write(b"\r")
            assert shell.wait(60).stdout == b"\r\n30 100\r\n"
            with pytest.raises(ActorCrashed, match=r"machine_failed \(its kernel panicked"):
                box.ask("open('/proc/sysrq-trigger', 'wb', 0).write(b'c')")
            assert box.ask("os.path.exists('/data')") is False


@vm
def test_a_box_is_forked_onto_both_workers_and_restored(system):
    with placed(system, w1=1) as (box,):
        box.ask("self.seen.append('before'); open('/note', 'w').write('kept')")
        forks = box.fork(CPUS)
        assert {node_of(system, fork) for fork in forks} >= {"w2"}
        for fork in forks:
            assert fork.ask("self.seen, open('/note').read()") == [["before"], "kept"]
        abroad = next(fork for fork in forks if node_of(system, fork) == "w2")
        snapshot = abroad.snapshot()
        box.ask("self.seen.append('after'); os.remove('/note')")
        box.restore(snapshot)
        assert box.ask("self.seen, open('/note').read()") == [["before"], "kept"]


@vm
def test_a_durable_keys_machine_wakes_on_another_node(system):
    root = system.supervisor("root")
    root.start_child(Keyed("keys", BoxPuppet, keep="machine", durable=True, max_active=1))
    ada = system.ref("keys/ada")
    ada.ask("self.seen.append(1); os.mkdir('/kept')", timeout=120)
    first = node_of(system, ada)
    system.keyed("keys").sleep("ada")
    with placed(system, **{first: CPUS}):  # That node is now full.
        assert ada.ask("[self.seen, os.path.isdir('/kept')]", timeout=120) == [[1], True]
        assert node_of(system, ada) != first
        system.keyed("keys").delete("ada")
    root.stop_child("keys")
    root.delete_child("keys")


@vm
def test_a_box_that_is_too_big_is_refused_and_one_too_many_waits_for_its_start_timeout(system):
    with placed(system, w1=CPUS, w2=CPUS) as boxes:
        tested = system.supervisor("tested")
        for machine in (Machine(cpus=CPUS + 1), Machine(memory_mib=8192)):
            with pytest.raises(StartFailed, match=r"(?s)no node is big enough.*w1: 3 CPUs and 4096 MiB"):
                tested.start_child(Child("giant", Box, machine=machine))
        with pytest.raises(StartFailed, match=r"no room for a Machine with cpus=1 .* start_timeout of 0.5 s"):
            tested.start_child(Child("late", BoxPuppet, start_timeout=0.5))
        tested.stop_child(boxes[0].name)
        assert node_of(system, tested.start_child(Child("later", BoxPuppet))) == "w1"


@vm
def test_a_nodes_lost_keeper_costs_one_restart_even_with_a_box_halfway_through_its_start(cluster, system, probe):
    stall = "if self.last_checkpoint(): self.checkpoint(False); self.note('starting'); time.sleep(600)"
    with placed(system, max_restarts=2, hooks={"on_start": stall}, w1=CPUS, w2=CPUS) as boxes:
        system.supervisor("tested").start_child(probe.child())
        first, second = boxes[:2]
        first.ask("self.checkpoint(True)")
        first.kill()  # One restart. Only w1 has room for it.
        assert probe.next().data == "starting"
        in_hand = second.submit("self.note('busy'); time.sleep(600)", timeout=None)
        assert probe.next().data == "busy"
        (keeper,) = cluster.workers["w1"].running("boxwood.machines.qemu.keeper_main")
        keeper.kill()
        assert re.match("on the node w1, the keeper process", in_hand.exception().exit.error)
        assert [box.ask("6 * 7", timeout=None) for box in boxes] == [42] * len(boxes)


@vm
def test_the_examples_run_on_both_workers_beside_the_programs_own_use_of_ray(cluster, system, tmp_path):
    problem = {"prompt": "def f():\n", "test": "def check(f):\n    assert f() == 1\n", "entry_point": "f"}
    lines = [{**problem, "task_id": str(n), "canonical_solution": f"    return {n or 1}\n"} for n in range(3)]
    problems = programs.write(tmp_path / "problems.jsonl", "\n".join(map(json.dumps, lines)))
    script = programs.write(
        tmp_path / "both.py",
        f"""
        import sys, boxwood, grade, ray

        def start(tree, start=boxwood.start):
            system = start(tree, cluster={cluster.address!r})
            print("on", *sorted({{each.node for each in system.status().values() if each.node}}))
            return system

        ray.init({cluster.address!r})
        mine, boxwood.start = ray.put("still mine"), start
        grade.main()
        print(ray.get(mine))
        """,
    )
    with placed(system, w1=1, w2=1):  # Neither worker has room left for three.
        graded = programs.run(
            sys.executable, script, problems, "--workers=3", PYTHONPATH=programs.python_path(EXAMPLES)
        )
        assert re.search(r"on w1 w2\nwrong: 2: .*\n2 of 3 passed\nstill mine", graded.stdout), graded
        no_qemu = path_with(tmp_path, "mmdebstrap", "dpkg-deb")
        piped = programs.run(*BOXWOOD, "run", EXAMPLES / "pipeline.py", "--cluster", cluster.address, PATH=no_qemu)
        assert (piped.returncode, "draft 3 approved" in piped.stdout) == (0, True), piped


@vm
def test_a_port_that_is_not_rays_is_given_up_on(cluster, monkeypatch):
    monkeypatch.setattr(gateway, "_CONNECT_SECONDS", 2)
    before = set(programs.descendants(os.getpid()))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(StartFailed, match=f"cannot join a Ray cluster at {address} within 2 s"):
            boxwood.start(one_box(), cluster=address)
    assert not {each for each in psutil.Process().children() if each not in before}


@contextmanager
def without_qemu(worker):
    path = path_with(worker.library, "bash")  # Ray starts an actor through a shell.
    programs.write(worker.library / "sitecustomize.py", f"import os; os.environ['PATH'] = {path!r}")
    try:
        yield
    finally:
        shutil.rmtree(worker.library)


@vm
def test_each_unfit_node_is_named_with_its_reason(cluster):
    w1, w2 = cluster.workers.values()
    shutil.copytree(REPOSITORY / "boxwood", w2.library / "boxwood", ignore=shutil.ignore_patterns("__pycache__"))
    try:
        programs.write(w2.library / "boxwood" / "transport" / "newer.py", "NEWER = True")
        with without_qemu(w1), pytest.raises(StartFailed) as failure:
            boxwood.start(one_box(), cluster=cluster.address)
    finally:
        shutil.rmtree(w2.library)
    assert re.search(r"w1: .*without qemu-system-x86_64.*apt-get install", str(failure.value))
    assert re.search(r"w2: it has Boxwood \S+ \(code \w+\), and this program has", str(failure.value))


@vm
def test_an_unfit_node_is_left_out_and_a_node_that_loses_its_driver_destroys_its_vms(cluster, system, tmp_path):
    w1, w2 = cluster.workers.values()
    app = programs.write(tmp_path / "app.py", "from boxwood import *\ntree = Supervisor('app', [Child('box', Box)])")
    before = set(w2.processes())
    with without_qemu(w1), programs.running(*BOXWOOD, "run", app, "--cluster", cluster.address) as driver:
        assert "qemu-system-x86_64" in programs.read_until(driver, "the node w1 is left out")
        programs.read_until(driver, "app started")
        assert (its_vms := set(w2.vms()) - before)
        # Cut off, which Ray is far slower to notice than a death.
        for process in (silenced := programs.descendants(driver.pid)):
            process.suspend()
        try:
            until(lambda: not programs.survivors(its_vms, 0))
        finally:
            for process in silenced:
                process.resume()
        programs.read_until(driver, "box restarted")
        its_vms = set(w2.vms()) - before
        (gate,) = running(GATEWAY, silenced)
        gate.kill()
        programs.read_until(driver, "machine_failed (the connection to Ray ended")
        programs.read_until(driver, "box restarted")
        left = [*its_vms, *set(w2.vms()) - before, *programs.descendants(driver.pid)]
    until(lambda: not programs.survivors(left, 0))


@vm
def test_the_boxes_of_a_frozen_worker_are_not_heard_again(cluster, system, probe):
    worker = cluster.workers["w1"]
    system.supervisor("root").start_child(probe.child())
    with placed(system, max_restarts=1, w1=2, w2=1) as (*doomed, bystander):
        old_names, old_vms, kept = {box.ask(HOSTNAME) for box in doomed}, worker.vms(), bystander.ask(HOSTNAME)
        chatter = [box.submit(f"while True: self.note({HOSTNAME}); time.sleep(0.05)", timeout=None) for box in doomed]
        assert probe.next().data in old_names
        with worker.frozen():
            for each in chatter:
                assert re.match("the node w1 was lost: it gave no answer", each.exception().exit.error)
            system.ref("probe").tell("lost")
            assert not old_names & {box.ask(HOSTNAME) for box in doomed}
        until(lambda: not programs.survivors(old_vms, 0))
        returned = system.supervisor("tested").start_child(Child("new", BoxPuppet))  # Only w1 has room.
        returned.ask("self.note('back')")
        while probe.next().data != "lost":
            pass
        assert probe.next().data == "back"
        assert [node_of(system, box) for box in (*doomed, returned)] == ["w2", "w2", "w1"]
        assert bystander.ask(HOSTNAME) == kept


@vm
def test_a_worker_killed_under_load_costs_one_restart_and_every_message_settles_once(cluster, system):
    worker, count = cluster.workers["w2"], 200
    with placed(system, max_restarts=1, w1=1, w2=2) as boxes, system.subscribe("handled") as handled:
        vms, (raylet,) = worker.vms(), worker.named("raylet")
        # Those that are to die are slow, so that they still have mail when they do.
        old_names = [box.ask(HOSTNAME) for box in boxes[1:]]
        work = f"time.sleep(0.2 * ({HOSTNAME} in {old_names}))"
        asks = {
            (box.name, n): box.submit(f"self.publish('handled', {n}); {work}; {n}", timeout=None)
            for n in range(count)
            for box in boxes
        }
        asks[boxes[1].name, 0].result()
        raylet.kill()
        lost = {key for key, answer in asks.items() if answer.exception()}
        assert sorted(name for name, _ in lost) == sorted(box.name for box in boxes[1:])
        assert all("the node w2 was lost" in asks[key].exception().exit.error for key in lost)
        assert all(answer.result() == key[1] for key, answer in asks.items() if key not in lost)
        system.publish("handled", "end")
        events = itertools.takewhile(lambda event: event.data != "end", handled)
        heard = collections.Counter((event.sender, event.data) for event in events)
        assert set(heard.values()) == {1}
        assert heard.keys() | lost == asks.keys()
        assert [(node_of(system, box), system.status()[box.name].restarts) for box in boxes] == [
            ("w1", restarts) for restarts in (0, 1, 1)
        ]
        until(lambda: not programs.survivors(vms, 0))
