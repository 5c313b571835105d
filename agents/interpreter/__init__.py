"""IPython in a box, whose variables last from cell to cell. docs/other-tools.md is its manual."""

from typing import TYPE_CHECKING

from boxwood.agents import lazy_exports

if TYPE_CHECKING:
    from boxwood.agents.interpreter.box import InterpreterBox
    from boxwood.agents.interpreter.cell import Cell, CellError
    from boxwood.agents.interpreter.interpreter import Interpreter
    from boxwood.agents.interpreter.machines import IMAGE, prepare
else:
    __getattr__, __dir__ = lazy_exports.hooks(__name__, ["box", "cell", "machines", "interpreter"])

__all__ = ["IMAGE", "Cell", "CellError", "Interpreter", "InterpreterBox", "prepare"]
