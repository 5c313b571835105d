"""Every strategy, on agents that work out whether a number is prime. None of them needs a model.

    python examples/strategies.py [NUMBER]

561, the default, fools Fermat's test. One agent is a box that always crashes.
"""

import argparse
import logging
import math
import os
from typing import Any

import boxwood
from boxwood import Actor, Box, Child, Supervisor, System
from boxwood.agents.strategies import (
    Adaptive,
    AgentResult,
    Conditional,
    Debate,
    Parallel,
    Refinement,
    Sequential,
    Strategy,
    Teaching,
)

Context = dict[str, Any]


class Fermat(Actor):
    """Quick, and sure only when it says no. In a debate it gives way to anyone surer."""

    def on_receive(self, context: Context) -> AgentResult:
        number = context["number"]
        if sure := [opinion for opinion in context.get("opinions", []) if opinion["confidence"] == 1]:
            return AgentResult(output=sure[0]["output"], confidence=0.9)
        if number > 2 and pow(2, number - 1, number) != 1:
            return AgentResult(output="composite")
        return AgentResult(output="prime", confidence=0.6)


class Divider(Box):
    def on_receive(self, context: Context) -> str:  # A plain reply is a success, with a confidence of 1.
        number = context["number"]
        return "prime" if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)) else "composite"


class Crasher(Box):
    def on_receive(self, context: Context) -> None:
        os.abort()


class Sizer(Actor):
    """Says how far the quick test can be trusted: the first number that fools it is 341."""

    def on_receive(self, context: Context) -> AgentResult:
        return AgentResult(output="small") if context["number"] < 341 else AgentResult(output="large", confidence=0.5)


class Writer(Actor):
    def on_receive(self, context: Context) -> str:
        if "opinions" in context:
            verdict = max(context["opinions"], key=lambda opinion: opinion["confidence"])["output"]
        else:
            verdict = context["previous_output"]["final_output"]
        return f"{context['number']} is {verdict}"


AGENTS = [Fermat, Divider, Crasher, Sizer, Writer]
tree = Supervisor("agents", [Child(cls.__name__.lower(), cls) for cls in AGENTS], max_restarts=10)


def strategies(system: System) -> list[Strategy]:
    fermat, divider, crasher, sizer, writer = (system.ref(cls.__name__.lower()) for cls in AGENTS)
    teaching = Teaching([fermat, divider])
    return [
        Sequential([fermat, divider]),
        Parallel([fermat, divider, crasher], timeout=30),
        Debate([fermat, divider, crasher], rounds=2, synthesizer=writer),
        teaching,
        Refinement([teaching, writer]),  # A strategy is an agent too.
        Adaptive(sizer, {"CHEAP": fermat, "PREMIUM": divider}),
        Conditional(lambda context: context["number"] % 2 == 0, then=fermat, otherwise=divider),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("number", type=int, nargs="?", default=561)
    number = parser.parse_args().number
    if not 2 <= number <= 10**12:
        parser.error("the number must be from 2 to 10**12")
    logging.basicConfig(level=logging.ERROR)  # Crashes are results here, not news.
    with boxwood.start(tree) as system:
        for strategy in strategies(system):
            result = strategy.run({"number": number})
            print(f"{strategy.name}: {'succeeded' if result.success else 'failed'} in {result.total_duration:.2f} s")
            for each in result.outputs:
                said = f"{each.output!r} (confidence {each.confidence:g})" if each.success else each.error
                print(f"    {each.agent_id}: {said}")


if __name__ == "__main__":
    main()
