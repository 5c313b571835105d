"""A tool that has a model write code, runs it in a clean box, and feeds each failure back."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Literal

from msgspec import Meta

from boxwood import Actor, Allow, Box, BoxRef, Child, ExecResult, Machine, Message, Pool, Ref, Supervisor
from boxwood.agents._checks import Count, Seconds, Text, check, check_callable
from boxwood.agents._tool import Tool

__all__ = ["Attempt", "CompileLoop", "RunResult", "compile_tool"]

_Language = Annotated[str, Meta(pattern=r"\A[\w+#. -]{1,40}\Z")]


@dataclass(frozen=True)
class RunResult:
    """What a runner found. Only `ok` decides; the rest is for the model. Bytes are read as UTF-8."""

    ok: bool
    stdout: str | bytes = ""
    stderr: str | bytes = ""
    exit_code: int | None = None


@dataclass(frozen=True)
class Attempt:
    """For `on_iter`. `files` has each target's text, and is empty if the reply had nothing that could be run."""

    number: int
    files: dict[str, str]
    result: RunResult


@dataclass(frozen=True, eq=False)
class CompileLoop:
    """`model` names a model actor in the same tree. docs/agents.md explains each option.

    `runner` is a shell command, which gets the targets as `"$@"` and passes by exiting with 0, or a
    function of the box and the targets' paths in it. Targets are files in `folder`.
    """

    model: str
    runner: str | Callable[[BoxRef, list[str]], RunResult | ExecResult]
    _: KW_ONLY
    folder: str | os.PathLike[str]
    writable: Sequence[str] = ("*",)
    uploads: Sequence[str] = ()
    machine: Machine = field(default_factory=Machine)
    lang: str | None = None
    edit_mode: Literal["full", "diff"] = "full"
    max_iters: int = 5
    run_timeout: float = 60
    on_iter: Callable[[Attempt], object] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, str):
            raise TypeError(f"model must be the name of a model actor in the tree, not {self.model!r}")
        if not callable(self.runner):
            check("runner", self.runner, Text)
        if not isinstance(self.folder, str | os.PathLike):
            raise TypeError(f"folder must be a string or a path, not {self.folder!r}")
        if not isinstance(self.machine, Machine):
            raise TypeError(f"machine must be a Machine, not {self.machine!r}")
        check("writable", self.writable, Annotated[list[Text], Meta(min_length=1)])
        check("uploads", self.uploads, list[Text])
        check("lang", self.lang, _Language | None)
        check("edit_mode", self.edit_mode, Literal["full", "diff"])
        check("max_iters", self.max_iters, Count)
        check("run_timeout", self.run_timeout, Seconds)
        if self.on_iter is not None:
            check_callable("on_iter", self.on_iter)

    def child(self, name: str = "compile_loop") -> Supervisor:
        """The actor `name` with its boxes, to put in a tree. It does one job at a time."""
        boxes = _Boxes(name, self.machine)
        # The first box is declared here so that its image is built as the tree starts. As a pool's
        # member, the actor charges a runner's exception to the job and not to a restart budget.
        return Supervisor(boxes.supervisor, [boxes.declare(1), Pool(name, _LoopActor, 1, args=[self, boxes])])


def compile_tool(loop: Ref, *, name: str = "compile_loop") -> Tool:
    """The tool of a running loop, for a parent on the host or in a box. It can also be called as a function."""
    if not isinstance(loop, Ref):
        raise TypeError(f"loop must be a ref, such as system.ref('compile_loop'), not {loop!r}")

    def compile_loop(
        spec: Annotated[str, Meta(description="All that the code must do. The coder sees only this and the targets.")],
        target_file: Annotated[str | None, Meta(description="The relative path of the one file to write.")] = None,
        target_files: Annotated[list[str] | None, Meta(description="Several paths, in place of target_file.")] = None,
        lang: Annotated[str | None, Meta(description="The programming language.")] = None,
    ) -> str:
        """Have a coder write or change files, and repair them until they pass their checks.

        Give exactly one of target_file and target_files. The answer is JSON that says whether they
        passed, and where they are. It never has the code. Files change only if they passed.
        """
        job = _Job(spec, target_file, target_files, lang or None)
        return str(loop.ask(job, timeout=None, reply=str))

    return Tool(compile_loop, name=name)


class _Job(Message):
    spec: str
    target_file: str | None
    target_files: list[str] | None
    lang: _Language | None


class _Boxes:
    """Declares a loop's boxes. Each attempt has a name of its own, so it can never get another's machine."""

    def __init__(self, name: str, machine: Machine) -> None:
        self.supervisor = f"{name}.supervisor"
        self.numbers: Iterator[int] = itertools.count(1)
        self._name = name
        self._machine = machine

    def declare(self, number: int) -> Child:
        name = f"{self._name}.box{number}"
        return Child(name, Box, machine=self._machine, restart="temporary", allow=Allow(), shutdown_timeout=1)


class _LoopActor(Actor):
    def __init__(self, loop: CompileLoop, boxes: _Boxes) -> None:
        from boxwood.agents._compiling.bench import Bench  # A guest has only the modules at this level.
        from boxwood.agents._compiling.project import Project

        self._loop = loop
        self._project = Project(loop.folder, loop.writable, loop.uploads)
        self._bench = Bench(self, loop, boxes, self._project.uploads)

    def on_receive(self, job: _Job) -> str:
        from boxwood.agents._compiling.job import carry_out

        return carry_out(job, self._loop, self._project, self._bench, self.ref(self._loop.model))
