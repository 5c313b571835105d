"""Looking up sandboxes, snapshots and templates."""

import functools
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import parse_qsl, unquote

import msgspec
from starlette.routing import Route

from boxwood.e2b.errors import Refusal
from boxwood.e2b.http.exchange import Exchange
from boxwood.e2b.limits import MAX_SANDBOXES
from boxwood.e2b.routes import descriptions
from boxwood.e2b.routes.gate import Gate
from boxwood.e2b.sandboxes.fleet import Fleet, Sandbox
from boxwood.e2b.sandboxes.snapshots import full_name

T = TypeVar("T")


class _Query(msgspec.Struct, rename="camel"):
    limit: Annotated[int, msgspec.Meta(ge=1)] = 100
    next_token: str | None = None
    order: Literal["asc", "desc"] = "desc"
    metadata: str = ""
    started_after: Annotated[datetime, msgspec.Meta(tz=True)] | None = None
    template: str | None = None
    name: str | None = None
    sandbox_id: str | None = msgspec.field(default=None, name="sandboxID")


def routes(gate: Gate) -> list[Route]:
    return [
        gate.to_api("GET", "/sandboxes", functools.partial(_sandboxes, state="running", limit=MAX_SANDBOXES)),
        gate.to_api("GET", "/v2/sandboxes", _sandboxes),
        gate.to_api("GET", "/sandboxes/{id}", _sandbox),
        gate.to_api("GET", "/snapshots", _snapshots),
        gate.to_api("GET", "/templates/aliases/{name:path}", _template),
    ]


async def _sandbox(fleet: Fleet, exchange: Exchange) -> None:
    async with fleet.holding(exchange.request.path_params["id"]) as sandbox:
        detail = descriptions.detail(fleet, sandbox)
    await exchange.reply(detail)


async def _sandboxes(fleet: Fleet, exchange: Exchange, state: str = "running,paused", **defaults: Any) -> None:
    query = _query(exchange, **defaults)
    states = set((",".join(exchange.query.getlist("state")) or state).split(","))
    if unknown := states - {"running", "paused"}:
        raise Refusal(400, f"A state is running or paused, not {unknown.pop()!r}")
    # The SDKs quote each key and value, and then the pairs.
    metadata = {(unquote(key), unquote(value)) for key, value in parse_qsl(query.metadata, keep_blank_values=True)}

    def matches(sandbox: Sandbox) -> bool:
        record = sandbox.record
        return (
            ("running" if sandbox.run else "paused") in states
            and metadata <= record.metadata.items()
            and (query.started_after is None or record.started >= query.started_after)
            and (query.template is None or full_name(query.template) == full_name(record.origin))
        )

    found = {_place(each.record.started, each.record.id): each for each in fleet.by_id.values() if matches(each)}
    await _reply_with_page(exchange, query, found, functools.partial(descriptions.summary, fleet))


async def _snapshots(fleet: Fleet, exchange: Exchange) -> None:
    query = _query(exchange)
    named: Iterable[Any] = fleet.snapshots.named(query.name) if query.name else fleet.snapshots.by_id.values()
    found = {_place(each.created, each.id): each for each in named if query.sandbox_id in (None, each.sandbox_id)}
    await _reply_with_page(exchange, query, found, descriptions.snapshot)


async def _template(fleet: Fleet, exchange: Exchange) -> None:
    name = exchange.request.path_params["name"]
    if name not in fleet.templates and not fleet.snapshots.named(name):
        raise Refusal(404, f"The template '{name}' was not found")
    await exchange.reply({"templateID": name, "public": False})


def _query(exchange: Exchange, **defaults: Any) -> _Query:
    return msgspec.convert(defaults | dict(exchange.query), _Query, strict=False)


def _place(time: datetime, unique: str) -> str:
    """Text that sorts by time. It is also the token for the next page, which so stays right as items come and go."""
    return f"{time.astimezone(UTC):%Y%m%d%H%M%S%f}-{unique}"


async def _reply_with_page(
    exchange: Exchange, query: _Query, found: dict[str, T], describe: Callable[[T], Any]
) -> None:
    places = sorted(found, reverse=query.order == "desc")
    if last := query.next_token:
        places = [each for each in places if (each < last if query.order == "desc" else each > last)]
    page = places[: query.limit]
    headers = {"x-next-token": page[-1]} if len(places) > len(page) else {}
    await exchange.reply([describe(found[each]) for each in page], headers=headers)
