"""Carries out a control client's requests about keys and stored dead letters."""

from boxwood.actors.errors import NoSuchActor
from boxwood.actors.host.reporting.excerpt import Excerpt
from boxwood.supervisors.control import protocol
from boxwood.supervisors.control.peer import Peer
from boxwood.supervisors.durable.dead_letters import DeadLetters
from boxwood.supervisors.durable.tree_state import TreeState
from boxwood.supervisors.handle import RunningTree
from boxwood.supervisors.keyed.handle import KeyedHandle


def carry_out(
    runtime: RunningTree, state: TreeState | None, request: protocol.Keys | protocol.DeadLetters, peer: Peer
) -> None:
    if isinstance(request, protocol.Keys):
        _keys(runtime, request, peer)
    else:
        _dead_letters(runtime, DeadLetters(runtime.router, state), request, peer)


def _keys(runtime: RunningTree, request: protocol.Keys, peer: Peer) -> None:
    keyed, awake = KeyedHandle(runtime, request.name), runtime.router.addresses
    keys = keyed.keys()
    if unknown := {*request.sleep, *request.delete}.difference(keys):
        raise NoSuchActor(f"{keyed.name} has no key {min(unknown)!r}")
    for key in request.sleep:
        keyed.sleep(key)
    for key in request.delete:
        keyed.delete(key)
    if not (request.sleep or request.delete):
        peer.give(*({"key": key, "awake": f"{keyed.name}/{key}" in awake} for key in keys))


def _dead_letters(runtime: RunningTree, letters: DeadLetters, request: protocol.DeadLetters, peer: Peer) -> None:
    for letter_id in request.resend:
        letters.resend(letter_id)
    for letter_id in request.delete:
        letters.delete(letter_id)
    if not (request.resend or request.delete):
        secrecy = runtime.router.secrecy.with_environment()
        for letter in letters:
            row = vars(letter).copy()
            excerpt = Excerpt(row.pop("_payload"), secrecy)
            reason = secrecy.including(excerpt.withheld).line(letter.reason)
            peer.give(row | {"time": letter.time.timestamp(), "reason": reason, "message": excerpt.text})
