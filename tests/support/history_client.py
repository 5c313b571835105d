"""A client of `boxwood history serve`."""

import json
import socket


class Refused(Exception):
    pass


class Client:
    """Each op is a method. The last frame of `exec` comes with the output added."""

    def __init__(self, path):
        self.socket = socket.socket(socket.AF_UNIX)
        self.socket.connect(str(path))
        self._replies = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._replies.close()
        self.socket.close()

    def __getattr__(self, op):
        return lambda **fields: self.call(op=op, **fields)

    def send(self, **request):
        self.socket.sendall(json.dumps(request).encode() + b"\n")

    def frame(self):
        return json.loads(self._replies.readline())

    def call(self, **request):
        self.send(**request)
        output = {"stdout": "", "stderr": ""} if request["op"] == "exec" else {}
        while (frame := self.frame()).keys() & output.keys():
            ((name, text),) = frame.items()
            output[name] += text
        if list(frame) == ["error"]:
            raise Refused(frame["error"])
        assert frame.pop("ok") is True
        return frame | output

    def run(self, cmd):
        reply = self.exec(cmd=cmd)
        assert reply["exit"] == 0, reply
        return reply

    def changes(self, cmd):
        """What the command's node shows, as text; None if it made none."""
        node = self.run(cmd)["node"]
        return [each["kind"] + each["path"] for each in self.show(node=node)["changes"]] if node else None
