"""Finds a class's exposed methods, and encodes and decodes their arguments and results.

Arguments travel as a map by name. A `*args` is a list under its name, and a `**kwargs` a map under its name.
"""

import collections.abc
import functools
import inspect
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

import msgspec

from boxwood.actors import decodable
from boxwood.actors.conversions import adapted
from boxwood.actors.errors import BadMessage
from boxwood.actors.message import decode, decoder_for, encode
from boxwood.actors.signatures import annotation_of

_MARK = "__boxwood_exposed__"
_ITERATORS = (
    collections.abc.Iterator,
    collections.abc.Generator,
    collections.abc.AsyncIterator,
    collections.abc.AsyncGenerator,
)
_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


@dataclass(frozen=True)
class Exposure:
    raises: tuple[type[Exception], ...]
    cancellable: bool


def mark(function: Callable[..., Any], exposure: Exposure) -> None:
    if exposure.cancellable and not is_async(function):
        raise TypeError(f"{function.__qualname__} has cancellable=True, so it must be `async def`")
    setattr(function, _MARK, exposure)


def is_async(function: Callable[..., Any]) -> bool:
    layers = (function, inspect.unwrap(function))
    return any(inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each) for each in layers)


@functools.lru_cache(maxsize=1024)
def methods_of(cls: type) -> Mapping[str, "Method"]:
    """An override is exposed only if it says so itself. Raises `TypeError` for an annotation that cannot work."""
    members = {name: value for base in reversed(cls.__mro__[:-1]) for name, value in vars(base).items()}
    methods = {}
    for name, value in members.items():
        if isinstance(value, staticmethod | classmethod) and hasattr(value.__func__, _MARK):
            raise TypeError(f"{cls.__qualname__}.{name} is exposed, so it cannot be a {type(value).__name__}")
        if isinstance(exposure := getattr(value, "__dict__", {}).get(_MARK), Exposure):
            methods[name] = Method(name, value, exposure)
    return methods


class Method:
    def __init__(self, name: str, function: Callable[..., Any], exposure: Exposure) -> None:
        self.name = name
        self.raises, self.cancellable = exposure.raises, exposure.cancellable
        self.is_async = is_async(function)
        self.function = function
        self._what = f"the arguments of {name}"
        parameters = list(inspect.signature(function).parameters.values())[1:]
        self.signature = inspect.Signature(parameters)
        self.all_by_name = all(each.kind in _BY_NAME for each in parameters)
        self._positional = [each.name for each in parameters if each.kind is Parameter.POSITIONAL_OR_KEYWORD]
        fields = [self._field(each) for each in parameters]
        self.arguments = decoder_for(msgspec.defstruct(name, fields, kw_only=True, forbid_unknown_fields=True))
        returned, inner = self.annotation("return"), inspect.unwrap(function)
        yields = inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)
        is_iterator = (typing.get_origin(returned) or returned) in _ITERATORS
        #: It gives items, and `item` decodes each. `result` then decodes the list of them.
        self.streams = yields or (is_iterator and not self.is_async)
        #: It gives one result, and all of its arguments can be passed by position.
        self.is_plain = len(self._positional) == len(parameters) and not self.streams
        item = next(iter(typing.get_args(returned)), Any) if self.streams else Any
        self.item = self._decoder(item, "its result")
        self.result = self._decoder(list[item] if self.streams else returned, "its result")  # type: ignore[valid-type]

    def encode_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bytes:
        """Arguments that are missing, unknown or of the wrong type show where they are decoded."""
        named = dict(zip(self._positional, args), **kwargs)  # noqa: B905 - `strict` would slow every call
        if not self.all_by_name or len(named) != len(args) + len(kwargs):
            try:
                named = self.signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise BadMessage(f"{self._what} do not fit: {error}") from None
        return encode(named, self._what)

    def decode_call(self, actor: object, payload: bytes) -> Callable[[], Any]:
        named = msgspec.structs.asdict(decode(self.arguments, payload, self._what))
        if self.all_by_name:
            return functools.partial(self.function, actor, **named)
        bound = inspect.BoundArguments(self.signature, named)
        return functools.partial(self.function, actor, *bound.args, **bound.kwargs)

    def decode_in_order(self, payload: bytes) -> tuple[Any, ...]:
        return msgspec.structs.astuple(decode(self.arguments, payload, self._what))

    def _field(self, parameter: Parameter) -> Any:
        name, kind = parameter.name, self.annotation(parameter.name)
        self._decoder(kind, repr(name))
        kind = adapted(kind)
        if parameter.kind is Parameter.VAR_POSITIONAL:
            return name, tuple[kind, ...], ()  # type: ignore[valid-type]
        if parameter.kind is Parameter.VAR_KEYWORD:
            return name, dict[str, kind], {}  # type: ignore[valid-type]
        if parameter.default is Parameter.empty:
            return name, kind
        return name, kind, msgspec.field(default_factory=lambda: parameter.default)

    def annotation(self, name: str) -> Any:
        try:
            kind = annotation_of(self.function, name)
        except (NameError, TypeError) as error:
            raise self._unusable("its result" if name == "return" else repr(name), error) from None
        return Any if kind in (object, typing.NoReturn, typing.Never) else kind

    def _decoder(self, kind: Any, of: str) -> Any:
        try:
            return decodable.checked_decoder(kind)
        except (NameError, TypeError) as error:
            raise self._unusable(of, error) from None

    def _unusable(self, of: str, error: Exception) -> TypeError:
        name = self.function.__qualname__
        return TypeError(f"calls to {name} cannot be decoded by the annotation of {of}: {decodable.advice(error)}")
