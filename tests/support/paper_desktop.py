"""A desktop environment in memory, and ways to run the loop on it."""

import json

from boxwood.agents.desktop import Decision, KeyDown, KeyUp, Logs, Screenshot, TraceFolder, Wait, run_desktop

WHITE, RED = (255, 255, 255), (255, 0, 0)


def picture(x, y=10, side=10, width=64, height=48):
    """A red square on white."""
    inside = range(x, x + side), range(y, y + side)
    pixels = (RED if i in inside[0] and j in inside[1] else WHITE for j in range(height) for i in range(width))
    return Screenshot(width, height, b"".join(map(bytes, pixels)))


class PaperDesktop:
    """Its square moves by `speed` during a wait with RIGHT held. `faults` has a function to run in each method."""

    def __init__(self, speed=7, prints="", **faults):
        self.calls, self.faults = [], faults
        self.x, self.speed, self.held = 20, speed, set()
        self.prints, self.unread = prints, ""

    def start(self):
        self._called("start")

    def launch(self, command):
        self.unread += "launched\n"
        self._called("launch")

    def screenshot(self):
        self._called("screenshot")
        return picture(self.x)

    def send(self, action):
        self.unread += f"got {type(action).__name__}{self.prints}\n"
        self._called("send")
        match action:
            case KeyDown(key):
                self.held.add(key)
            case KeyUp(key):
                self.held.discard(key)
            case Wait() if "RIGHT" in self.held:
                self.x += self.speed

    def logs(self):
        self._called("logs")
        text, self.unread = self.unread, ""
        return Logs(text, self.prints)

    def stop(self):
        self._called("stop")

    def _called(self, name):
        self.calls.append(name)
        self.faults.get(name, lambda: None)()


def raising(error):
    def fail(*_):
        raise error

    return fail


def scripted(*answers):
    """A controller that gives each answer in turn, then says that it is done. A function is called for its answer."""

    def script(situation):
        answer = (*answers, Decision("finished", done=True))[len(situation.steps)]
        answer = answer(situation) if callable(answer) else answer
        return answer if isinstance(answer, Decision) else Decision("scripted", answer)

    return script


class Recorded:
    """A finished run: its `steps` or the `error` that it raised, and its trace."""

    def __init__(self, parent, environment, controller, **options):
        trace = TraceFolder(parent)
        self.id, self.path, self.steps, self.error = trace.id, trace.path, None, None
        try:
            self.steps = run_desktop(environment, controller, trace, **{"command": ["game"], "task": "win", **options})
        except (Exception, KeyboardInterrupt) as error:
            self.error = error
        self.run = json.loads(self.text("run.json"))
        self.ending = self.run["status"], self.run["error"]

    def text(self, name):
        return (self.path / name).read_text()

    def lines(self, name):
        return [json.loads(line) for line in (self.path / name).read_bytes().splitlines()]
