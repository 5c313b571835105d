"""A supervisor's decisions, in the words of a crash report. Each text follows the supervisor's name."""

from collections.abc import Sequence

from boxwood.actors.host.reporting.report import Verdict
from boxwood.supervisors.declarations import Declaration
from boxwood.supervisors.policy import Budget

_MAX_NAMED = 8

WAS_STOPPING = Verdict("none", "was already stopping it")
IS_STOPPING = Verdict("none", "is stopping, and does not restart it")
CANNOT_START = Verdict("none", "cannot start without it, and fails in turn")
REPLACES = Verdict("restart", "was replacing it, and restarts it now at no cost to its budget")
RESTARTS_FOR_MAIL = Verdict("restart", "is stopping it, but first restarts it for the mail that is left")
START_FAILED = Verdict("none", "does not try again: whoever started it gets StartFailed")


def restarts(budget: Budget | None, seconds: float, others: Sequence[Declaration]) -> Verdict:
    """`budget` is None if this restart costs nothing."""
    siblings = [each.name for each in others if each.restart != "temporary"]
    dropped = [each.name for each in others if each.restart == "temporary"]
    text = f"restarts it after a backoff of {seconds:g} s" if seconds else "restarts it now"
    text += f", with {_names(siblings)}" if siblings else ""
    text += f", and stops {_names(dropped)} for good" if dropped else ""
    if budget is None:
        return Verdict("restart", f"{text}, at no cost to its budget", seconds, tuple(siblings))
    used, allowed = len(budget.spent_at), budget.max_restarts
    text += f" (restart {used} of the {allowed} allowed in {budget.window:g} s)"
    return Verdict("restart", text, seconds, tuple(siblings), used, allowed)


def restarts_with(sibling: str) -> Verdict:
    return Verdict("restart", f"was already restarting it with {sibling}", siblings=(sibling,))


def gives_up(budget: Budget, why: str) -> Verdict:
    text = f"gives up, since {why}, and stops all of its children"
    return Verdict("give_up", text, restarts_used=budget.max_restarts, max_restarts=budget.max_restarts)


def leaves_down(restart: str, *, ends: bool) -> Verdict:
    why = f", since it is {restart}" if restart == "temporary" else ""
    return Verdict("none", f"does not restart it{why}{', and ends with it' if ends else ''}")


def _names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more
