"""An agent for each customer, in its own VM, which sleeps between visits and outlives this program.

    python examples/customers.py

An agent keeps its basket in a plain variable, and saves nothing: its whole machine is stored with each message.
A crash takes it back to the last message that it finished. Run this again, and the baskets grow.
"""

import argparse
import asyncio
import logging
import uuid

import boxwood
from boxwood import ActorCrashed, Allow, Box, Keyed, Supervisor, System, exposed


class Agent(Box):
    def on_start(self) -> None:
        self.basket: list[str] = []

    @exposed
    def run(self, code: str) -> list[str]:
        """Run code of the customer's own, which may change `basket`, or do anything else."""
        exec(code, {"basket": self.basket})
        return self.basket


# An empty Allow keeps one customer's code from sending to another's agent.
agents = Keyed("customers", Agent, idle=60, keep="machine", durable=True, handler_timeout=10, allow=Allow())
tree = Supervisor("shop", [agents])


async def serve(system: System, customer: str, requests: list[str]) -> list[str]:
    basket = []
    for code in requests:
        # With a key, a request that is sent twice, as by a client that missed the reply, takes effect once.
        agent = system.ref(f"customers/{customer}").proxy(Agent, key=str(uuid.uuid4()), timeout=120)
        try:
            basket = await agent.run.aio(code)
            assert await agent.run.aio(code) == basket
            print(f"{customer}: {code} -> {basket}")
        except ActorCrashed as crash:
            print(f"{customer}: {code} crashed the agent: {crash.exit}")
    return basket


async def main(state_dir: str | None) -> None:
    visits = {
        "ada": ["basket += ['tea', 'scones']", "basket.sort()"],
        "grace": ["basket.append('coffee')", "basket.clear(); import os; os._exit(1)", "basket.append('cake')"],
    }
    async with boxwood.start(tree, state_dir=state_dir) as system:
        baskets = await asyncio.gather(*(serve(system, customer, requests) for customer, requests in visits.items()))
        print("the shop knows", await system.keyed("customers").aio.keys())
    for customer, basket in zip(visits, baskets, strict=True):
        print(f"{customer} has {len(basket)} items")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--state-dir", help="where the agents are kept (default: Boxwood's state folder)")
    logging.basicConfig(level=logging.ERROR)
    asyncio.run(main(parser.parse_args().state_dir))
