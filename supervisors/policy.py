"""What a supervisor decides, as pure functions of its state, an event and the clock."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from boxwood.supervisors.declarations import AutoShutdown, Backoff, Restart, Strategy
from boxwood.transport.exit import Exit, is_clean

T = TypeVar("T")


def restart_due(restart: Restart, exit: Exit) -> bool:
    match restart:
        case "permanent":
            return True
        case "transient":
            return not is_clean(exit)
        case "temporary":
            return False


def restart_group(strategy: Strategy, children: Sequence[T], dead: T) -> list[T]:
    """Those to stop in reverse and then start in order, when `dead` is due a restart."""
    match strategy:
        case "one_for_one":
            return [dead]
        case "one_for_all":
            return list(children)
        case "rest_for_one":
            return list(children[children.index(dead) :])


def shuts_down(auto_shutdown: AutoShutdown, *, others_remain: bool) -> bool:
    """Does the supervisor end, now that a significant child has finished?"""
    match auto_shutdown:
        case "never":
            return False
        case "any_significant":
            return True
        case "all_significant":
            return not others_remain


@dataclass(frozen=True)
class Budget:
    max_restarts: int
    window: float
    spent_at: tuple[float, ...] = ()

    def spend(self, now: float, failed_starts: int = 0) -> "Budget | None":
        """The budget after one more restart, or None if that is one too many.

        A run of failed starts counts whole, however slow: by the window alone, a machine that
        takes seconds to fail would be tried for ever.
        """
        recent = tuple(time for time in self.spent_at if now - time <= self.window)
        if max(len(recent), failed_starts) >= self.max_restarts:
            return None
        return replace(self, spent_at=(*recent, now))


def streak_after(streak: int, uptime: float, window: float) -> int:
    """How many times in a row a child has now ended. Staying up for a whole window clears the record."""
    return 1 if uptime >= window else streak + 1


def delay(backoff: Backoff | None, streak: int) -> float:
    return min(backoff.maximum, backoff.initial * 2.0 ** min(streak - 1, 100)) if backoff else 0
