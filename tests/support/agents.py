"""Agents for the tests of strategies and of the tool loop."""

import os
import pathlib
import threading

from boxwood import Actor, Box, Supervisor
from boxwood.agents.compile_loop import CompileLoop, compile_tool
from boxwood.agents.models import Model
from boxwood.agents.strategies import AgentResult, Parallel
from boxwood.agents.tools import run_agent

# Never started. A user's file declares its tree like this, and so must work in a guest with no SDK and no key.
tree = Supervisor("declared", [Model("openai:m").child(), CompileLoop("model", "true", folder="nowhere").child()])


class Scripted(Actor):
    """Tells the probe each context, and then does what the context has under its name."""

    def on_receive(self, context: dict):
        self.ref("probe").ask(context)
        match context.get(self.name, {}):
            case "raise":
                raise KeyError("broken")
            case "hold":
                self.ref("gate").ask(None, timeout=None)
            case "block":
                threading.Event().wait()
            case {"reply": reply}:
                return reply
            case fields:
                return AgentResult(**{"output": f"from {self.name}", **fields})
        return None


class ScriptedBox(Scripted, Box):
    pass


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


class Parent(Box):
    """Uses a model, tools and a strategy from inside its box."""

    def on_receive(self, prompt: str | dict):
        if isinstance(prompt, dict):
            return Parallel([self.ref("a"), self.ref("b")]).run(prompt)

        def look_around() -> str:
            return f"{os.uname().nodename} {os.environ} {pathlib.Path('/proc/1/environ').read_bytes()}"

        return run_agent(self.ref("model"), prompt, [add, look_around, compile_tool(self.ref("compile_loop"))])
