"""The keeper: the one process that holds libvirt. It runs in the cache's folder, under a reaper.

When its link to the program closes it exits, and the reaper then kills every QEMU. Until then it is their parent,
since some hosts let a process read the memory of none but its descendants.
"""

import ctypes
import json
import os
import shutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

import libvirt
import libvirt_qemu

from boxwood.machines.cache import sparse
from boxwood.machines.qemu import domain as domains
from boxwood.machines.qemu import memory, migration
from boxwood.machines.qemu.keeper_frames import Answer, Capture, Create, Freeze, Open, Order, Thaw
from boxwood.machines.qemu.live_memory import LiveMemory
from boxwood.transport.blocking_link import BlockingLink
from boxwood.transport.limits import MAX_CONTROL_FRAME_BYTES

# No daemon runs, so there is no virtlogd; and an unprivileged process has no use for the rest.
_QEMU_CONF = """\
stdio_handler = "file"
security_driver = "none"
cgroup_controllers = []
namespaces = []
dynamic_ownership = 0
remember_owner = 0
seccomp_sandbox = 1
max_core = 0
"""
_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_THP_DISABLE = 41
_WAIT_FOR_THIS_THREADS_CHILDREN = 0x20000000  # __WNOTHREAD
_LOG_CHECK_MS = 2_000
_MAX_LOG_BYTES = 1024 * 1024
_MIGRATION_SECONDS = 60
# The guest never uses its interval timer, which QEMU starts and which would wake it 36 times a second. One last count
# ends that. To leave the device out would be simpler, but stored snapshots have it.
_STOP_THE_PIT = ((0x43, 0x30), (0x40, 1), (0x40, 0))
_BUFFER_BYTES = 256 * 1024


