"""A pykka actor: a thread, which nothing restarts."""

import pykka

from contenders import method


class Echo(pykka.ThreadingActor):
    def on_receive(self, message: str) -> str:
        return message


def speed() -> method.Samples:
    actor = Echo.start()
    try:
        return {
            **method.calls(lambda: actor.ask(method.MESSAGE)),
            "rate": method.rates(lambda n: pykka.get_all([actor.ask(method.MESSAGE, block=False) for _ in range(n)])),
        }
    finally:
        actor.stop()
