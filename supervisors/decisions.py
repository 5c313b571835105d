"""A supervisor's decisions, in the words of a crash report. Each text follows the supervisor's name."""

from collections.abc import Sequence

from boxwood.actors.host.reporting.report import Decision
from boxwood.supervisors.declarations import Declaration
from boxwood.supervisors.policy import Budget

_MAX_NAMED = 8

WAS_STOPPING = Decision("none", "was already stopping it")
IS_STOPPING = Decision("none", "is stopping, and does not restart it")
CANNOT_START = Decision("none", "cannot start without it, and fails in turn")
REPLACES = Decision("restart", "was replacing it, and restarts it now at no cost to its budget")
RESTARTS_FOR_MAIL = Decision("restart", "is stopping it, but first restarts it for the mail that is left")
LETS_KEY_SLEEP = Decision("none", "lets it sleep until it has mail, at no cost to any budget")
GIVES_UP_ON_KEY = Decision("none", "lets it sleep, and answers all who wait for it with StartFailed")
START_FAILED = Decision("none", "does not try again: whoever started it gets StartFailed")


def restarts(budget: Budget | None, seconds: float, others: Sequence[Declaration]) -> Decision:
    """`budget` is None if this restart costs nothing."""
    siblings = [each.name for each in others if each.restart != "temporary"]
    dropped = [each.name for each in others if each.restart == "temporary"]
    text = f"restarts it after a backoff of {seconds:g} s" if seconds else "restarts it now"
    text += f", with {_names(siblings)}" if siblings else ""
    text += f", and stops {_names(dropped)} for good" if dropped else ""
    if budget is None:
        return Decision("restart", f"{text}, at no cost to its budget", seconds, tuple(siblings))
    used, allowed = len(budget.spent_at), budget.max_restarts
    text += f" (restart {used} of the {allowed} allowed in {budget.window:g} s)"
    return Decision("restart", text, seconds, tuple(siblings), used, allowed)


def restarts_with(sibling: str) -> Decision:
    return Decision("restart", f"was already restarting it with {sibling}", siblings=(sibling,))


def gives_up(budget: Budget, why: str) -> Decision:
    text = f"gives up, since {why}, and stops all of its children"
    return Decision("give_up", text, restarts_used=budget.max_restarts, max_restarts=budget.max_restarts)


def leaves_down(restart: str, *, ends: bool) -> Decision:
    why = f", since it is {restart}" if restart == "temporary" else ""
    return Decision("none", f"does not restart it{why}{', and ends with it' if ends else ''}")


def _names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more
