"""For testing your own actors. Installing Boxwood also gives pytest the fixtures `start_tree` and `probe`."""

from boxwood.testing.probe import Probe
from boxwood.testing.restart import restart_of

__all__ = ["Probe", "restart_of"]
