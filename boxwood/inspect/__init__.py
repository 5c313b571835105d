"""The sandbox "boxwood" of Inspect, which importing this package registers. docs/other-tools.md is its manual.

Inspect imports it at every start, so its modules use `boxwood.NAME`, which loads nothing until a task needs a VM.
"""

from boxwood.inspect.config import MachineConfig
from boxwood.inspect.provider import BoxwoodSandbox

__all__ = ["BoxwoodSandbox", "MachineConfig"]
