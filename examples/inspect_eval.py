"""An evaluation in Inspect, with a pristine VM for each sample. Inspect's mock model plays the agent.

pip install ".[inspect]"
python examples/inspect_eval.py
inspect eval examples/inspect_eval.py --model anthropic/NAME    # With a real model.
"""

import sys

from inspect_ai import Task, eval, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessage, ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash

LOGS = {"monday.log": "ok\nERROR disk\nok\n", "tuesday.log": "ERROR disk\nERROR network\n", "friday.log": "ok\n"}


@task
def count_errors() -> Task:
    """Each sample has one log. If a VM were used twice, the agent would find two, and its count would be wrong."""
    question = "How many lines of the *.log files in the current folder have the word ERROR?"
    return Task(
        dataset=[Sample(question, target=str(text.count("ERROR")), files={name: text}) for name, text in LOGS.items()],
        solver=[use_tools(bash(timeout=60)), generate()],
        scorer=includes(),
        sandbox="boxwood",
    )


def scripted(messages: list[ChatMessage], *_: object) -> ModelOutput:
    """Runs one command, and then answers with what it printed."""
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm", messages[-1].text.strip())
    else:
        output = ModelOutput.for_tool_call("mockllm", "bash", {"command": "cat *.log | grep -c ERROR"})
    output.usage = ModelUsage()  # Or the mock would download a tokenizer to count with.
    return output


if __name__ == "__main__":
    (log,) = eval(count_errors(), model=get_model("mockllm/model", custom_outputs=scripted), display="plain")
    for sample in log.samples or ():
        print(f"sample {sample.id}: answered {sample.output.completion}, expected {sample.target}")
    sys.exit(log.status != "success")
