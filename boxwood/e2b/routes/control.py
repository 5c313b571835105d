"""Creating, pausing, copying and ending sandboxes."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, field
from msgspec.structs import replace
from starlette.routing import Route

from boxwood import Machine
from boxwood.e2b import templates
from boxwood.e2b.errors import Refusal, not_served
from boxwood.e2b.http.exchange import Exchange, decode
from boxwood.e2b.limits import MAX_API_BODY_BYTES, MAX_FORKS, MAX_SECONDS, MAX_SNAPSHOTS
from boxwood.e2b.routes import descriptions
from boxwood.e2b.routes.gate import Gate
from boxwood.e2b.sandboxes.egress import Egress
from boxwood.e2b.sandboxes.fleet import Fleet, running
from boxwood.e2b.sandboxes.records import Contents, SandboxRecord, SnapshotRecord, new_id, now
from boxwood.e2b.sandboxes.snapshots import DEFAULT_TAG, full_name

T = TypeVar("T")
Seconds = Annotated[int, Meta(ge=0, le=MAX_SECONDS)]
Retention = Annotated[int, Meta(ge=1, le=MAX_SECONDS)]

_DEFAULT_TIMEOUT = 300
_REMEMBERED_KEYS = 1000


class _Body(msgspec.Struct, rename="camel", kw_only=True):
    pass


class _Network(_Body):
    allow_out: list[str] | None = None
    deny_out: list[str] | None = None
    internet: bool | None = field(default=None, name="allow_internet_access")
    rules: Any = None
    egress_proxy: Any = None

    def egress(self, internet: bool | None) -> Egress:
        if self.rules or self.egress_proxy:
            raise not_served("network rules or an egress proxy. A template's secrets can put a key in a header")
        return Egress(internet, self.allow_out, self.deny_out)


class _Sized(_Body):
    timeout: Seconds = _DEFAULT_TIMEOUT
    cpu_count: int = 0
    memory_mib: int = field(default=0, name="memoryMB")

    def check_fits(self, machine: Machine) -> None:
        if self.cpu_count > machine.cpus or self.memory_mib > machine.memory_mib:
            size = f"cpus={machine.cpus} and memory_mib={machine.memory_mib}"
            raise Refusal(400, f"A sandbox has the size of its template, and this one has {size}")


class _AutoResume(_Body):
    enabled: bool = False


class _Create(_Sized):
    template: str = field(default=templates.BASE, name="templateID")
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None
    internet: bool | None = field(default=None, name="allow_internet_access")
    network: _Network | None = None
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: _AutoResume | None = None
    paused_retention_seconds: Retention | None = None
    mcp: Any = None
    iam: Any = None
    volume_mounts: Any = None


class _Connect(_Sized):
    memory: bool = True


class _Copy(_Body):
    memory: bool = True
    name: str | None = None
    count: Annotated[int, Meta(ge=1, le=MAX_FORKS)] = 1
    timeout: Seconds = _DEFAULT_TIMEOUT


class _Timeout(_Body):
    timeout: Seconds


class _Refresh(_Body):
    duration: Seconds = 15


class _Retain(_Body):
    paused_retention_seconds: Retention | None


def routes(gate: Gate) -> list[Route]:
    once, one = _Once(), "/sandboxes/{id}"
    return [
        *(gate.to_api("POST", f"{version}/sandboxes", once(_create)) for version in ("", "/v2")),
        *(gate.to_api("POST", path, _connect) for path in (f"{one}/connect", f"/v2{one}/connect", f"{one}/resume")),
        gate.to_api("DELETE", one, _kill),
        gate.to_api("POST", f"{one}/pause", _pause),
        gate.to_api("POST", f"{one}/timeout", _set_timeout),
        gate.to_api("POST", f"{one}/refreshes", _refresh),
        gate.to_api("PUT", f"{one}/paused-retention", _set_retention),
        gate.to_api("PUT", f"{one}/network", _set_network),
        gate.to_api("POST", f"{one}/fork", once(_fork)),
        gate.to_api("POST", f"{one}/snapshots", once(_snapshot)),
        gate.to_api("DELETE", "/templates/{id:path}", _delete_snapshot),
    ]


class _Once:
    """Gives a repeated request, known by its Idempotency-Key, what the first one made."""

    def __init__(self) -> None:
        self._made: dict[str, tuple[int, asyncio.Future[Any]]] = {}

    def __call__(
        self, make: Callable[[Fleet, str, bytes], Awaitable[Any]]
    ) -> Callable[[Fleet, Exchange], Awaitable[None]]:
        async def handle(fleet: Fleet, exchange: Exchange) -> None:
            body, sandbox_id = await exchange.body(MAX_API_BODY_BYTES), exchange.request.path_params.get("id", "")
            key, request = exchange.headers.get("idempotency-key"), hash((make, sandbox_id, body))
            if key is None:
                return await exchange.reply(await make(fleet, sandbox_id, body), 201)
            if key not in self._made:
                self._made[key] = (request, asyncio.ensure_future(make(fleet, sandbox_id, body)))
                if len(self._made) > _REMEMBERED_KEYS:
                    del self._made[next(iter(self._made))]
            first_request, making = self._made[key]
            if first_request != request:
                raise Refusal(409, "That idempotency key was used for another request")
            try:
                made = await making
            except Exception:
                self._made.pop(key, None)
                raise
            return await exchange.reply(made, 201)

        return handle


async def _read(exchange: Exchange, kind: type[T]) -> tuple[str, T]:
    return exchange.request.path_params["id"], decode(await exchange.body(MAX_API_BODY_BYTES), kind)


async def _create(fleet: Fleet, _: str, body: bytes) -> Any:
    wish = decode(body, _Create)
    for what, given in {"MCP gateways": wish.mcp, "workload identity": wish.iam, "volumes": wish.volume_mounts}.items():
        if given:
            raise not_served(what)
    snapshot = fleet.snapshots.by_id.get(full_name(wish.template))
    contents = snapshot.contents if snapshot else Contents(wish.template.removesuffix(f":{DEFAULT_TAG}"))
    record = SandboxRecord(
        origin=snapshot.id if snapshot else contents.template,
        contents=replace(contents, env=contents.env | (wish.env_vars or {})),
        metadata=wish.metadata or {},
        egress=(wish.network or _Network()).egress(wish.internet),
        timeout=wish.timeout,
        auto_pause=wish.auto_pause,
        auto_pause_memory=wish.auto_pause_memory,
        auto_resume=bool(wish.auto_resume and wish.auto_resume.enabled),
        retention=wish.paused_retention_seconds,
    )
    Machine(env=record.contents.env)  # Checks the variables now, and not at each command.
    wish.check_fits(fleet.machine(contents, record.egress))
    return descriptions.access(fleet, await fleet.create(record))


async def _connect(fleet: Fleet, exchange: Exchange) -> None:
    sandbox_id, wish = await _read(exchange, _Connect)
    async with fleet.holding(sandbox_id) as sandbox:
        wish.check_fits(fleet.machine(sandbox.record.contents, sandbox.record.egress))
        if was_running := sandbox.run is not None:
            await fleet.amend(sandbox, ends=max(sandbox.record.ends, now() + timedelta(seconds=wish.timeout)))
        else:
            await fleet.resume(sandbox, wish.timeout, memory=wish.memory)
    await exchange.reply(descriptions.access(fleet, sandbox), 200 if was_running else 201)


async def _kill(fleet: Fleet, exchange: Exchange) -> None:
    async with fleet.holding(exchange.request.path_params["id"]) as sandbox:
        await fleet.kill(sandbox)
    await exchange.reply()


async def _pause(fleet: Fleet, exchange: Exchange) -> None:
    sandbox_id, wish = await _read(exchange, _Copy)
    async with fleet.holding(sandbox_id) as sandbox:
        await fleet.pause(sandbox, memory=wish.memory)
    await exchange.reply()


async def _set_timeout(fleet: Fleet, exchange: Exchange) -> None:
    sandbox_id, wish = await _read(exchange, _Timeout)
    async with fleet.holding(sandbox_id) as sandbox:
        running(sandbox)
        await fleet.amend(sandbox, ends=now() + timedelta(seconds=wish.timeout))
    await exchange.reply()


async def _refresh(fleet: Fleet, exchange: Exchange) -> None:
    sandbox_id, wish = await _read(exchange, _Refresh)
    async with fleet.holding(sandbox_id) as sandbox:
        running(sandbox)
        await fleet.amend(sandbox, ends=max(sandbox.record.ends, now() + timedelta(seconds=wish.duration)))
    await exchange.reply()


async def _set_retention(fleet: Fleet, exchange: Exchange) -> None:
    sandbox_id, wish = await _read(exchange, _Retain)
    async with fleet.holding(sandbox_id) as sandbox:
        ends = sandbox.record.ends if sandbox.run else now()
        await fleet.amend(sandbox, retention=wish.paused_retention_seconds, ends=ends)
    await exchange.reply()


async def _set_network(fleet: Fleet, exchange: Exchange) -> None:
    sandbox_id, wish = await _read(exchange, _Network)
    egress = wish.egress(wish.internet)
    async with fleet.holding(sandbox_id) as sandbox:
        running(sandbox)
        record = sandbox.record
        # A box keeps the network that it started with, so another takes its place.
        if moves := fleet.machine(record.contents, egress) != fleet.machine(record.contents, record.egress):
            await fleet.pause(sandbox)
        await fleet.amend(sandbox, egress=egress)
        if moves:
            await fleet.resume(sandbox, (record.ends - now()).total_seconds())
    await exchange.reply()


async def _fork(fleet: Fleet, sandbox_id: str, body: bytes) -> Any:
    wish = decode(body, _Copy)
    async with fleet.holding(sandbox_id) as sandbox:
        forks = await fleet.fork(sandbox, wish.count, wish.timeout)
    return [{"sandbox": descriptions.access(fleet, each)} for each in forks]


async def _snapshot(fleet: Fleet, sandbox_id: str, body: bytes) -> Any:
    wish = decode(body, _Copy)
    snapshot_id = full_name(wish.name or new_id())
    name, _, tag = snapshot_id.partition(":")
    if not (templates.NAME.fullmatch(name) and templates.NAME.fullmatch(tag)):
        raise Refusal(400, f"A snapshot's name and tag have only letters, digits, '.', '_' and '-': {wish.name!r}")
    if name in fleet.templates:
        raise Refusal(409, f"{name} is the name of a template")
    if len(fleet.snapshots.by_id) >= MAX_SNAPSHOTS and snapshot_id not in fleet.snapshots.by_id:
        raise Refusal(429, f"This server may keep {MAX_SNAPSHOTS} snapshots")
    async with fleet.holding(sandbox_id) as sandbox:
        stored = await running(sandbox).box.aio.snapshot()
        contents = replace(sandbox.record.contents, snapshot=stored.id, memory=wish.memory)
        record = SnapshotRecord(id=snapshot_id, named=bool(wish.name), sandbox_id=sandbox_id, contents=contents)
        await fleet.snapshots.put(record)
    return descriptions.snapshot(record)


async def _delete_snapshot(fleet: Fleet, exchange: Exchange) -> None:
    name = exchange.request.path_params["id"]
    if name == "tags" or name in fleet.templates:
        raise not_served("changes to templates. A template is a machine in the server's TOML file")
    await fleet.snapshots.delete(name)
    await exchange.reply()
