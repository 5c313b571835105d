"""Grades code in HumanEval's format, each solution in a pristine VM.

    python examples/grade.py PROBLEMS [--samples FILE]

Both files are JSON Lines, gzipped or not. A problem has task_id, prompt, test, entry_point and
canonical_solution. A sample has task_id and completion. Without samples, the canonical solutions
are graded. The exit code is 0 if all passed, 1 if some are wrong, and 2 if some could not be graded.
"""

import argparse
import gzip
import json
import logging
import os
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import msgspec

import boxwood
from boxwood import ActorCrashed, Box, BoxwoodError, Message, Pool, Ref, Rejected, Supervisor

T = TypeVar("T")


class Problem(msgspec.Struct):
    task_id: str
    prompt: str
    test: str
    entry_point: str
    canonical_solution: str | None = None


class Sample(msgspec.Struct):
    task_id: str
    completion: str


class Solution(Message):
    label: str
    program: str


class Grader(Box):
    def on_receive(self, solution: Solution) -> None:
        exec(compile(solution.program, "solution.py", "exec"), {})  # Returning at all is a pass.


class BadInput(Exception):
    pass


def read_lines(path: Path, kind: type[T]) -> Iterator[tuple[int, T]]:
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        text = data.decode(json.detect_encoding(data))
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise BadInput(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8") from None
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if line := line.strip().lstrip("\ufeff"):  # Files that were joined keep their byte order marks.
            try:
                yield number, msgspec.json.decode(line, type=kind)
            except (msgspec.DecodeError, RecursionError) as error:
                raise BadInput(f"{path}, line {number}: {error}. Each line must be one JSON object") from None


def read_solutions(problems_path: Path, samples_path: Path | None) -> list[Solution]:
    problems: dict[str, Problem] = {}
    for number, problem in read_lines(problems_path, Problem):
        if problems.setdefault(problem.task_id, problem) is not problem:
            raise BadInput(f"{problems_path}, line {number}: {problem.task_id!r} is there twice")
        if samples_path is None and problem.canonical_solution is None:
            raise BadInput(f"{problems_path}, line {number}: there is no canonical_solution, so give --samples")
    if samples_path is None:
        chosen = [(each.task_id, each, each.canonical_solution or "") for each in problems.values()]
    else:
        chosen = []
        for number, sample in read_lines(samples_path, Sample):
            if sample.task_id not in problems:
                raise BadInput(f"{samples_path}, line {number}: {sample.task_id!r} is not in {problems_path}")
            chosen.append((f"{sample.task_id} (sample {len(chosen) + 1})", problems[sample.task_id], sample.completion))
    if not chosen:
        raise BadInput(f"{samples_path or problems_path} is empty")
    return [
        Solution(label, f"{problem.prompt}{completion}\n{problem.test}\ncheck({problem.entry_point})\n")
        for label, problem, completion in chosen
    ]


def grade(graders: Ref, solutions: list[Solution]) -> Iterator[tuple[Solution, BoxwoodError | None]]:
    """A lost machine may be our fault or the solution's doing. One that is lost again is the solution's."""
    doubtful = []
    for solution, result in graders.map(solutions, timeout=None):
        if isinstance(result, ActorCrashed) and result.exit.cause in ("machine_failed", "unresponsive", "killed"):
            doubtful.append(solution)
        else:
            yield solution, result if isinstance(result, BoxwoodError) else None
    for solution, result in graders.map(doubtful, timeout=None):
        yield solution, result if isinstance(result, BoxwoodError) else None


def report(graders: Ref, solutions: list[Solution]) -> int:
    from rich.console import Console  # Here, because the guest imports this module and has no Rich.
    from rich.progress import MofNCompleteColumn, Progress

    passed = ours = 0
    console = Console(stderr=True)
    columns = [*Progress.get_default_columns(), MofNCompleteColumn()]
    with Progress(*columns, console=console, redirect_stdout=sys.stdout.isatty()) as progress:
        bar = progress.add_task("grading", total=len(solutions))
        for solution, error in grade(graders, solutions):
            label = solution.label if solution.label.isprintable() else repr(solution.label)
            if error is None:
                passed += 1
            elif isinstance(error, ActorCrashed | Rejected):
                why = str(error.exit if isinstance(error, ActorCrashed) else error)
                print(f"wrong: {label}: {' '.join(why.split())[:300]}")
            else:
                ours += 1
                print(f"not graded, through no fault of the solution: {label}: {error}")
            progress.advance(bar)
    if ours:
        print(f"{ours} could not be graded")
    print(f"{passed} of {len(solutions)} passed")
    return 2 if ours else 0 if passed == len(solutions) else 1


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("problems", type=Path)
    parser.add_argument("--samples", type=Path)
    parser.add_argument("--workers", type=int, default=min(16, len(os.sched_getaffinity(0))), help="VMs at once")
    parser.add_argument("--timeout", type=float, default=30, help="seconds for each solution (default 30)")
    options = parser.parse_args()
    if not (options.workers > 0 and options.timeout > 0):
        parser.error("--workers and --timeout must be more than 0")
    logging.basicConfig(level=logging.ERROR, format="%(message)s")  # Crashes are results here, not news.
    try:
        solutions = read_solutions(options.problems, options.samples)
        pool = Pool("graders", Grader, options.workers, handler_timeout=options.timeout, max_messages=1)
        with boxwood.start(Supervisor("grading", [pool])) as system:
            return report(system.ref("graders"), solutions)
    except (BadInput, BoxwoodError) as error:
        print(f"grade.py: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
