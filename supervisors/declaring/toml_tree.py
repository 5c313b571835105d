"""Reads a tree from TOML. docs/toml.md describes the format.

The keys and their types are read from the declarations' own signatures, so a new option needs no change here.
"""

import inspect
import json
import os
import tomllib
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar

from boxwood.actors.errors import BoxwoodError
from boxwood.actors.image import Image
from boxwood.actors.snapshot import Snapshot
from boxwood.supervisors.declarations import Supervisor
from boxwood.supervisors.declaring import container_images
from boxwood.supervisors.declaring.keys import Key
from boxwood.supervisors.declaring.python_names import PythonNames
from boxwood.transport.limits import MIB

T = TypeVar("T")

FORMAT_VERSION = 1
MAX_FILE_BYTES = 4 * MIB

_IMAGE_STEPS = [name for name in vars(Image) if not name.startswith("_")]


def read_as(file: str, kind: type[T]) -> T:
    """The file as a dataclass, such as a `Supervisor`. Raises `BoxwoodError`, which names the file and the key."""
    root = Key(file)
    try:
        table = _parse(root)
        version = table.pop("version", FORMAT_VERSION)
        if type(version) is not int or version != FORMAT_VERSION:
            raise (root / "version").error(f"this release of Boxwood reads version {FORMAT_VERSION}, not {version!r}")
        declared: T = _Reader(Path(file).absolute().parent).convert(table, kind, root)
    except RecursionError:
        raise root.error("it is nested too deeply") from None
    return declared


def read_tree(file: str) -> Supervisor:
    return read_as(file, Supervisor)


def _parse(root: Key) -> dict[str, Any]:
    try:
        with open(root.file, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise root.error(f"it is over {MAX_FILE_BYTES // MIB} MiB")
        return tomllib.loads(data.decode(json.detect_encoding(data)))
    except OSError as error:
        raise BoxwoodError(f"cannot read {root.file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise root.error(f"line {line} is not UTF-8. Save the file as UTF-8") from None
    except ValueError as error:
        raise root.error(f"it is not TOML: {error}") from None


class _Reader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._python = PythonNames(folder)

    def convert(self, value: Any, annotation: Any, key: Key) -> Any:
        if annotation is Any:
            return value
        is_union = typing.get_origin(annotation) in (typing.Union, UnionType)
        options = typing.get_args(annotation) if is_union else [annotation]
        # TOML has no None, and gives a snapshot by its id.
        options = [each for each in options if each not in (NoneType, Snapshot)]
        declared = [each for each in options if hasattr(each, "__dataclass_fields__")]
        match value:
            case {"python": name, **rest} if declared and not rest:
                return self._from_python(name, declared, key / "python")
            case {"env": str(name), **rest} if str in options and not rest:
                if name not in os.environ:
                    raise key.error(f"the environment variable {name} is not set")
                value = os.environ[name]
        fitting = [each for each in options if _fits(value, _toml_type(each))]
        if not fitting:
            raise key.mismatch(value, dict.fromkeys(map(_toml_type, options)))
        if declared:
            return self._image(value, key) if declared == [Image] else self._declare(value, declared, key)
        if isinstance(value, list):
            (item,) = typing.get_args(fitting[0])
            return [self.convert(each, item, key.item(index, each)) for index, each in enumerate(value)]
        if isinstance(value, dict):
            names, item = typing.get_args(fitting[0])
            return {
                int(name) if names is int and name.isdecimal() else name: self.convert(each, item, key / name)
                for name, each in value.items()
            }
        if fitting == [type]:
            return self._python.find(value, key)
        return self._path(value) if os.PathLike[str] in options else value

    def _from_python(self, name: object, kinds: Sequence[type], key: Key) -> object:
        value = self._python.find(self.convert(name, str, key), key)
        if not isinstance(value, tuple(kinds)):
            wanted = " or ".join(kind.__name__ for kind in kinds)
            raise key.error(f"{name} is of the type {type(value).__name__}, not {wanted}")
        return value

    def _declare(self, table: dict[str, Any], kinds: Sequence[type], key: Key) -> Any:
        """Its keys say which kind it is: `size` makes a pool, and `children` a supervisor."""
        kind = min(kinds, key=lambda each: len(table.keys() - _parameters(each).keys()))
        others = {name for each in kinds for name in _parameters(each)}
        return _call(kind, key, **self._arguments(kind, table, key, others))

    def _arguments(
        self, function: Callable[..., Any], table: dict[str, Any], key: Key, others: Collection[str] = ()
    ) -> dict[str, Any]:
        parameters, annotations = _parameters(function), typing.get_type_hints(function)
        for name in table:
            if name not in parameters:
                raise key.unknown(name, function.__qualname__, parameters, others)
        for name, parameter in parameters.items():
            if parameter.default is parameter.empty and name not in table:
                raise key.error(f"{function.__qualname__} needs the key {name}")
        return {name: self.convert(value, annotations[name], key / name) for name, value in table.items()}

    def _image(self, steps: list[Any], key: Key) -> Image:
        image = Image.debian()
        for index, step in enumerate(steps):
            at = key.item(index, None)
            if not isinstance(step, dict) or len(step) != 1:
                raise at.error('a step is a table with one key, such as { pip = ["numpy"] } or { oci = "python:3.13" }')
            ((name, value),) = step.items()
            if name not in _IMAGE_STEPS:
                raise at.unknown(name, "Image", _IMAGE_STEPS)
            if index and isinstance(vars(Image)[name], classmethod):
                raise (at / name).error("it begins an image, so it must be the first step")
            image = self._step(getattr(image, name), value, at / name)
        return image

    def _step(self, method: Callable[..., Image], value: Any, key: Key) -> Any:
        """Its value is the one argument that it needs, a list for `*names`, or else a table of arguments."""
        parameters = list(_parameters(method).values())
        is_table = len(parameters) > 1 and isinstance(value, dict) and "env" not in value
        if is_table or not parameters or any(each.default is each.empty for each in parameters[1:]):
            return _call(method, key, **self._arguments(method, self.convert(value, dict[str, Any], key), key))
        if parameters[0].kind is parameters[0].VAR_POSITIONAL:
            return _call(method, key, *self.convert(value, list[str], key))
        if method == Image.oci:  # A name in a registry is no path.
            before, path, after = container_images.split(self.convert(value, str, key))
            return _call(method, key, before + self._path(path) + after)
        return _call(method, key, self.convert(value, typing.get_type_hints(method)[parameters[0].name], key))

    def _path(self, text: str) -> str:
        return text and str(self._folder / os.path.expanduser(text))


def _call(function: Callable[..., Any], key: Key, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (TypeError, ValueError) as error:
        raise key.error(str(error)) from None


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def _toml_type(annotation: Any) -> type:
    kind: type = typing.get_origin(annotation) or annotation
    if kind in (bool, int, float):
        return kind
    if kind in (str, type, Literal, os.PathLike):
        return str
    return list if kind is Image or issubclass(kind, Sequence) else dict


def _fits(value: object, kind: type) -> bool:
    return type(value) is kind or (kind is float and type(value) is int)
