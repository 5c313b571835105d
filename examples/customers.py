"""An agent for each customer, made on demand from an asyncio program.

    python examples/customers.py

Each agent has its own VM and keeps its customer's basket in a checkpoint. The basket survives
the agent's crashes, and this program's end: run it again, and the baskets grow.
"""

import argparse
import asyncio
import logging

import boxwood
from boxwood import ActorCrashed, Allow, Box, Child, Message, Ref, Supervisor, System


class Add(Message):
    item: str


class Script(Message):
    """Code of the customer's own, which may change `basket`, or do anything else."""

    code: str


class Basket(Message):
    items: list[str] = []  # noqa: RUF012 - msgspec copies the default


class Agent(Box):
    def on_start(self) -> None:
        self.basket = self.last_checkpoint(Basket, default=Basket())

    def on_receive(self, message: Add | Script) -> Basket:
        match message:
            case Add(item):
                self.basket.items.append(item)
            case Script(code):
                exec(code, {"basket": self.basket.items})
        self.checkpoint(self.basket)  # Before the reply, so that what a customer was told is never lost.
        return self.basket


async def agent_for(system: System, customer: str) -> Ref:
    # An empty Allow keeps one customer's code from sending to another's agent.
    child = Child(f"agent.{customer}", Agent, handler_timeout=10, allow=Allow())
    return await asyncio.to_thread(system.supervisor("agents").start_child, child, exist_ok=True)


async def serve(system: System, customer: str, requests: list[Add | Script]) -> Basket:
    basket = Basket()
    for request in requests:
        agent = await agent_for(system, customer)
        try:
            basket = await agent.aio.ask(request, reply=Basket)
            print(f"{customer}: {request} -> {basket.items}")
        except ActorCrashed as crash:
            print(f"{customer}: {request} crashed the agent: {crash.exit}")
    return basket


async def main(state_dir: str | None) -> None:
    visits: dict[str, list[Add | Script]] = {
        "ada": [Add("tea"), Add("scones"), Script("basket.sort()")],
        "grace": [Add("coffee"), Script("basket.clear(); import os; os._exit(1)"), Add("cake")],
    }
    # The budget is shared by all of the agents, so it is set for many customers crashing theirs.
    async with boxwood.start(Supervisor("agents", [], max_restarts=1000), state_dir=state_dir) as system:
        baskets = await asyncio.gather(*(serve(system, customer, requests) for customer, requests in visits.items()))
    for customer, basket in zip(visits, baskets, strict=True):
        print(f"{customer} has {len(basket.items)} items")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--state-dir", help="where the baskets are kept (default: Boxwood's state folder)")
    logging.basicConfig(level=logging.ERROR)
    asyncio.run(main(parser.parse_args().state_dir))
