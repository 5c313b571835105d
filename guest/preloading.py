"""Imports the libraries that a box's module is about to import, in a machine that then becomes a template."""

import _thread
import importlib.util
import mmap
import os
import random
import re
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from boxwood.transport.frames import Preload

# Such a library keeps a generator of keys, which we cannot reseed. It is a file of its own, or part of a module.
_CRYPTOGRAPHIC_FILE = re.compile(r"lib(ssl|crypto|gnutls|gcrypt|nss3|mbedcrypto|wolfssl)\b")
_CRYPTOGRAPHIC_CODE = (b"RAND_bytes", b"boringssl", b"libcrypto")


class Libraries:
    """Raises if a copy of this process would not be as good as one that did its own importing."""

    def __init__(self, preload: Preload) -> None:
        self._unseeded: weakref.WeakSet[random.Random] = weakref.WeakSet()
        known, known_files = set(sys.modules), _mapped_files()
        with _refusing(set(preload.own_modules)), self._noting_generators():
            for module, names in preload.imports:
                __import__(module, fromlist=names)
        #: False if every machine has them imported anyway.
        self.are_new = not known.issuperset(sys.modules)
        if file := next(filter(_may_generate_keys, _mapped_files() - known_files), None):
            raise RuntimeError(f"{file.name} may give each copy the same keys")
        if _thread._count():
            raise RuntimeError("a library started a thread")
        with suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
            raise RuntimeError("a library started a process")

    def renew(self) -> None:
        """In each copy: replace what the libraries drew at random, or noted of the machine, as they were imported."""
        for generator in self._unseeded:
            generator.seed()
        modules: dict[str, Any] = sys.modules
        if "torch" in modules:
            modules["torch"].seed()
        if "multiprocessing" in modules:
            modules["multiprocessing"].current_process().authkey = os.urandom(32)
        if "platform" in modules:
            modules["platform"]._uname_cache = None  # It has the hostname.

    @contextmanager
    def _noting_generators(self) -> Iterator[None]:
        """Those with a fixed seed are the same in every process, and must stay so."""
        seed, setstate = random.Random.seed, random.Random.setstate

        def note_and_seed(generator: random.Random, a: Any = None, version: int = 2) -> None:
            (self._unseeded.add if a is None else self._unseeded.discard)(generator)
            seed(generator, a, version)

        def note_and_set(generator: random.Random, state: Any) -> None:
            self._unseeded.discard(generator)
            setstate(generator, state)

        random.Random.seed, random.Random.setstate = note_and_seed, note_and_set  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            random.Random.seed, random.Random.setstate = seed, setstate  # type: ignore[method-assign]


class OwnModules:
    """A finder for the first import of each of the user's leading modules, which has already found and read them."""

    def __init__(self, preload: Preload, source_dir: str) -> None:
        self._specs: dict[str, ModuleSpec | None] = {}
        for name, file in preload.leading.items():
            path = os.path.join(source_dir, file)
            if name not in sys.modules and name.partition(".")[0] not in sys.stdlib_module_names:
                self._specs[name] = importlib.util.spec_from_file_location(name, path, loader=_ReadAhead(name, path))

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return self._specs.pop(name, None)


class _ReadAhead(SourceFileLoader):
    def __init__(self, name: str, path: str) -> None:
        super().__init__(name, path)
        self._code = super().get_code(name)

    def get_code(self, fullname: str) -> CodeType | None:
        code, self._code = self._code, None
        return code or super().get_code(fullname)


def _mapped_files() -> set[Path]:
    return {Path(file) for file in re.findall(r"(?m) r-xp .*? (/.*)$", Path("/proc/self/maps").read_text())}


def _may_generate_keys(file: Path) -> bool:
    """Python's own OpenSSL does not count, since each copy reseeds that."""
    if file.name.startswith(("_ssl.", "libssl.so", "libcrypto.so")):
        return "_ssl" not in sys.modules
    if file.name.startswith("lib"):
        return bool(_CRYPTOGRAPHIC_FILE.match(file.name))
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as code:
        return any(code.find(mark) >= 0 for mark in _CRYPTOGRAPHIC_CODE)


@contextmanager
def _refusing(own_modules: set[str]) -> Iterator[None]:
    """A library may import one of the user's modules by name, and carry on if that fails."""

    class Guard:
        def find_spec(self, name: str, *_: object) -> None:
            if name in own_modules:
                print(f"a library imports {name}", file=sys.stderr)
                os._exit(1)

    sys.meta_path.insert(0, guard := Guard())
    yield
    sys.meta_path.remove(guard)
