"""Imports the user's code in the guest."""

import functools
import importlib
import os
import sys
from types import ModuleType

from boxwood.actors import crash
from boxwood.actors.actor import Actor
from boxwood.actors.scripts import import_script
from boxwood.transport.frames import Finished, Load
from boxwood.transport.text import clip


def load(frame: Load, source_dir: str) -> ModuleType | Finished:
    try:
        os.environ.update(frame.env)
        for path, source in frame.files.items():
            target = os.path.join(source_dir, path)
            os.makedirs(os.path.dirname(target), exist_ok=True)
            with open(target, "wb") as file:
                file.write(source)
        sys.path.insert(0, source_dir)
        sys.dont_write_bytecode = True
        if frame.script is None:
            return importlib.import_module(frame.module)
        return import_script(frame.module, os.path.join(source_dir, frame.script))
    except ModuleNotFoundError as error:
        return _explain_missing(frame.module, error)
    except BaseException as error:
        return crash.describe(error)


def find_class(module: ModuleType, qualname: str) -> type[Actor]:
    try:
        cls: type[Actor] = functools.reduce(getattr, qualname.split("."), module)  # type: ignore[assignment]
    except AttributeError:
        raise ImportError(
            f"importing {module.__name__} in the box does not define {qualname}; "
            "move the class to the top level, outside `if __name__ == '__main__'`"
        ) from None
    return cls


def _explain_missing(module: str, error: ModuleNotFoundError) -> Finished:
    if error.name is None:
        return crash.describe(error)
    package = error.name.partition(".")[0]
    advice = (
        f"ModuleNotFoundError: the box cannot import {module}, because its machine has no module "
        f"{error.name!r}. Add the package that provides it to the image, as in "
        f'Machine(image=Image.debian().pip("{package}")), or, if only the host needs it, '
        "import it inside the function that uses it"
    )
    return Finished("exception", 1, clip(advice), crash.describe(error).traceback)
