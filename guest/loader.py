"""Imports the user's code in the guest."""

import functools
import importlib
import os
import sys
from types import ModuleType

from boxwood.actors import crash
from boxwood.actors.actor import Actor
from boxwood.actors.scripts import import_script, make_findable
from boxwood.transport.frames import Finished, Load
from boxwood.transport.network import CERTIFICATES_PATH
from boxwood.transport.text import clip

_VM_RUNTIME = "/run/boxwood"
_OWN_PYTHON = "/run/boxwood-python"
# The name under which guest/unpickling.py is sent.
_PICKLED = "_boxwood_pickled"


def install(frame: Load, source_dir: str) -> None:
    set_environment(frame.env)
    for path, source in frame.files.items():
        target = os.path.join(source_dir, path)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with open(target, "wb") as file:
            file.write(source)
    sys.path.insert(0, source_dir)
    sys.dont_write_bytecode = True
    if frame.script is not None:
        make_findable(frame.module, os.path.join(source_dir, frame.script), lambda: f"{source_dir}-names")


def load(frame: Load, source_dir: str, *, preloaded: bool) -> ModuleType | Finished:
    try:
        if not preloaded:
            install(frame, source_dir)
        if frame.script is None or (preloaded and frame.module not in sys.modules):
            return importlib.import_module(frame.module)
        return import_script(frame.module, os.path.join(source_dir, frame.script))
    except ModuleNotFoundError as error:
        return _explain_missing(frame.module, error)
    except BaseException as error:
        return crash.describe(error)


def set_environment(env: dict[str, str]) -> None:
    """Python has started long ago, so `PYTHONPATH` is applied here: behind Boxwood's runtime, ahead of the rest."""
    os.environ.update(env)
    if sys.prefix == _OWN_PYTHON:  # It looks for certificates where only Debian has them, and the image may have none.
        trusted = CERTIFICATES_PATH if os.path.exists(CERTIFICATES_PATH) else f"{_OWN_PYTHON}/certificates.pem"
        os.environ.setdefault("SSL_CERT_FILE", trusted)
    entries = map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    position = sys.path.index(_VM_RUNTIME) + 1 if _VM_RUNTIME in sys.path else 0
    sys.path[position:position] = [entry for entry in entries if entry not in sys.path]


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
    what = "its class" if module == _PICKLED else module
    remedy = f'Add the package that provides it to the image, as in Machine(image=Image.debian().pip("{package}"))'
    if sys.prefix == _OWN_PYTHON:
        remedy = (
            "The image has no Python 3.11 or later, so the class runs on Boxwood's own, which has only the "
            "standard library. Add both Python and the package to the image"
        )
    advice = (
        f"ModuleNotFoundError: the box cannot import {what}, because its machine has no module "
        f"{error.name!r}. {remedy}, or, if only the host needs it, import it inside the function that uses it"
    )
    return Finished("exception", 1, clip(advice), crash.describe(error).traceback)
