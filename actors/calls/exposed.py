"""The decorator that lets a method be called from outside its actor."""

import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Never, ParamSpec, Protocol, Self, TypeVar, cast, overload

from boxwood.actors import checks
from boxwood.actors.calls.methods import Exposure, mark
from boxwood.actors.calls.stream import Stream

if TYPE_CHECKING:
    from boxwood.actors.calls.descriptions import Description

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")
Call_co = TypeVar("Call_co", covariant=True)
T_co = TypeVar("T_co", covariant=True)


class Exposed(Generic[Call_co, T_co]):
    """An exposed method, as a type checker sees it. `aio`, `submit` and `tell` exist only on a proxy.

    It is generic in a callable, as a bare `ParamSpec` is invariant: an override could not add an optional parameter.
    """

    if TYPE_CHECKING:

        @overload
        def __get__(
            self: "Exposed[Callable[P, R], Any]", on: None, cls: Any, /
        ) -> Callable[Concatenate[Any, P], R]: ...
        @overload
        def __get__(self, on: object, cls: Any, /) -> Self: ...
        def __get__(self, on: Any, cls: Any, /) -> Any: ...

        def __call__(self: "Exposed[Callable[P, R], Any]", /, *args: P.args, **kwargs: P.kwargs) -> R: ...

        async def aio(self: "Exposed[Callable[P, Any], T]", /, *args: P.args, **kwargs: P.kwargs) -> T: ...

        def submit(self: "Exposed[Callable[P, Any], T]", /, *args: P.args, **kwargs: P.kwargs) -> Future[T]: ...

        def tell(self: "Exposed[Callable[P, Any], Any]", /, *args: P.args, **kwargs: P.kwargs) -> None: ...


class _Decorator(Protocol):
    @overload  # A result of `Any` fits every overload, so it must meet this one first.
    def __call__(self, method: Callable[Concatenate[Any, P], Never], /) -> Exposed[Callable[P, Any], Any]: ...
    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]], /
    ) -> Exposed[Callable[P, Coroutine[Any, Any, T]], T]: ...
    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, P], Iterator[T] | AsyncIterator[T]], /
    ) -> Exposed[Callable[P, Stream[T]], list[T]]: ...
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], T], /) -> Exposed[Callable[P, T], T]: ...
    @overload
    def __call__(
        self, /, *, raises: type[Exception] | tuple[type[Exception], ...] = (), cancellable: bool = False
    ) -> "_Decorator": ...

    def methods(self, cls: type, /) -> "list[Description]": ...


def _exposed(method: Any = None, /, *, raises: Any = (), cancellable: bool = False) -> Any:
    """Let a method of an `Actor` or a `Box` be called through `ref.proxy(cls)`. Its annotations decode the call.

    The exceptions in `raises` answer the caller with `Rejected`, and are no crash. With `cancellable`, a caller that
    cancels or times out raises `CancelledError` in the method, which must be `async def`.
    """
    errors = (raises,) if isinstance(raises, type) else checks.sequence("raises", raises)
    for each in errors:
        if not (isinstance(each, type) and issubclass(each, Exception)):
            raise TypeError(f"raises must hold subclasses of Exception, not {each!r}")
    checks.instance("cancellable", cancellable, bool)
    if method is None:
        return lambda function: _exposed(function, raises=errors, cancellable=cancellable)
    if not inspect.isfunction(method):
        raise TypeError(f"@exposed goes on an ordinary method, and takes its options by name; it got {method!r}")
    mark(method, Exposure(errors, cancellable))
    return method


def _methods(cls: type, /) -> "list[Description]":
    """Each exposed method of a class, with its docstring and the JSON Schema of its arguments."""
    from boxwood.actors.calls.descriptions import describe  # A box seldom needs it.

    return describe(cls)


vars(_exposed)["methods"] = _methods
_exposed.__name__ = _exposed.__qualname__ = "exposed"
exposed = cast(_Decorator, _exposed)
