"""Finds the libraries that a box's module imports before any code of the user's has done anything.

Only those can be imported ahead of it. A later one may depend on what that code did, as to `os.environ` or `sys.path`.
"""

import ast
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath

from boxwood.transport.frames import Load, Preload


class _UsersCodeActs(Exception):
    pass


def preload_for(load: Load) -> Preload:
    reader = _Reader(load)
    with suppress(_UsersCodeActs, SyntaxError, TypeError, ValueError, RecursionError, MemoryError):
        if load.script:
            reader.read(load.module, load.script)
        else:
            reader.follow(load.module.split("."), [])
    return Preload(load, sorted(reader.own_modules), reader.leading, reader.imports)


class _Reader:
    """Goes through the source in the order in which Python will run it."""

    def __init__(self, load: Load) -> None:
        self._files = load.files
        self.leading: dict[str, str] = {}
        tops = {PurePosixPath(path).parts[0] for path in load.files} | {load.module}
        self.own_modules = {top.partition(".")[0] for top in tops} - {"__pycache__", ""}
        self.imports: list[tuple[str, list[str]]] = []

    def follow(self, module: list[str], names: list[str]) -> None:
        if module[0] not in self.own_modules:
            self.imports.append((".".join(module), names))
            return
        packages = [module[: end + 1] for end in range(len(module))]
        for stem in map("/".join, [*packages, *([*module, name] for name in names)]):
            if path := next(filter(self._files.__contains__, [f"{stem}/__init__.py", f"{stem}.py"]), None):
                self.read(stem.replace("/", "."), path)

    def read(self, name: str, path: str) -> None:
        if name in self.leading:
            return
        self.leading[name] = path
        for statement in ast.parse(self._files[path], path).body:
            for module, names in _imports_of(statement, PurePosixPath(path)):
                self.follow(module, names)


def _imports_of(statement: ast.stmt, path: PurePosixPath) -> Iterator[tuple[list[str], list[str]]]:
    match statement:
        case ast.Import():
            yield from ((alias.name.split("."), []) for alias in statement.names)
        case ast.ImportFrom() if statement.level < len(path.parts):
            package = path.parts[: -statement.level] if statement.level else ()
            module = statement.module.split(".") if statement.module else []
            yield [*package, *module], [alias.name for alias in statement.names]
        case ast.Expr(ast.Constant()) | ast.If(ast.Name("TYPE_CHECKING"), orelse=[]):
            pass
        case ast.Assign([ast.Name()]):
            ast.literal_eval(statement.value)  # Raises `ValueError` for all but a constant.
        case _:
            raise _UsersCodeActs
