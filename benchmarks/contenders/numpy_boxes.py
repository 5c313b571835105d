"""Pristine boxes on an image that has numpy, whose module imports it or does not."""

from boxwood import Image, Machine
from contenders import boxes, method
from contenders.echo import Echo
from contenders.numpy_echo import NumpyEcho


def turnover(numpy: str) -> method.Samples:
    return boxes.turnover({"with": NumpyEcho, "without": Echo}[numpy], Machine(image=Image.debian().pip("numpy")))
