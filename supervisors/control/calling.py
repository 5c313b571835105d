"""Carries out a client's `call`: a message or a method, whose items go to the client as they come."""

import inspect
from concurrent.futures import Future
from typing import Any

import msgspec

from boxwood.actors import checks
from boxwood.actors.calls.methods import methods_of
from boxwood.actors.errors import AskTimeout, BadMessage, NotAllowed
from boxwood.actors.host.cells.host_context import HostContext
from boxwood.actors.host.mail.router import Router
from boxwood.actors.message import decode, decoder_for, encode
from boxwood.supervisors.control import protocol
from boxwood.supervisors.control.peer import Peer
from boxwood.transport.requests import AskMethod, OpenStream, ReadStream

_HANDLE = 0


def relay(router: Router, request: protocol.Call, cls: type | None, peer: Peer) -> bool:
    """False if nothing was done, because a plain message is better sent as an ask.

    A box may be too old to serve streams. And a stream's items do not wait for a durable actor's commit.
    """
    name, method, timeout = request.name, request.method, request.timeout
    if timeout is not None:
        checks.seconds("timeout", timeout, zero_ok=True)
    payload = encode(request.message) if method is None else _arguments(cls, method, request.message)
    context, has_begun = HostContext(router), False
    if router.find(name).mailbox.is_durable and not _streams(cls, method):
        if method is not None:
            _ask_method(context.call(AskMethod(name, payload, timeout, False, method, False)), peer)
        return method is not None
    try:
        context.call(OpenStream(name, payload, method, _HANDLE))
        while True:
            reading = context.call(ReadStream(_HANDLE, timeout, False))
            if not (batch := msgspec.msgpack.decode(peer.wait_for(reading), type=list[bytes])):
                return True
            has_begun = True
            peer.give(*(decode(decoder_for(Any), each, "the reply") for each in batch))
    except AskTimeout:  # Until an item has come, errors read as those of an ask.
        if has_begun:
            raise
        raise AskTimeout(f"{name} did not answer within {timeout:g} s") from None
    except BadMessage as error:
        if has_begun:
            raise
        raise BadMessage(str(error).replace(", an item ", ", the reply ", 1)) from None
    except NotAllowed:
        if has_begun or method is not None:
            raise
        return False
    finally:
        context.streams.close_all()


def _streams(cls: type | None, method: str | None) -> bool:
    if cls is None:
        return False
    if method is not None:
        return method in methods_of(cls) and methods_of(cls)[method].streams
    hook = inspect.unwrap(cls.on_receive)  # type: ignore[attr-defined]
    return inspect.isgeneratorfunction(hook) or inspect.isasyncgenfunction(hook)


def _ask_method(answer: Future[bytes], peer: Peer) -> None:
    try:
        peer.give(decode(decoder_for(Any), peer.wait_for(answer), "the reply"))
    finally:
        answer.cancel()


def _arguments(cls: type | None, method: str, given: Any) -> bytes:
    checks.name("a method's name", method)
    if not isinstance(given, list | dict | None):
        raise BadMessage(f"the arguments of {method} must be a JSON object, by name, or an array, by position")
    args, kwargs = (tuple(given), {}) if isinstance(given, list) else ((), given or {})
    if cls is None and args:
        raise BadMessage(f"the parameters of {method} are not known until its actor has started; give them by name")
    if cls is not None and (known := methods_of(cls).get(method)):
        return known.encode_call(args, kwargs)
    return encode(kwargs)  # If there is no such method, the actor says which it has.