class Keeper:
    def __init__(self) -> None:
        # QEMU reaches the cache through this link, whatever the folders above it are called or allow.
        self._base = f"/proc/{os.getpid()}/cwd"
        self._skip_cpu_queries = True

    def open(self, order: Open) -> None:
        if account := order.account:
            os.setgroups(account.groups)
            os.setgid(account.gid)
            os.setuid(account.uid)
            ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0)  # setuid closed /proc/PID/cwd.
        # QEMU inherits this. Huge pages would round each of its buffers up to 2 MiB.
        ctypes.CDLL(None).prctl(_PR_SET_THP_DISABLE, 1, 0, 0, 0)
        self._root = root = Path(order.root)
        for folder in ("etc", "cache/qemu"):
            (root / folder).mkdir(parents=True)
        (root / "etc/qemu.conf").write_text(_QEMU_CONF)
        # Probing QEMU takes seconds, so all keepers share the result. libvirt checks that it is current.
        (root / "cache/qemu/capabilities").symlink_to(Path(self._base, order.capabilities))
        os.environ.update(dict.fromkeys(["HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "XDG_RUNTIME_DIR"], str(root)))
        libvirt.registerErrorHandler(lambda *_: None, None)
        libvirt.virEventRegisterDefaultImpl()
        threading.Thread(target=self._run_events, daemon=True).start()
        libvirt.virEventAddTimeout(_LOG_CHECK_MS, lambda *_: self._trim_logs(), None)
        self._connection = libvirt.open(f"qemu:///embed?root={root}")
        self._connection.domainEventRegisterAny(None, libvirt.VIR_DOMAIN_EVENT_ID_LIFECYCLE, self._on_event, None)

    def create(self, order: Create) -> int:
        flags = libvirt.VIR_DOMAIN_START_PAUSED if order.domain.mode == "copy" else 0
        skipping = self._skip_cpu_queries
        try:
            self._connection.createXML(domains.xml(order.domain, self._base, skip_cpu_queries=skipping), flags)
        except libvirt.libvirtError as error:
            if not (skipping and "capability" in str(error)):
                raise
            self._skip_cpu_queries = False  # An experimental element, which this libvirt does not take.
            return self.create(order)
        return self._pid(order.domain.name)

    def freeze(self, order: Freeze) -> None:
        domain, path = self._migrating(order.name)
        domain.suspend()
        for port, value in _STOP_THE_PIT:
            _monitor(domain, "human-monitor-command", **{"command-line": f"o /b {port} {value}"})
        with _outgoing(domain, path) as stream, open(order.state, "wb") as state:
            shutil.copyfileobj(stream, state)

    def capture(self, order: Capture) -> int:
        domain, folder, live = self._connection.lookupByName(order.name), Path(order.folder), None
        with suppress(OSError):
            live = LiveMemory(self._pid(order.name), (folder / "ram").stat().st_size)
        with ThreadPoolExecutor(1) as beside:
            domain.suspend()  # This also makes QEMU write out all that it holds of the overlay.
            try:
                copied = beside.submit(sparse.copy, Path(order.overlay), folder / "disk.qcow2")
                if live and order.earlier:
                    self._save_devices(domain, Path(order.earlier, "state"), folder / "state")
                    has_new_base = live.save(Path(order.earlier), folder, since_marked=order.is_latest)
                    live.mark()
                else:
                    self._save_whole(order.name, folder)
                    has_new_base = True
                copied.result()
            finally:
                domain.resume()
        return int(has_new_base)

    def thaw(self, order: Thaw) -> None:
        changes = memory.read_changes(Path(order.changes)) if order.changes else {}
        state = migration.with_pages(Path(order.state).read_bytes(), changes)
        domain, path = self._migrating(order.name)
        _monitor(domain, "migrate-incoming", uri=f"unix:{path}")
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_MIGRATION_SECONDS)
            connection.connect(path)
            with connection.makefile("wb", _BUFFER_BYTES) as stream:
                stream.writelines(state)
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)  # QEMU closes its end when it has loaded the state.
        with suppress(FileNotFoundError):
            os.unlink(path)
        _await_migration(domain)
        domain.resume()

    def _pid(self, name: str) -> int:
        return int((self._root / f"run/qemu/{name}.pid").read_text())

    def _save_devices(self, domain: Any, earlier: Path, state: Path) -> None:
        """A migration leaves out only memory that is mapped as shared. This command, despite its name, needs no Xen."""
        _monitor(domain, "xen-save-devices-state", filename=f"{self._base}/{state}", live=False)
        state.write_bytes(migration.with_devices(earlier.read_bytes(), state.read_bytes()))

    def _save_whole(self, name: str, folder: Path) -> None:
        domain, path = self._migrating(name)
        _monitor(domain, "migrate-set-parameters", **{"max-bandwidth": 1 << 40})
        with (
            open(folder / "ram", "r+b", _BUFFER_BYTES) as ram,
            open(folder / "state", "wb") as state,
            _outgoing(domain, path) as stream,
        ):
            migration.split(stream, ram, state)

    def _migrating(self, name: str) -> tuple[Any, str]:
        domain = self._connection.lookupByName(name)
        # Memory stays in its file, so the stream holds only the devices.
        _monitor(
            domain,
            "migrate-set-capabilities",
            capabilities=[{"capability": "x-ignore-shared", "state": True}],
        )
        return domain, f"{self._root}/{domain.ID()}.migration"

    def _run_events(self) -> None:
        while True:
            libvirt.virEventRunDefaultImpl()

    def _trim_logs(self) -> None:
        """A guest that misuses its devices can make QEMU complain without end."""
        for log in self._root.glob("log/qemu/*.log"):
            with suppress(OSError):
                if log.stat().st_size > _MAX_LOG_BYTES:
                    os.truncate(log, 0)

    def _on_event(self, _connection: Any, domain: Any, event: int, *_: Any) -> None:
        if event == libvirt.VIR_DOMAIN_EVENT_STOPPED:
            (self._root / f"log/qemu/{domain.name()}.log").unlink(missing_ok=True)


def _monitor(domain: Any, command: str, **arguments: Any) -> Any:
    reply = json.loads(
        libvirt_qemu.qemuMonitorCommand(domain, json.dumps({"execute": command, "arguments": arguments}), 0)
    )
    if "error" in reply:
        raise RuntimeError(f"QEMU refused {command}: {reply['error'].get('desc')}")
    return reply["return"]


@contextmanager
def _outgoing(domain: Any, path: str) -> Iterator[BinaryIO]:
    """The state of a paused domain. However the block ends, QEMU is done with migrating afterwards."""
    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        listener.settimeout(_MIGRATION_SECONDS)
        try:
            _monitor(domain, "migrate", uri=f"unix:{path}")
            with listener.accept()[0] as connection, connection.makefile("rb", _BUFFER_BYTES) as stream:
                yield cast(BinaryIO, stream)
        except BaseException:
            with suppress(RuntimeError):
                _await_migration(domain)
            raise
        finally:
            os.unlink(path)
    _await_migration(domain)


def _await_migration(domain: Any) -> None:
    deadline = time.monotonic() + _MIGRATION_SECONDS
    while (status := _monitor(domain, "query-migrate").get("status")) != "completed":
        if status in ("failed", "cancelled") or time.monotonic() > deadline:
            raise RuntimeError(f"moving the machine's state ended as {status!r}")
        time.sleep(0.002)


def main(fd: int) -> None:
    os.set_inheritable(fd, False)
    stream: BlockingLink[Order] = BlockingLink(fd, Order, MAX_CONTROL_FRAME_BYTES)
    keeper = Keeper()

    def carry_out(order: Order) -> None:
        try:
            value = getattr(keeper, type(order.work).__name__.lower())(order.work)
            answer = Answer(order.id, value or 0)
        except Exception as error:
            answer = Answer(order.id, error=str(error) or type(error).__name__)
        with suppress(OSError):
            stream.send(answer)

    def take_orders() -> None:
        try:
            with suppress(EOFError):
                while True:
                    threading.Thread(target=carry_out, args=(stream.receive(),), daemon=True).start()
        finally:
            os._exit(0)

    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD})
    threading.Thread(target=take_orders).start()
    _reap_orphans()


def _reap_orphans() -> None:
    """libvirt makes each QEMU an orphan, which Linux gives to our main thread, and waits for a dead one to be reaped.

    It reaps its own children itself. They belong to the threads that carry out orders.
    """
    while signal.sigwait({signal.SIGCHLD}):
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG | _WAIT_FOR_THIS_THREADS_CHILDREN)[0]:
                pass


if __name__ == "__main__":
    main(int(sys.argv[1]))
