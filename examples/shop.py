"""The actors of shop.toml, which declares the tree."""

from pathlib import Path

from boxwood import Actor, ActorCrashed, Box, Message


class Quote(Message):
    item: str
    #: A customer's own discount rule: an expression in `price`, which may do anything at all.
    rule: str


class Pricer(Box):
    def on_receive(self, message: Quote) -> float:
        prices = dict(line.split() for line in Path("/prices/list.txt").read_text().splitlines())
        return float(eval(message.rule, {"price": float(prices[message.item])}))


class Clerk(Actor):
    def __init__(self, item: str, rules: list[str]) -> None:
        self.quotes = [Quote(item, rule) for rule in rules]

    def on_ready(self) -> None:
        for quote in self.quotes:
            try:
                print(f"{quote.item} at {quote.rule}: {self.ref('pricers').ask(quote):.2f}")
            except ActorCrashed as crash:
                print(f"{quote.item} at {quote.rule}: refused ({crash.exit.cause})")
        self.stop()
