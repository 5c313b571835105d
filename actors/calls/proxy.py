"""An object that stands for an actor, and turns calls of its exposed methods into messages."""

import asyncio
from concurrent.futures import Future
from typing import Any

from boxwood.actors import replies
from boxwood.actors.calls.methods import Method, methods_of
from boxwood.actors.calls.stream import Stream
from boxwood.actors.context import Context
from boxwood.actors.errors import BadMessage
from boxwood.actors.hook_loop import hook_awaits, hook_blocks
from boxwood.actors.message import decode
from boxwood.transport.requests import AskMethod, SendOnce, TellMethod


class Proxy:
    """Its only attributes are the methods, so that it hides none of them."""

    def __init__(self, context: Context, name: str, cls: type, timeout: float | None, key: str | None) -> None:
        if not isinstance(cls, type):
            raise TypeError(f"proxy() takes the actor's class, not {cls!r}")
        self.__name, self.__cls = name, cls
        for method in methods_of(cls).values():
            setattr(self, method.name, _RemoteMethod(context, name, method, timeout, key))

    def __repr__(self) -> str:
        return f"<proxy of {self.__cls.__qualname__} at {self.__name}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_Proxy__")):
            raise AttributeError(name)
        exposed = ", ".join(methods_of(self.__cls)) or "none"
        raise AttributeError(f"{self.__cls.__qualname__} has no @exposed method {name!r}; it has: {exposed}")


class _RemoteMethod:
    def __init__(self, context: Context, to: str, method: Method, timeout: float | None, key: str | None) -> None:
        self._context, self._to, self._method, self._timeout, self._key = context, to, method, timeout, key
        self._what = f"the result of {method.name} at {to}"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        method = self._method
        if method.streams:
            if self._key is not None:
                raise BadMessage(f"a stream is not stored, so {method.name} takes a key only by .aio, .submit or .tell")
            payload = method.encode_call(args, kwargs)
            return Stream(self._context, self._to, method.name, payload, self._timeout, method.item)
        if method.is_async:
            return self.aio(*args, **kwargs)
        return decode(method.result, replies.wait(self._ask(args, kwargs, hook_blocks())), self._what)

    async def aio(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._decode(await asyncio.wrap_future(self._ask(args, kwargs, hook_awaits())))

    def submit(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        cancellable = self._method.cancellable and self._key is None
        return replies.submit(
            self._context, lambda: self._ask(args, kwargs, False), self._decode, cancellable=cancellable
        )

    def tell(self, /, *args: Any, **kwargs: Any) -> None:
        method = self._method
        payload = method.encode_call(args, kwargs)
        if self._key is None:
            replies.wait(self._context.call(TellMethod(self._to, payload, method.name)))
        else:
            replies.wait(self._context.call(SendOnce(self._to, payload, method.name, self._key, False, None, False)))

    def _ask(self, args: tuple[Any, ...], kwargs: dict[str, Any], blocks_hook: bool) -> Future[bytes]:
        method = self._method
        payload = method.encode_call(args, kwargs)
        if self._key is not None:
            request = SendOnce(self._to, payload, method.name, self._key, True, self._timeout, blocks_hook)
            return self._context.call(request)
        return self._context.call(
            AskMethod(self._to, payload, self._timeout, blocks_hook, method.name, method.cancellable)
        )

    def _decode(self, payload: bytes) -> Any:
        return decode(self._method.result, payload, self._what)
