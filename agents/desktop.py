"""A graphical program in a box, driven by screenshots. docs/desktop.md is its manual."""

from boxwood.agents._actions import (
    Action,
    Click,
    DesktopError,
    KeyDown,
    KeyUp,
    MouseDown,
    MouseMove,
    MouseUp,
    Press,
    Scroll,
    TypeText,
    Wait,
)
from boxwood.agents._controllers import ActorController, MotionController
from boxwood.agents._desktop_box import IMAGE, Desktop
from boxwood.agents._desktop_loop import Controller, Environment, Trace, run_desktop
from boxwood.agents._screenshot import Rect, Screenshot
from boxwood.agents._situation import Decision, Logs, Situation
from boxwood.agents._trace_folder import TraceFolder
from boxwood.agents._vision import VisionController

__all__ = [
    "IMAGE",
    "Action",
    "ActorController",
    "Click",
    "Controller",
    "Decision",
    "Desktop",
    "DesktopError",
    "Environment",
    "KeyDown",
    "KeyUp",
    "Logs",
    "MotionController",
    "MouseDown",
    "MouseMove",
    "MouseUp",
    "Press",
    "Rect",
    "Screenshot",
    "Scroll",
    "Situation",
    "Trace",
    "TraceFolder",
    "TypeText",
    "VisionController",
    "Wait",
    "run_desktop",
]
