"""The box of echo.py, in a module that imports numpy."""

import numpy  # noqa: F401

from contenders.echo import Echo


class NumpyEcho(Echo):
    pass
