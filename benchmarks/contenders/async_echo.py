"""The box of echo.py, with a handler that runs as a task."""

from boxwood import Box


class AsyncEcho(Box):
    async def on_receive(self, message: str) -> str:
        return message
