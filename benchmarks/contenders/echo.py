"""The box that is measured. Its module holds nothing else, since each machine imports it."""

from boxwood import Box


class Echo(Box):
    def on_receive(self, message: str) -> str:
        return message

    def on_event(self, topic: str, data: str) -> None:
        self.ref("counter").tell(data)


class Listener(Echo):
    def __init__(self, topics: list[str]) -> None:
        for topic in topics:
            self.subscribe(topic)
