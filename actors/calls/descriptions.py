"""Describes exposed methods to callers that speak JSON."""

import inspect
import types
import typing
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from inspect import Parameter
from pathlib import PurePath
from typing import Any

import msgspec

from boxwood.actors.calls.methods import Method, methods_of
from boxwood.actors.errors import BadMessage
from boxwood.actors.pydantic_types import is_pydantics

Schema = dict[str, Any]


class Description:
    """An exposed method. `schema` is the JSON Schema of its arguments, as one object by name."""

    def __init__(self, method: Method) -> None:
        self.name = method.name
        self.doc = inspect.getdoc(method.function) or ""
        #: A call of it gives a `Stream`.
        self.streams = method.streams
        self.schema = _arguments_schema(method)
        self._method = method

    def bind(self, arguments: Mapping[str, Any]) -> inspect.BoundArguments:
        """The `args` and `kwargs` for a call, from decoded JSON that follows the schema. Raises `BadMessage`."""
        decoder = self._method.arguments
        try:
            values = msgspec.convert(arguments, decoder.type, str_keys=True, dec_hook=decoder.dec_hook)
        except Exception as error:  # A `__post_init__` may raise anything.
            raise BadMessage(f"the arguments of {self.name} do not fit: {error}") from None
        given = {
            name: getattr(values, name)
            for name in self._method.signature.parameters
            # Those that can only go by position need every parameter before them.
            if name in arguments or not self._method.all_by_name
        }
        return inspect.BoundArguments(self._method.signature, given)


def describe(cls: type) -> list[Description]:
    """The exposed methods of an actor's class."""
    if not isinstance(cls, type):
        raise TypeError(f"exposed.methods() takes the actor's class, not {cls!r}")
    return [Description(method) for method in methods_of(cls).values()]


def _arguments_schema(method: Method) -> Schema:
    definitions: Schema = {}
    properties, required = {}, []
    for name, parameter in method.signature.parameters.items():
        schema = _schema(method.annotation(name), definitions)
        if parameter.kind is Parameter.VAR_POSITIONAL:
            schema = {"type": "array", "items": schema}
        elif parameter.kind is Parameter.VAR_KEYWORD:
            schema = {"type": "object", "additionalProperties": schema}
        elif parameter.default is Parameter.empty:
            required.append(name)
        else:
            with suppress(TypeError):
                schema["default"] = msgspec.to_builtins(parameter.default, str_keys=True)
        properties[name] = schema
    whole = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
    return whole | ({"$defs": definitions} if definitions else {})


def _schema(kind: Any, definitions: Schema) -> Schema:
    """What it refers to is added to `definitions`."""
    if is_pydantics(kind):
        schema = _pydantic_schema(kind)
    else:
        try:
            schema = msgspec.json.schema(kind, schema_hook=lambda part: _custom_schema(part, definitions))
        except TypeError:  # It has a union that msgspec leaves to a stand-in.
            if typing.get_origin(kind) in (typing.Union, types.UnionType):
                return {"anyOf": [_schema(member, definitions) for member in typing.get_args(kind)]}
            schema = _pydantic_schema(kind)
    definitions.update(schema.pop("$defs", {}))
    return schema


def _custom_schema(kind: type, definitions: Schema) -> Schema:
    if issubclass(kind, PurePath):
        return {"type": "string"}
    return _schema(kind, definitions) if is_pydantics(kind) else {}


def _pydantic_schema(kind: Any) -> Schema:
    """What cannot be described is described as anything. `bind` still checks it."""
    try:
        return dict(import_module("pydantic").TypeAdapter(kind).json_schema())
    except (ImportError, TypeError, RuntimeError):
        return {}
