"""What the model actor needs of each API."""

from typing import Annotated, Any, Protocol

import msgspec

from boxwood.agents._conversation import Prompt, Reply, ToolCall
from boxwood.agents.models import Model

Tokens = Annotated[int, msgspec.Meta(ge=0, le=2**40)]


class Dialect(Protocol):
    #: The name of the SDK's asynchronous client.
    CLIENT: str
    KEY_VARIABLE: str

    async def send(self, client: Any, model: Model, name: str, prompt: Prompt, max_tokens: int) -> bytes:
        """The body of the response. The SDKs do not check it, so each dialect does that itself."""

    def read(self, body: bytes) -> Reply:
        """Raises `msgspec.DecodeError`."""


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """For the history. Servers parse that, and would refuse a whole conversation for one malformed call."""
    try:
        return msgspec.json.decode(call.arguments, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return {}
