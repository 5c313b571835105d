"""A coder, a reviewer and a tester, each in its own VM.

    boxwood run examples/pipeline.py

The coder's drafts are scripted: one is wrong, one takes down the tester's whole VM, and one is
right. The exit code is 0 only if a draft was approved.
"""

import ast
import sys
import textwrap

from boxwood import ActorCrashed, Box, Child, Message, Supervisor

TASK = "Write median(numbers), for a list of any length but zero."
TESTS = """
assert median([3, 1, 2]) == 2, "the middle of an odd list"
assert median([4, 1, 3, 2]) == 2.5, "the mean of the middle two of an even list"
"""
WRONG = """
def median(numbers):
    return sorted(numbers)[len(numbers) // 2]
"""
# Under `--isolation process` the kernel is your own, so there this draft kills only its processes.
DESTRUCTIVE = """
def median(numbers):
    import os, pathlib
    if b"boxwood.guest.init" in pathlib.Path("/proc/1/cmdline").read_bytes():
        pathlib.Path("/proc/sysrq-trigger").write_text("c")  # Panic the kernel.
    os.killpg(0, 9)
"""
RIGHT = """
def median(numbers):
    ordered = sorted(numbers)
    middle = len(ordered) // 2
    return (ordered[middle] + ordered[~middle]) / 2
"""


class Review(Message):
    task: str
    code: str
    tests: str


class Verdict(Message):
    approved: bool
    feedback: str


class RunTests(Message):
    code: str
    tests: str


class Outcome(Message):
    passed: bool
    output: str


class Complete(Message):
    approved: bool
    drafts: int


class Agent(Box):
    def on_start(self) -> None:
        self.subscribe("pipeline_complete")

    def on_event(self, topic: str, data: Complete) -> None:
        result = "approved" if data.approved else "nothing approved"
        print(f"heard {topic} from {self.sender}: {result} after {data.drafts} drafts")


class Tester(Agent):
    def on_receive(self, message: RunTests) -> Outcome:
        print("running the tests")
        try:
            exec(message.code + message.tests, {})
        except AssertionError as failure:  # Anything worse is a crash, and gets a clean machine.
            return Outcome(False, f"failed on {failure}")
        return Outcome(True, "all tests passed")


class Reviewer(Agent):
    def on_receive(self, message: Review) -> Verdict:
        try:
            statements = ast.parse(message.code).body
        except SyntaxError as error:
            return Verdict(False, f"it does not parse: {error}")
        if not any(isinstance(statement, ast.FunctionDef) for statement in statements):
            return Verdict(False, "it defines no function")
        print("the structure is fine; asking the tester")
        try:
            outcome = self.ref("tester").ask(RunTests(message.code, message.tests), reply=Outcome)
        except ActorCrashed as crash:
            return Verdict(False, f"it took the tester down: {crash.exit}")
        return Verdict(outcome.passed, outcome.output)


class Coder(Agent):
    def __init__(self, drafts: list[str]) -> None:
        self.drafts = drafts

    def on_ready(self) -> None:
        print(f"task: {TASK}")
        print(f"my {len(self.drafts)} drafts are scripted; no model writes them")
        for number, draft in enumerate(self.drafts, 1):
            print(f"draft {number}:{textwrap.indent(draft.rstrip(), '    ')}")
            verdict = self.ref("reviewer").ask(Review(TASK, draft, TESTS), timeout=120, reply=Verdict)
            print(f"draft {number} {'approved' if verdict.approved else 'rejected'}: {verdict.feedback}")
            if verdict.approved:
                self.publish("pipeline_complete", Complete(True, number))
                return
        self.publish("pipeline_complete", Complete(False, len(self.drafts)))

    def on_event(self, topic: str, data: Complete) -> None:
        super().on_event(topic, data)
        self.stop(0 if data.approved else 1)


def pipeline(drafts: list[str]) -> Supervisor:
    return Supervisor(
        "pipeline",
        [
            Child("tester", Tester, handler_timeout=20),
            Child("reviewer", Reviewer),
            # When the coder has finished, so has the tree, with the coder's exit code.
            Child("coder", Coder, args=[drafts], restart="transient", significant=True),
        ],
        auto_shutdown="any_significant",
    )


tree = pipeline([WRONG, DESTRUCTIVE, RIGHT])

if __name__ == "__main__":
    import os

    os.execv(sys.executable, [sys.executable, "-m", "boxwood", "run", __file__, *sys.argv[1:]])
