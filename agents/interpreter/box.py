"""The actor that keeps an interpreter's kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING

from boxwood import Box, Rejected
from boxwood.agents.interpreter.messages import Adopt, Begin, Close, Open, Poll, Progress
from boxwood.agents.restored import WasRestored

if TYPE_CHECKING:
    from boxwood.agents.interpreter.kernel import Kernel


class InterpreterBox(Box):
    """A sandbox that can run cells too, through `Interpreter.on`. It imports IPython only when that is first needed."""

    def __init__(self) -> None:
        self._kernels: dict[str, Kernel] = {}
        self._restored = False

    def on_restore(self) -> None:
        self._restored = True
        for kernel in self._kernels.values():
            kernel.copied = True

    def on_receive(self, message: Begin | Poll | Open | Adopt | Close | WasRestored) -> Progress | bool | None:
        match message:
            case Begin(context, code, env):
                return kernel.begin(code, env) if (kernel := self._living(context)) else Progress("absent")
            case Poll(context, stop):
                return kernel.poll(stop) if (kernel := self._kernels.get(context)) else Progress("absent")
            case Open(context, like) if not self._living(context):
                self._kernels[context] = _kernel_class()(like)
            case Adopt(context, spare):
                if not self._living(context) and self._living(spare):
                    self._kernels[context] = self._kernels.pop(spare)
                return context in self._kernels
            case Close(context) if context in self._kernels:
                self._kernels.pop(context).close()
            case WasRestored():
                return self._restored
        return None

    def _living(self, context: str) -> Kernel | None:
        if context in self._kernels and not self._kernels[context].alive:
            self._kernels.pop(context).close()
        return self._kernels.get(context)


def _kernel_class() -> type[Kernel]:
    try:
        from boxwood.agents.interpreter.kernel import Kernel
    except ImportError as error:
        raise Rejected(f"cells need an image with Python and IPython, such as .pip('ipython') gives: {error}") from None
    Kernel.warm_up()
    return Kernel
