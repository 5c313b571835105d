"""A smolagents agent whose code runs in a Boxwood VM, through smolagents' own executor for E2B.

pip install smolagents e2b-code-interpreter
boxwood serve                      # Then, in another shell, the `export` line that it prints.
python examples/smolagents_e2b.py
"""

import os
import sys

from smolagents import ChatMessage, CodeAgent, Model

STEPS = [
    "import os\nprimes = [n for n in range(2, 50) if all(n % d for d in range(2, n))]\nprint(len(primes), 'primes')",
    "final_answer({'sum': sum(primes), 'folder': os.getcwd()})",
]


class ScriptedModel(Model):
    """Stands in for a language model. Any of smolagents' models can take its place."""

    def __init__(self) -> None:
        super().__init__(model_id="scripted")
        self._steps = iter(STEPS)

    def generate(self, messages: list[ChatMessage], **_: object) -> ChatMessage:
        return ChatMessage(role="assistant", content=f"<code>\n{next(self._steps)}\n</code>")


if __name__ == "__main__":
    if not (os.environ.get("E2B_API_URL") and os.environ.get("E2B_SANDBOX_URL")):
        sys.exit("Set E2B_API_URL and E2B_SANDBOX_URL as `boxwood serve` says, or this would use E2B's cloud.")
    with CodeAgent(tools=[], model=ScriptedModel(), executor_type="e2b", max_steps=len(STEPS)) as agent:
        print("The answer:", agent.run("Add up the primes below 50, and say where you did it."))
