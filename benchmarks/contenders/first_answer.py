"""A tree for `boxwood run` that prints its box's first answer, and ends."""

from boxwood import Actor, Box, Child, Supervisor


class Echo(Box):
    def on_receive(self, message: str) -> str:
        return message


class Asker(Actor):
    def on_ready(self) -> None:
        print("answer:", self.ref("echo").ask("hello"), flush=True)
        self.stop()


asker = Child("asker", Asker, restart="temporary", significant=True)
tree = Supervisor("first-answer", [Child("echo", Echo), asker], auto_shutdown="any_significant")
